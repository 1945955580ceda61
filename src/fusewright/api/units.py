"""Finds the front end for whatever the user names, and has it make a unit."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.api.descriptions import build
from fusewright.compiler.unit import TYPICAL_SIZES, Loaded, Original, SampleSizes, Unit
from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.frontends.description import Description, read_description
from fusewright.graph.primitives import Array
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
    if not is_python(subject):
        if examples:
            raise ArgumentError("only a function or a PyTorch module takes examples")
        if not is_onnx(subject):
            return _described(read_description(subject, target), name)
        _require_onnx()
        from fusewright.api.models import read_onnx

        return read_onnx(subject, name, fixed or {})
    name = name or name_of(subject)
    try:
        if is_for_pytorch(subject, examples):
            from fusewright.frontends.torch.whole import read_module

            return read_module(subject, examples, name)
        return _read_function(subject, examples, name)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} does not compile as a whole: {error}") from error.__cause__


def _require_onnx() -> None:
    if not importlib.util.find_spec("onnx"):
        raise UnsupportedError("reading ONNX needs `pip install 'fusewright[onnx]'`")


def name_of(subject: object) -> str:
    subject = getattr(subject, "_orig_mod", subject)  # as `torch.compile` wraps a module
    return str(getattr(subject, "__name__", type(subject).__name__)).strip("<>")


def is_python(subject: object) -> bool:
    return callable(subject) or is_for_pytorch(subject, ())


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


def _read_function(function: Callable[..., Any], examples: Sequence[Any], name: str) -> Unit:
    from fusewright.frontends.numpy.whole import trace_whole

    weights: list[Any]
    graph, signature, *weights = trace_whole(function, examples, name)
    plain = getattr(function, "__wrapped__", function)

    def run(*arrays: Array) -> list[Array]:
        results = plain(*_with_arrays(tuple(examples[0]), iter(arrays)))
        return [np.asarray(x) for x in _leaves(results) if x is not None]

    example = tuple(x for x in _leaves(examples[0]) if isinstance(x, np.ndarray))
    unit = Unit(graph, signature, tuple(*weights), example, (Original("NumPy", run),))
    return unit.inlined() if unit.has_small_weights else unit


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
