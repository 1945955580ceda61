"""A loop nest as LLVM IR, for any target."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from fusewright.graph.callees.dependence import lockstep_variables
from fusewright.graph.callees.loops import Block, Declare, Element, For, If, Tensor, Write
from fusewright.graph.callees.nest import LoopNest
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Atom, Axis, Index, at_most, axes_of
from fusewright.graph.nodes import Constant, Elementwise, Iota, Node, topological
from fusewright.llvm.builder import I64, Function, Reg, Variable
from fusewright.llvm.indices import emit_index
from fusewright.llvm.scalar import (
    constant,
    emit_primitive,
    from_memory,
    memory_type,
    to_memory,
)

_LANES = (32, 8)  # how many neighbouring points go together, while that many are left


def emit_point(
    nest: LoopNest, pointers: Sequence[Reg], sizes: Mapping[Atom, Reg], number: Reg
) -> None:
    """Runs one point of the parallel axes, counted in row-major order."""
    _Emitter(number.fn, nest, pointers, _located(nest.parallel, number, sizes)).block(nest.body)


def emit_points(
    nest: LoopNest, pointers: Sequence[Reg], sizes: Mapping[Atom, Reg], first: Reg, last: Reg
) -> None:
    """Runs the points from `first` up to `last`, in vectors where they keep in step."""
    fn = first.fn
    with fn.when(first < last):
        if not nest.parallel:
            emit_point(nest, pointers, sizes, first)
            return
        axis, done = nest.parallel[-1], Variable(first)
        differing = lockstep_variables(nest.body, axis)
        widths = [n for n in _LANES if differing is not None and not at_most(axis.extent, n - 1)]
        with fn.repeat() as again:
            bound = _located(nest.parallel, done.value, sizes)
            start = bound[axis]
            end = emit_index(fn, axis.extent, sizes).intrinsic("smin", start + last - done.value)
            done.value += end - start
            for lanes in (*widths, 1):
                stop = end - ((end - start) & lanes - 1)
                with fn.loop(start, stop, lanes) as position:
                    emitter = _Emitter(fn, nest, pointers, bound | {axis: position})
                    emitter.lanes, emitter.differing = lanes, differing or set()
                    emitter.block(nest.body)
                start = stop
            again.value = done.value < last


def _located(axes: Sequence[Axis], number: Reg, sizes: Mapping[Atom, Reg]) -> dict[Atom, Reg]:
    bound = dict(sizes)
    for axis in reversed(axes[1:]):
        extent = emit_index(number.fn, axis.extent, sizes).intrinsic("smax", 1)
        bound[axis], number = number.binary("urem", extent), number.binary("udiv", extent)
    return bound | dict.fromkeys(axes[:1], number)


class _Emitter:
    """With several `lanes`, what varies along the last parallel axis is a vector."""

    def __init__(
        self, fn: Function, nest: LoopNest, pointers: Sequence[Reg], bound: dict[Atom, Reg]
    ) -> None:
        self.fn, self.bound, self.spread = fn, bound, nest.parallel[-1:]
        self.pointers = dict(zip(nest.tensors, pointers, strict=True))
        self.variables: dict[Tensor, Variable] = {}
        self.lanes = 1
        self.differing: set[Tensor] = set()

    def block(self, block: Block) -> None:
        fn = self.fn
        for statement in block:
            match statement:
                case Declare(variable):
                    lanes = self.lanes if variable in self.differing else 1
                    self.variables[variable] = Variable(constant(fn, variable.dtype, 0, lanes))
                case Write():
                    self._write(statement)
                case If(condition, then, otherwise):
                    (holds,) = self._values([condition])
                    for truth, branch in ((holds, then), (~holds, otherwise)):
                        if branch:
                            with fn.when(truth):
                                self.block(branch)
                case For(axis, body, count):
                    end = emit_index(fn, axis.extent, self.bound)
                    if count is not None:
                        end = end.intrinsic("smin", *self._values([count]))
                    with fn.loop(0, end) as self.bound[axis]:
                        self.block(body)

    def _write(self, write: Write) -> None:
        target = write.target
        value, *at = self._values([write.value, *target.operands])
        if variable := self.variables.get(target.tensor):
            variable.value = _widened(value, variable.value.type.lanes)
            return
        with self._address(target, at) as address:
            address.store(to_memory(_widened(value, _lanes(at)), target.dtype))

    def _read(self, element: Element, at: list[Reg]) -> Reg:
        if variable := self.variables.get(element.tensor):
            return variable.value
        dtype, lanes = element.dtype, _lanes(at)
        result = Variable(constant(self.fn, dtype, 0, lanes))
        with self._address(element, at) as address:
            result.value = from_memory(address.load(memory_type(dtype).times(lanes)), dtype)
        self.fn.variables.remove(result)
        return result.value

    @contextmanager
    def _address(self, element: Element, at: list[Reg]) -> Iterator[Reg]:
        """Runs the body if the element exists. Lanes lie side by side, so the first will do."""
        fn, offset, tests = self.fn, self.fn.const(I64, 0), []
        for k, (node, size) in enumerate(zip(element.operands, element.tensor.shape, strict=True)):
            coordinate = emit_index(fn, node.index, self.bound) if isinstance(node, Iota) else at[k]
            extent = emit_index(fn, size, self.bound)
            offset = offset * extent + coordinate
            if k in element.checked:
                tests.append(coordinate.compare("ult", extent))
        with fn.when(functools.reduce(Reg.__and__, tests), likely=True) if tests else nullcontext():
            yield self.pointers[element.tensor].offset(memory_type(element.dtype), offset)

    def _values(self, roots: list[Node]) -> list[Reg]:
        values: dict[Node, Reg] = {}
        for node in topological(roots):
            operands = [values[operand] for operand in node.operands]
            match node:
                case Constant():
                    values[node] = constant(self.fn, node.dtype, node.value)
                case Iota():
                    values[node] = self._index(node.index)
                case Element():
                    values[node] = self._read(node, operands)
                case Elementwise():
                    lanes = _lanes(operands)
                    values[node] = _primitive(node, [_widened(x, lanes) for x in operands])
        return [values[root] for root in roots]

    def _index(self, index: Index) -> Reg:
        if axes_of(index).isdisjoint(self.spread):
            return emit_index(self.fn, index, self.bound)
        (axis,), lanes = self.spread, self.lanes
        steps = self.bound[axis].splat(lanes) + self.fn.vector(I64, range(lanes))
        return emit_index(self.fn, index, self.bound | {axis: steps}, I64.times(lanes))


def _lanes(values: Sequence[Reg]) -> int:
    return max((value.type.lanes for value in values), default=1)


def _widened(value: Reg, lanes: int) -> Reg:
    return value if value.type.lanes == lanes else value.splat(lanes)


def _primitive(node: Elementwise, operands: list[Reg]) -> Reg:
    """Halves are computed in float32, and rounded after each step."""
    source = node.operands[-1].dtype
    if not source.is_half or node.primitive in ("cast", "select"):
        return emit_primitive(node.primitive, operands, source, node.dtype)
    wide = [emit_primitive("cast", [x], source, DType.float32) for x in operands]
    result = emit_primitive(node.primitive, wide, DType.float32, node.dtype.widened)
    return emit_primitive("cast", [result], node.dtype.widened, node.dtype)
