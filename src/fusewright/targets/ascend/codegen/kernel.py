"""Emits one kernel: the loop over a core's tiles, and the HIVM operation of each instruction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Axis,
    Index,
    at_most,
    ceil_div,
    minimum,
    stride,
    substitute,
)
from fusewright.graph.primitives import PRIMITIVES, identity
from fusewright.kernel.ir import Buffer, Kernel, Load, Position, Store
from fusewright.targets.ascend.codegen.mlir import Memref, Named, Writer, element_type, memref_type
from fusewright.targets.ascend.schedule.capacity import round_up
from fusewright.targets.ascend.schedule.device import BLOCK_BYTES
from fusewright.targets.ascend.schedule.solver import Schedule
from fusewright.targets.ascend.schedule.tiles import Instruction, Loop, Operand, Scalar, Tile

_OPERATIONS = {"select": "vsel", "log": "vln", "broadcast": "vbrc"}  # others are v + the opcode
_REDUCERS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
_SCALAR_REDUCERS = {  # of integers, and of floats
    "add": ("addi", "addf"),
    "mul": ("muli", "mulf"),
    "max": ("maxsi", "maximumf"),
    "min": ("minsi", "minimumf"),
}
_LONGEST_SUM = 32  # terms that are left to one `vreduce`


def stored_type(buffer: Buffer) -> DType:
    return DType.int8 if buffer.dtype is DType.bool else buffer.dtype


class KernelEmitter:
    def __init__(
        self, writer: Writer, kernel: Kernel, schedule: Schedule, arguments: Mapping[Buffer, Named]
    ) -> None:
        self.writer, self.kernel, self.schedule = writer, kernel, schedule
        self.arguments = arguments
        self.starts: dict[Axis, Index] = {}  # where the current tile begins
        self.buffers: dict[Tile, Memref] = {}

    def emit(self, first: Index, step: int) -> None:
        """The tiles from `first` on, `step` apart."""
        outer, sizes = self.kernel.outer, self.schedule.sizes
        counts = [ceil_div(axis.extent, sizes[axis]) for axis in outer]
        with self.writer.tiles(counts, first, step) as numbers:
            self.starts = {axis: n * sizes[axis] for axis, n in zip(outer, numbers, strict=True)}
            self.starts |= dict.fromkeys(self.kernel.inner, 0)
            for item in self.schedule.body:
                if isinstance(item, Loop):
                    self._sweep(item)
                else:
                    self._instruction(item)

    def _end(self, axis: Axis) -> Index:
        return substitute(self.kernel.limits.get(axis, axis.extent), self.starts)

    def _sweep(self, loop: Loop) -> None:
        with ExitStack() as loops:
            for axis in self.kernel.inner:
                size = self.schedule.sizes[axis]
                if size != axis.extent:
                    number = self.writer.axis(ceil_div(axis.extent, size))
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

    def _buffer(self, tile: Tile) -> Memref:
        if tile not in self.buffers:
            self.buffers[tile] = self.writer.allocate(tile.dtype, self._shape(tile), "ub")
        return self.buffers[tile]

    def _operand(self, operand: Operand) -> Named:
        if isinstance(operand, Scalar):
            return self.writer.constant(operand.dtype, operand.value)
        return self._buffer(operand).whole

    def _slice(self, tile: Tile, dim: int, size: Index, start: Index = 0) -> Named:
        sizes = [size if k == dim else n for k, n in enumerate(self._shape(tile))]
        return self.writer.part(self._buffer(tile), sizes, dim, start)

    def _proper(self, operand: Operand) -> Named:
        """With a size of 1 wherever it does not vary, even if it is a single value."""
        whole = self._operand(operand)
        if isinstance(operand, Scalar) or operand.axes:
            return whole
        ones = [1] * len(operand.dims)
        return self.writer.recast(whole, "0", ones, ones, memref_type(operand.dtype, ones, "ub"))

    def _instruction(self, instruction: Instruction) -> None:
        tile, detail = instruction.tiles[0], instruction.detail
        if isinstance(detail, str) and instruction.opcode == "scan":
            self._scan(detail, *instruction.tiles)
        elif isinstance(detail, str):
            self._reduce(detail, tile, instruction.tiles[1])
        elif isinstance(detail, Load | Position) and instruction.opcode == "fetch":
            self._fetch(detail, *instruction.tiles)
        elif isinstance(detail, Load | Store):
            self._move(detail, tile)
        else:
            view = self._proper if instruction.opcode == "broadcast" else self._operand
            inputs = [view(operand) for operand in instruction.operands]
            name, attribute = _spelling(instruction)
            self.writer.operation(name, inputs, self._operand(tile), attribute)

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
        start = substitute(access.offset, self.starts)
        memory = writer.in_memory(array, tile.dtype, start, sizes, strides)
        local = writer.part(self._buffer(tile), sizes)
        if isinstance(access, Load):
            self.writer.operation("load", [memory], local)
        else:
            self.writer.operation("store", [local], memory)

    def _reduce(self, reducer: str, result: Tile, source: Tile) -> None:
        (dim,) = (k for k, axis in enumerate(source.dims) if axis != result.dims[k])
        terms = self._slice(source, dim, self._filled(source.dims[dim]))
        if reducer == "add" and result.dtype.is_float and self._shape(source)[dim] > _LONGEST_SUM:
            terms = self._folded(terms, Tile(source.dtype, source.dims), dim)
        # The CPU lowering reduces onto what the result holds.
        start = self.writer.constant(result.dtype, identity(reducer, result.dtype))
        self.writer.operation("vbrc", [start], self._operand(result))
        name = f"vreduce <{_REDUCERS[reducer]}>"
        self.writer.operation(name, [terms], self._proper(result), f"reduce_dims = [{dim}]")

    def _folded(self, terms: Named, sums: Tile, dim: int) -> Named:
        """Adds half to half in `sums`, so that accuracy does not hang on the order of `vreduce`."""
        zero, filled = self.writer.constant(sums.dtype, 0.0), self._filled(sums.dims[dim])
        count = filled if isinstance(filled, int) else self._shape(sums)[dim]
        if count != filled:
            self.writer.operation("vbrc", [zero], self._operand(sums))
        self.writer.operation("vadd", [terms, zero], self._slice(sums, dim, filled))
        while count > _LONGEST_SUM:
            half = round_up(-(-count // 2), BLOCK_BYTES // sums.dtype.itemsize)
            low, high = (self._slice(sums, dim, count - half, start) for start in (0, half))
            self.writer.operation("vadd", [low, high], low)
            count = half
        return self._slice(sums, dim, count)

    def _scan(self, reducer: str, result: Tile, source: Tile, carry: Tile) -> None:
        """Row after row if the scan runs across the tile's rows, and else on the scalar unit."""
        writer, (inner,) = self.writer, self.kernel.inner
        self._buffer(result)  # allocated outside the loops
        if inner != result.axes[-1]:
            dim, running = result.dims.index(inner), self._operand(carry)
            with writer.loop(writer.axis(self._filled(inner))) as row:
                inputs = [running, self._slice(source, dim, 1, row)]
                writer.operation(f"v{reducer}", inputs, self._slice(result, dim, 1, row))
                writer.operation(f"v{reducer}", inputs, running)
            return
        name = _SCALAR_REDUCERS[reducer][result.dtype.is_float]
        with self._each_element(result) as within:
            a, b = (writer.value(f"memref.load {self._at(x, within)}") for x in (carry, source))
            both = writer.value(f"arith.{name} {a}, {b} : {element_type(result.dtype)}")
            for tile in (result, carry):
                writer.line(f"memref.store {both}, {self._at(tile, within)}")

    @contextmanager
    def _each_element(self, tile: Tile) -> Iterator[dict[Axis, Axis]]:
        """Loops over the filled part of a tile. Gives the position in it along each axis."""
        within = {axis: self.writer.axis(self.schedule.sizes[axis]) for axis in tile.axes}
        with ExitStack() as loops:
            for axis, step in within.items():
                loops.enter_context(self.writer.loop(step, 0, self._filled(axis)))
            yield within

    def _at(self, tile: Tile, within: Mapping[Axis, Axis]) -> str:
        """An element, as `memref.load` and `memref.store` name it."""
        place = ", ".join(self.writer.index(within[axis] if axis else 0) for axis in tile.dims)
        return f"{self._operand(tile).name}[{place}] : {self._operand(tile).type}"

    def _fetch(self, value: Load | Position, tile: Tile, shift: Tile | None = None) -> None:
        writer = self.writer
        self._buffer(tile)  # allocated outside the loops
        with self._each_element(tile) as within:
            point = self.starts | {axis: self.starts[axis] + step for axis, step in within.items()}
            if isinstance(value, Position):
                index = writer.index(substitute(value.index, point))
                found = writer.value(f"arith.index_cast {index} : index to i64")
            else:
                index = writer.index(substitute(value.offset, point))
                if shift:
                    moved = writer.value(f"memref.load {self._at(shift, within)}")
                    moved = writer.value(f"arith.index_cast {moved} : i64 to index")
                    index = writer.arithmetic("addi", index, moved)
                found = self._element_of(value, index)
            writer.line(f"memref.store {found}, {self._at(tile, within)}")

    def _element_of(self, load: Load, index: str) -> str:
        writer, array = self.writer, self.arguments[load.buffer]
        size, nothing = load.buffer.size, writer.constant(stored_type(load.buffer), 0)
        if size == 0:
            return nothing.name
        if load.guarded:
            index = writer.arithmetic("maxsi", index, writer.index(0))
            index = writer.arithmetic("minsi", index, writer.index(size - 1))
        loading = f"memref.load {array.name}[{index}] : {array.type}"
        if not load.guarded or at_most(1, size):
            return writer.value(loading)
        is_there = writer.value(f"arith.cmpi sgt, {writer.index(size)}, {writer.index(0)} : index")
        found, otherwise = writer.name(), f"}} else {{ scf.yield {nothing} }}"
        with writer.region(f"{found} = scf.if {is_there} -> ({nothing.type}) {{", otherwise):
            writer.line(f"scf.yield {writer.value(loading)} : {nothing.type}")
        return found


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
