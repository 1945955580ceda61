"""Calls a user's C function from a graph."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.errors import FusewrightError, GraphError
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.records import target_named
from fusewright.graph.callees.external import ExternalCall, find_function
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape
from fusewright.graph.nodes import Node, call
from fusewright.graph.signature import Failure
from fusewright.operators.arithmetic import not_equal


@dataclass(frozen=True, init=False)
class External:
    """A function in a shared library, for one target. The library is loaded at once.

    A name without a slash is looked for as `dlopen` does.
    """

    library: str
    symbol: str
    target: str

    def __init__(self, library: str | os.PathLike[str], symbol: str, target: str = "cpu") -> None:
        if not isinstance(library, str | os.PathLike) or not isinstance(symbol, str):
            raise FusewrightError("an external function is given by a path and a name")
        is_path = isinstance(library, os.PathLike) or os.sep in library
        path = os.path.abspath(library) if is_path else os.fspath(library)
        vars(self).update(library=path, symbol=symbol, target=target_named(target))
        if self.target == "ascend":
            raise FusewrightError("an external function is for cpu or cuda")
        find_function(path, symbol)

    def apply(
        self,
        op: Operation,
        operands: Sequence[Node],
        settings: Sequence[object],
        aliases: dict[int, int],
    ) -> list[Node]:
        """`aliases` leads from an output to the operand whose memory it has."""
        changed = list(aliases.values())
        order = [*(k for k in range(len(operands)) if k not in changed), *changed]
        parameters = [(order.index(k), x.shape, x.dtype) for k, x in enumerate(operands)]
        new: list[tuple[Shape, DType]] = []
        for k, tensor in enumerate(op.step.output_desc):
            if k in aliases:
                parameters.append(parameters[aliases[k]])
                continue
            shape = tuple(size for size in op.sizes.declared(tensor) if size is not None)
            if len(shape) < len(tensor.shape):
                raise GraphError(f"{tensor.label} needs a symbolic_shape for an external function")
            parameters.append((len(operands) + len(new), shape, tensor.dtype))
            new.append((shape, tensor.dtype))
        callee = ExternalCall(
            op.step.name,
            self.library,
            self.symbol,
            tuple(parameters),
            tuple(map(_encoded, settings)),
            len(operands),
            len(changed),
            reports=self.target == "cpu",
        )
        new += [((), DType.int32)] * callee.reports
        made = call(callee, [operands[k] for k in order], new, len(changed))
        if callee.reports:
            op.checks[not_equal(made[-1], 0)] = Failure(FusewrightError, callee.failure)
        first = len(operands) - len(changed)
        return [made[place - first] for place, _, _ in parameters[len(operands) :]]


def _encoded(value: object) -> bytes | None:
    """Integers and bools are int64, floats are doubles, and a list is its length and its items."""
    if isinstance(value, list):
        if any(isinstance(item, str) for item in value):
            raise GraphError("a list of strings cannot be passed to an external function")
        return b"".join(_encoded(item) or b"" for item in (len(value), *value))
    if isinstance(value, str):
        return value.encode(errors="replace") + b"\0"
    return None if value is None else struct.pack("d" if isinstance(value, float) else "q", value)
