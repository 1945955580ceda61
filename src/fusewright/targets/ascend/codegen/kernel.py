"""Emits one kernel: the loop over a core's tiles, and the HIVM operation of each instruction."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Axis,
    Index,
    ceil_div,
    minimum,
    stride,
    substitute,
    unflatten,
)
from fusewright.graph.primitives import PRIMITIVES, identity
from fusewright.kernel.ir import Buffer, Kernel, Load, Position, Store
from fusewright.targets.ascend.codegen.mlir import Named, Writer, listed, memref_type
from fusewright.targets.ascend.schedule.capacity import round_up
from fusewright.targets.ascend.schedule.device import BLOCK_BYTES
from fusewright.targets.ascend.schedule.solver import Schedule
from fusewright.targets.ascend.schedule.tiles import Instruction, Loop, Operand, Scalar, Tile

_OPERATIONS = {"select": "vsel", "log": "vln", "broadcast": "vbrc"}  # others are v + the opcode
_REDUCERS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
_LONGEST_SUM = 32  # terms that are left to one `vreduce`


def stored_type(buffer: Buffer) -> DType:
    return DType.int8 if buffer.dtype is DType.bool else buffer.dtype


class KernelEmitter:
    def __init__(
        self, writer: Writer, kernel: Kernel, schedule: Schedule, arguments: Mapping[Buffer, Named]
    ) -> None:
        self.writer, self.kernel, self.schedule = writer, kernel, schedule
        self.arguments = arguments
        self.numbers = itertools.count(max((axis.number for axis in kernel.axes), default=0) + 1)
        self.starts: dict[Axis, Index] = {}  # where the current tile begins
        self.buffers: dict[Tile, Named] = {}

    def emit(self, first: Index, step: int) -> None:
        """The tiles from `first` on, `step` apart."""
        outer, sizes = self.kernel.outer, self.schedule.sizes
        tile = Axis(next(self.numbers), max(2, self.schedule.tiles))
        with self.writer.loop(tile, first, self.schedule.tiles, step):
            counts = [ceil_div(axis.extent, sizes[axis]) for axis in outer]
            for axis, count, at in zip(outer, counts, unflatten(tile, counts), strict=True):
                self.starts[axis] = self._number(count, at) * sizes[axis]
            self.starts |= dict.fromkeys(self.kernel.inner, 0)
            for item in self.schedule.body:
                if isinstance(item, Loop):
                    self._sweep(item)
                else:
                    self._instruction(item)

    def _number(self, count: Index, value: Index) -> Index:
        """A tile's number along one axis, as an axis whose range the index algebra knows."""
        if count == 1:
            return 0
        axis = Axis(next(self.numbers), count)
        self.writer.bind(axis, self.writer.index(value))
        return axis

    def _end(self, axis: Axis) -> Index:
        return substitute(self.kernel.limits.get(axis, axis.extent), self.starts)

    def _sweep(self, loop: Loop) -> None:
        with ExitStack() as loops:
            for axis in self.kernel.inner:
                size = self.schedule.sizes[axis]
                if size != axis.extent:
                    number = Axis(next(self.numbers), ceil_div(axis.extent, size))
                    count = ceil_div(self._end(axis), size)
                    loops.enter_context(self.writer.loop(number, 0, count))
                    self.starts[axis] = number * size
            for instruction in loop.body:
                self._instruction(instruction)

    def _shape(self, tile: Tile) -> list[int]:
        return tile.shape(self.schedule.padded)

    def _filled(self, axis: Axis | None) -> Index:
        """How much of the current tile lies inside an axis."""
        if axis is None:
            return 1
        return minimum(self.schedule.sizes[axis], self._end(axis) - self.starts[axis])

    def _operand(self, operand: Operand) -> Named:
        if isinstance(operand, Scalar):
            return self.writer.constant(operand.dtype, operand.value)
        if operand not in self.buffers:
            kind = memref_type(operand.dtype, self._shape(operand), "ub")
            self.buffers[operand] = Named(self.writer.value(f"memref.alloc() : {kind}"), kind)
        return self.buffers[operand]

    def _part(self, tile: Tile, sizes: Sequence[Index], dim: int = 0, start: int = 0) -> Named:
        """The corner of a tile, moved by `start` along `dim`."""
        whole, shape = self._operand(tile), self._shape(tile)
        if shape == sizes:
            return whole
        strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
        kind = memref_type(tile.dtype, sizes, "ub", strides, start * strides[dim])
        starts = [start if k == dim else 0 for k in range(len(shape))]
        window = f"{starts} {self.writer.mixed(sizes)} {[1] * len(shape)}"
        view = f"memref.subview {whole.name}{window} : {whole.type} to {kind}"
        return Named(self.writer.value(view), kind)

    def _slice(self, tile: Tile, dim: int, size: Index, start: int = 0) -> Named:
        sizes = [size if k == dim else n for k, n in enumerate(self._shape(tile))]
        return self._part(tile, sizes, dim, start)

    def _proper(self, operand: Operand) -> Named:
        """With a size of 1 wherever it does not vary, even if it is a single value."""
        whole = self._operand(operand)
        if isinstance(operand, Scalar) or operand.axes:
            return whole
        ones = [1] * len(operand.dims)
        return self._recast(whole, "0", ones, ones, memref_type(operand.dtype, ones, "ub"))

    def _recast(
        self,
        source: Named,
        offset: str,
        sizes: Sequence[Index],
        strides: Sequence[Index],
        kind: str,
    ) -> Named:
        window = f"offset: [{offset}], sizes: {self.writer.mixed(sizes)}, strides: {strides}"
        view = f"memref.reinterpret_cast {source.name} to {window} : {source.type} to {kind}"
        return Named(self.writer.value(view), kind)

    def _operation(self, name: str, inputs: Sequence[Named], output: Named, rest: str = "") -> None:
        self.writer.line(f"hivm.hir.{name} ins({listed(inputs)}) outs({output}) {rest}".rstrip())

    def _instruction(self, instruction: Instruction) -> None:
        tile, detail = instruction.tiles[0], instruction.detail
        if isinstance(detail, str):
            self._reduce(detail, tile, instruction.tiles[1])
        elif isinstance(detail, Load | Position) and instruction.opcode == "fetch":
            self._fetch(detail, *instruction.tiles)
        elif isinstance(detail, Load | Store):
            self._move(detail, tile)
        else:
            view = self._proper if instruction.opcode == "broadcast" else self._operand
            inputs = [view(operand) for operand in instruction.operands]
            name, attribute = _spelling(instruction)
            self._operation(name, inputs, self._operand(tile), attribute)

    def _move(self, access: Load | Store, tile: Tile) -> None:
        writer, array = self.writer, self.arguments[access.buffer]
        sizes = [self._filled(axis) for axis in tile.dims]
        strides: list[Index] = []
        span: Index = 1  # dims of size 1 get the stride that lets the vendor's passes drop them
        for axis in reversed(tile.dims):
            step = stride(access.offset, axis) if axis else span
            assert step is not None
            strides.insert(0, step)
            span = step * self.schedule.sizes[axis] if axis else span
        at = writer.index(substitute(access.offset, self.starts))
        kind = memref_type(tile.dtype, sizes, "gm", strides)
        memory, local = self._recast(array, at, sizes, strides, kind), self._part(tile, sizes)
        if isinstance(access, Load):
            self._operation("load", [memory], local)
        else:
            self._operation("store", [local], memory)

    def _reduce(self, reducer: str, result: Tile, source: Tile) -> None:
        (dim,) = (k for k, axis in enumerate(source.dims) if axis != result.dims[k])
        terms = self._slice(source, dim, self._filled(source.dims[dim]))
        if reducer == "add" and result.dtype.is_float and self._shape(source)[dim] > _LONGEST_SUM:
            terms = self._folded(terms, Tile(source.dtype, source.dims), dim)
        # The CPU lowering reduces onto what the result holds.
        start = self.writer.constant(result.dtype, identity(reducer, result.dtype))
        self._operation("vbrc", [start], self._operand(result))
        name = f"vreduce <{_REDUCERS[reducer]}>"
        self._operation(name, [terms], self._proper(result), f"reduce_dims = [{dim}]")

    def _folded(self, terms: Named, sums: Tile, dim: int) -> Named:
        """Adds half to half in `sums`, so that accuracy does not hang on the order of `vreduce`."""
        zero, filled = self.writer.constant(sums.dtype, 0.0), self._filled(sums.dims[dim])
        count = filled if isinstance(filled, int) else self._shape(sums)[dim]
        if count != filled:
            self._operation("vbrc", [zero], self._operand(sums))
        self._operation("vadd", [terms, zero], self._slice(sums, dim, filled))
        while count > _LONGEST_SUM:
            half = round_up(-(-count // 2), BLOCK_BYTES // sums.dtype.itemsize)
            low, high = (self._slice(sums, dim, count - half, start) for start in (0, half))
            self._operation("vadd", [low, high], low)
            count = half
        return self._slice(sums, dim, count)

    def _fetch(self, value: Load | Position, tile: Tile, shift: Tile | None = None) -> None:
        writer = self.writer
        self._operand(tile)  # allocated outside the loops
        within = {axis: Axis(next(self.numbers), self.schedule.sizes[axis]) for axis in tile.axes}
        point = self.starts | {axis: self.starts[axis] + step for axis, step in within.items()}

        def element(of: Tile) -> str:
            place = ", ".join(writer.index(within[axis] if axis else 0) for axis in of.dims)
            return f"{self._operand(of).name}[{place}] : {self._operand(of).type}"

        with ExitStack() as loops:
            for axis, step in within.items():
                loops.enter_context(writer.loop(step, 0, self._filled(axis)))
            if isinstance(value, Position):
                index = writer.index(substitute(value.index, point))
                found = writer.value(f"arith.index_cast {index} : index to i64")
            else:
                index = writer.index(substitute(value.offset, point))
                if shift:
                    moved = writer.value(f"memref.load {element(shift)}")
                    moved = writer.value(f"arith.index_cast {moved} : i64 to index")
                    index = writer.arithmetic("addi", index, moved)
                found = self._element_of(value, index)
            writer.line(f"memref.store {found}, {element(tile)}")

    def _element_of(self, load: Load, index: str) -> str:
        writer, array = self.writer, self.arguments[load.buffer]
        if load.buffer.size == 0:
            return writer.constant(stored_type(load.buffer), 0).name
        if load.guarded:
            index = writer.arithmetic("maxsi", index, writer.index(0))
            index = writer.arithmetic("minsi", index, writer.index(load.buffer.size - 1))
        return writer.value(f"memref.load {array.name}[{index}] : {array.type}")


def _spelling(instruction: Instruction) -> tuple[str, str]:
    """The HIVM operation of a vector instruction, and its attribute."""
    opcode, result, source = instruction.opcode, instruction.tiles[0], instruction.operands[0]
    name = _OPERATIONS.get(opcode, f"v{opcode}")
    if isinstance(source, Scalar):
        return name, ""
    if opcode == "broadcast":
        grown = [k for k, axis in enumerate(source.dims) if axis != result.dims[k]]
        return name, f"broadcast_dims = {grown}"
    if opcode == "transpose":
        order = [source.dims.index(axis) if axis else k for k, axis in enumerate(result.dims)]
        return name, f"permutation = {order}"
    if opcode == "cast":
        truncates = source.dtype.is_float and result.dtype.is_integer
        return name, f"round_mode = <{'trunc' if truncates else 'rint'}>"
    if PRIMITIVES[opcode].compares:
        return "vcmp", f"compare_mode = <{opcode}>"
    return name, ""
