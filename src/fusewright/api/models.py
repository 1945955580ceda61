"""An ONNX file as a unit."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from fusewright.compiler.unit import Original, PiecewiseUnit, Unit
from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx.files import ModelFiles
from fusewright.frontends.onnx.interface import NodeArg
from fusewright.frontends.onnx.reader import Model
from fusewright.frontends.onnx.session import InferenceSession
from fusewright.frontends.onnx.whole import WholeModel, read_model, read_stages
from fusewright.graph.index import Symbol
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port
from fusewright.reference.interpreter import interpret
from fusewright.reference.samples import DEFAULT_SIZE

# The reference evaluator has no quantising operators from before this version.
_EVALUATED_OPSET = 19


def read_onnx(path: str | os.PathLike[str], name: str | None, fixed: Mapping[str, int]) -> Unit:
    """`fixed` gives numbers for some of the dimensions that the model names."""
    file = Path(path)
    try:
        unit = _unit(read_model(file, fixed))
    except UnsupportedError as error:
        unit = _staged(file, error)
    names = [port.name for port in unit.interface.inputs]
    originals = [Original("ONNX's reference evaluator", lambda *x: _evaluate(file, names, x))]
    if not isinstance(unit, _StagedUnit):  # the evaluator lacks ONNX Runtime's own operators
        originals.append(Original("our interpreter", partial(_interpret, unit)))
    signature = replace(unit.signature, name=name or file.stem)
    return replace(unit, signature=signature, originals=tuple(originals))


def _unit(model: WholeModel) -> Unit:
    return Unit(model.graph, model.signature, tuple(model.weights), size_names=model.size_names)


@dataclass(frozen=True, eq=False)
class _StagedUnit(PiecewiseUnit):
    """A model whose sizes come from data. A session runs it as several native calls."""

    path: Path = field(kw_only=True)

    def stages(self, inputs: Callable[[], Sequence[Array]]) -> Sequence[Unit]:
        feeds = {port.name: x for port, x in zip(self.signature.inputs, inputs(), strict=True)}
        return list(map(_unit, read_stages(self.path, feeds)))


def _staged(path: Path, obstacle: UnsupportedError) -> _StagedUnit:
    interface, symbols = Model(ModelFiles(path)).interface(), dict[str, Symbol]()

    def start() -> Callable[..., Sequence[Array]]:
        session, names = InferenceSession(path), [port.name for port in interface.inputs]
        return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))

    def size(port: NodeArg, axis: int) -> int | Symbol:
        if isinstance(given := port.shape[axis], int):
            return given
        hint = DEFAULT_SIZE if axis or len(port.shape) == 1 else 1  # a batch comes first
        return symbols.setdefault(given or f"{port.name}_{axis}", Symbol(len(symbols), 1, hint))

    ports = tuple(
        Port(x.name, x.dtype, tuple(size(x, axis) for axis in range(len(x.shape))))
        for x in interface.inputs
    )
    results, labels = [x.name for x in interface.outputs], {x: k for k, x in symbols.items()}
    return _StagedUnit.taking(
        path.stem, ports, results, size_names=labels, path=path, obstacle=obstacle, start=start
    )


def _interpret(unit: Unit, *inputs: Array) -> list[Array]:
    return interpret(unit.graph, [*inputs, *unit.weights]).outputs


def _evaluate(path: Path, names: Sequence[str], inputs: Sequence[Array]) -> list[Array]:
    try:
        model = onnx.load(path)
        is_old = any(not x.domain and x.version < _EVALUATED_OPSET for x in model.opset_import)
        if is_old and any(node.op_type == "DequantizeLinear" for node in model.graph.node):
            model = onnx.version_converter.convert_version(model, _EVALUATED_OPSET)
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(model).run(None, dict(zip(names, inputs, strict=True)))
    except Exception as error:  # it raises many kinds
        cause = str(error).strip().partition("\n")[0][:200]
        raise UnsupportedError(f"ONNX's reference evaluator cannot run it: {cause}") from error
    return list(map(np.asarray, results))
