"""Finds the front end for whatever the user names, and has it make a unit."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.api.descriptions import build
from fusewright.api.functions import jit
from fusewright.compiler.unit import (
    TYPICAL_SIZES,
    ArrayFunction,
    Loaded,
    Original,
    PiecewiseUnit,
    SampleSizes,
    Unit,
)
from fusewright.errors import ArgumentError, FusewrightError, UnsupportedError
from fusewright.frontends.description import Description, read_description
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port
from fusewright.reference.comparison import sizes_of
from fusewright.targets.options import Options
from fusewright.targets.platform import Platform
from fusewright.verify import description_inputs

ONNX_SUFFIX = ".onnx"


def read_unit(
    subject: Any,
    examples: Sequence[Any] = (),
    name: str | None = None,
    target: str = "cpu",
    fixed: Mapping[str, int] | None = None,
) -> Unit:
    """Takes a description, an ONNX file, a function, a PyTorch module or an ExportedProgram.

    Each example holds the arguments of one call, and only Python objects take any.
    `fixed` gives numbers for named dimensions, which only ONNX files have.
    """
    if fixed and not is_onnx(subject):
        raise ArgumentError("only an ONNX model has dimensions that can be fixed by name")
    if not callable(subject):
        if examples:
            raise ArgumentError("only a function or a PyTorch module takes examples")
        if not is_onnx(subject):
            return _described(read_description(subject, target), name)
        _require_onnx()
        from fusewright.api.models import read_onnx

        return read_onnx(subject, name, fixed or {})
    name = name or name_of(subject)
    if is_for_pytorch(subject, examples):
        from fusewright.frontends.torch import whole

        read, as_function = whole.read_module, whole.as_function
    else:
        read, as_function = _read_function, _as_function
    try:
        return read(subject, examples, name)
    except UnsupportedError as error:
        obstacle = UnsupportedError(f"{name} does not compile as a whole: {error}")
        obstacle.__cause__ = error.__cause__
    try:
        example, original, start = as_function(subject, examples)
        ports = [Port(f"input{k}", x.dtype, x.shape) for k, x in enumerate(example)]
        return PiecewiseUnit.taking(
            name, ports, example=example, originals=(original,), obstacle=obstacle, start=start
        )
    except FusewrightError:
        raise obstacle from obstacle.__cause__


def _require_onnx() -> None:
    if not importlib.util.find_spec("onnx"):
        raise UnsupportedError("reading ONNX needs `pip install 'fusewright[onnx]'`")


def name_of(subject: object) -> str:
    subject = getattr(subject, "_orig_mod", subject)  # as `torch.compile` wraps a module
    kind = type(subject).__name__ if takes_arguments(subject) else "model"
    return str(getattr(subject, "__name__", kind)).strip("<>")


def takes_arguments(subject: object) -> bool:
    """A file does not, and an ExportedProgram brings its own."""
    torch = sys.modules.get("torch")
    return callable(subject) and not (torch and isinstance(subject, torch.export.ExportedProgram))


def is_onnx(subject: object) -> bool:
    return isinstance(subject, str | os.PathLike) and Path(subject).suffix.lower() == ONNX_SUFFIX


def is_for_pytorch(subject: object, arguments: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    kinds = torch.nn.Module, torch.Tensor, torch.export.ExportedProgram
    owner = getattr(subject, "__self__", None)
    return any(isinstance(x, kinds) for x in _leaves((subject, owner, arguments)))


def _leaves(value: object) -> list[Any]:
    if not isinstance(value, tuple | list | dict):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item)]


def _read_function(subject: Any, examples: Sequence[Any], name: str) -> Unit:
    from fusewright.frontends.numpy.single_graph import read_single_graph

    graph, signature, weights = read_single_graph(subject, examples, name)
    example, original, _ = _as_function(subject, examples)
    # A run-time size may be 1 too, if the function does nothing else for it.
    ports, sizes, calls = signature.inputs[: len(example)], signature.sizes(example), [*examples]
    for symbol in (x for x in sizes if x.least > 1):
        shapes = [sizes_of(port.shape, sizes | {symbol: 1}) for port in ports]
        shrunk = (np.resize(x, shape) for x, shape in zip(example, shapes, strict=True))
        with suppress(FusewrightError, ArithmeticError, IndexError, ValueError):
            more = [*calls, _with_arrays(tuple(examples[0]), shrunk)]
            (graph, signature, weights), calls = read_single_graph(subject, more, name), more
    unit = Unit(graph, signature, tuple(weights), example, (original,))
    return unit.inlined() if unit.has_small_weights else unit


def _as_function(subject: Any, examples: Sequence[Any]) -> ArrayFunction:
    from fusewright.frontends.numpy.jitted import Jitted

    def on_arrays(called: Callable[..., Any], *arrays: Array) -> list[Array]:
        results = called(*_with_arrays(tuple(examples[0]), iter(arrays)))
        return [np.asarray(x) for x in _leaves(results) if x is not None]

    plain = subject.__wrapped__ if isinstance(subject, Jitted) else subject
    return ArrayFunction(
        tuple(x for x in _leaves(examples[0]) if isinstance(x, np.ndarray)),
        Original("NumPy", partial(on_arrays, plain)),
        lambda: partial(on_arrays, jit(plain) if plain is subject else subject),
    )


def _with_arrays(value: Any, arrays: Iterator[Array]) -> Any:
    """The same arguments, with other arrays among them."""
    if isinstance(value, dict):
        return {key: _with_arrays(item, arrays) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_with_arrays(item, arrays) for item in value]
        return getattr(value, "_make", type(value))(items)
    return next(arrays) if isinstance(value, np.ndarray) else value


@dataclass(frozen=True, eq=False)
class DescribedUnit(Unit):
    description: Description = field(kw_only=True)

    def load(self, options: Options, target: str = "cpu") -> Loaded:
        return Loaded(build(self.description.source, options, target=target))

    def sample(self, seed: int = 0, sizes: SampleSizes = TYPICAL_SIZES) -> list[Array]:
        description = replace(self.description, signature=self.pinned(sizes))
        return description_inputs(description, seed, sizes.rest)


def _described(read: Description, name: str | None) -> DescribedUnit:
    document = read.document
    stated = asdict(document.target_info) if document.target_info else {}
    stated["compute_capability"] = stated.get("compute_capability") or document.compute_capability
    platform = Platform(
        **stated, process=document.process, enable_atomic_add=read.enable_atomic_add
    )
    signature = replace(read.signature, name=name or read.signature.name)
    return DescribedUnit(read.graph, signature, platform=platform, description=read)
