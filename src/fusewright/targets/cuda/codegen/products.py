"""Emits the work of one block on one tile of a matrix product, epilogue included."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from fusewright.graph.index import Axis, at_most, exact_quotient
from fusewright.llvm.builder import F32, Reg, Variable
from fusewright.llvm.math.lanes import variables
from fusewright.llvm.scalar import constant, fused_multiply_add, memory_type
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.block import Team
from fusewright.targets.cuda.codegen.kernel import emit_stores
from fusewright.targets.cuda.codegen.place import Place, pack, unpack
from fusewright.targets.cuda.schedule.model import ACCESS_BYTES, WARP, Factor, ProductSchedule

_LONGEST_CHAIN = 512  # of fused multiply-adds, about as in a BLAS library


def emit_product(place: Place, schedule: ProductSchedule, tiles: Mapping[Axis, Reg]) -> None:
    kind = _TensorCores if schedule.dtype.is_half else _Registers
    kind(place, schedule, tiles).emit()


class _Product(ABC):
    """A thread sums at each of `rows`, for a group of `lanes` columns at each of `columns`."""

    lanes: int
    rows: list[Reg]
    columns: list[Reg]

    def __init__(self, place: Place, schedule: ProductSchedule, tiles: Mapping[Axis, Reg]) -> None:
        self.schedule, self.tiles = schedule, tiles
        self.fn, self.thread = place.block.fn, place.block.thread
        self.factors = schedule.rows, schedule.columns
        (self.inner,), self.type = schedule.kernel.inner, memory_type(schedule.dtype)
        self.padding = ACCESS_BYTES // schedule.dtype.itemsize
        for axis in schedule.kernel.outer:
            if axis not in (factor.axis for factor in self.factors):
                place = place.at(axis, 1, tiles[axis], [self.thread.like(0)])
        self.place = place

    @abstractmethod
    def pitches(self, factor: Factor) -> dict[Axis, int]:
        """How the factor's tile lies in shared memory."""

    @abstractmethod
    def multiply(self, arrays: Sequence[Reg], sums: Sequence[Sequence[Variable]]) -> None:
        """Adds the product of the two tiles."""

    def emit(self) -> None:
        fn, depth = self.fn, self.schedule.depth
        steps = (self.place.end(self.inner) + (depth - 1)).binary("udiv", depth)
        with self._zeros() as sums, fn.when(steps > 0, likely=True):
            self._accumulate(steps, sums)
        self._finish([[variable.value for variable in row] for row in sums])

    @contextmanager
    def _zeros(self) -> Iterator[list[list[Variable]]]:
        """A sum for each of this thread's rows and groups of columns."""
        zero, width = constant(self.fn, self.schedule.total.dtype, 0, self.lanes), len(self.columns)
        with variables(*[zero] * (len(self.rows) * width)) as flat:
            yield [flat[first : first + width] for first in range(0, len(flat), width)]

    def _at_step(self, factor: Factor, step: Reg) -> Place:
        tiles = {factor.axis: self.tiles[factor.axis], self.inner: step}
        return self.place.forked().laid_out(factor.layout, tiles)

    def _fetch(self, step: Reg) -> list[Reg]:
        """This thread's part of both tiles. Past the end of the sum, it is zero."""
        registers = []
        for factor in self.factors:
            place = self._at_step(factor, step)
            for point in place.points():
                value = place.value(factor.value, point).splat(place.lanes)
                live = place.spans[self.inner].live[point[self.inner]]
                registers.append(value if live is None else live.select(value, 0))
        return registers

    def _accumulate(self, steps: Reg, sums: Sequence[Sequence[Variable]]) -> None:
        """The next tiles are on their way from memory while these are multiplied."""
        shared, extents = self.place.block.shared, {self.inner: self.schedule.depth}
        extents |= {factor.axis: factor.tile for factor in self.factors}
        sizes = [
            max(extents[axis] * pitch for axis, pitch in self.pitches(factor).items())
            for factor in self.factors
        ]
        with (
            variables(*self._fetch(steps.like(0))) as fetched,
            self.fn.loop(0, steps) as step,
            shared.repeated(),
        ):
            with shared.exchange([size * self.schedule.dtype.itemsize for size in sizes]) as arrays:
                self._lay_down(arrays, [variable.value for variable in fetched], step)
            following = self._fetch((step + 1).intrinsic("smin", steps - 1))
            for variable, register in zip(fetched, following, strict=True):
                variable.value = register
            self.multiply(arrays, sums)

    def _lay_down(self, arrays: Sequence[Reg], registers: list[Reg], step: Reg) -> None:
        remaining = iter(registers)
        for factor, array in zip(self.factors, arrays, strict=True):
            place, pitches = self._at_step(factor, step), self.pitches(factor)
            for point, register in zip(place.points(), remaining, strict=False):
                slots = place.in_tile(array, self.type, point, pitches)
                if pitches[factor.layout[0].axis] == 1:
                    device.store(slots[0], register)
                else:
                    for lane, slot in enumerate(slots):
                        device.store(slot, register.extract(lane))

    def _finish(self, sums: list[list[Reg]]) -> None:
        """Hands the sums to the ordinary emitter, a row at a time to spare registers."""
        schedule, (rows, columns) = self.schedule, self.factors
        lanes, local = self.lanes, self.columns
        if exact_quotient(columns.axis.extent, lanes) is None:
            local = [group * lanes + k for group in local for k in range(lanes)]
            sums = [[scalar for group in row for scalar in unpack(group)] for row in sums]
            lanes = 1
        place = self.place.forked().at(rows.axis, rows.tile, self.tiles[rows.axis], self.rows)
        place = place.at(columns.axis, columns.tile, self.tiles[columns.axis], local, lanes)
        for row, found in itertools.groupby(place.points(), lambda point: point[rows.axis]):
            points = list(found)
            for point in points:
                place.set(schedule.total, point, sums[row][point[columns.axis]])
            emit_stores(place, schedule.kernel, schedule.kernel.stores, points)


class _Registers(_Product):
    """16 x 16 threads, each with squares of 4 x 4 sums."""

    lanes, side = 4, 16

    def __init__(self, place: Place, schedule: ProductSchedule, tiles: Mapping[Axis, Reg]) -> None:
        super().__init__(place, schedule, tiles)
        ranks = (Team(step, self.side).rank(self.thread) for step in (self.side, 1))
        self.row_groups, self.columns = (
            [rank + first for first in range(0, factor.tile // self.lanes, self.side)]
            for rank, factor in zip(ranks, self.factors, strict=True)
        )
        self.rows = [x * self.lanes + k for x in self.row_groups for k in range(self.lanes)]

    def pitches(self, factor: Factor) -> dict[Axis, int]:
        return {factor.axis: 1, self.inner: factor.tile + self.padding}

    def multiply(self, arrays: Sequence[Reg], sums: Sequence[Sequence[Variable]]) -> None:
        """In a long sum of floats each tile's sums start from zero, which keeps errors small."""
        if not self.type.is_float or at_most(self.inner.extent, _LONGEST_CHAIN):
            self._add_products(arrays, sums)
            return
        with self._zeros() as fresh:
            self._add_products(arrays, fresh)
        for whole, part in zip(itertools.chain(*sums), itertools.chain(*fresh), strict=True):
            whole.value += part.value

    def _add_products(self, arrays: Sequence[Reg], sums: Sequence[Sequence[Variable]]) -> None:
        vector = self.type.times(self.lanes)
        with self.fn.loop(self.thread.like(0), self.schedule.depth) as level:
            lines = [
                array.offset(self.type, level * self.pitches(factor)[self.inner])
                for array, factor in zip(arrays, self.factors, strict=True)
            ]
            left, right = (
                [device.load(line.offset(vector, group), vector) for group in groups]
                for line, groups in zip(lines, (self.row_groups, self.columns), strict=True)
            )
            scalars = [scalar for group in left for scalar in unpack(group)]
            for scalar, row in zip(scalars, sums, strict=True):
                a = scalar.splat(self.lanes)
                for b, held in zip(right, row, strict=True):
                    is_float = self.type.is_float
                    held.value = (
                        fused_multiply_add(a, b, held.value) if is_float else a * b + held.value
                    )


class _TensorCores(_Product):
    """2 x 4 warps, each with a block of the tile. See `device.multiply_tiles` for its lanes."""

    lanes = 2

    def __init__(self, place: Place, schedule: ProductSchedule, tiles: Mapping[Axis, Reg]) -> None:
        super().__init__(place, schedule, tiles)
        height, width = schedule.rows.tile // 2, schedule.columns.tile // 4
        top = Team(4 * WARP, 2).rank(self.thread) * height
        across = Team(WARP, 4).rank(self.thread)
        line, pair = Team(4, 8).rank(self.thread), Team(1, 4).rank(self.thread)
        self.rows = [top + line + k for k in range(0, height, 8)]
        self.columns = [across * (width // 2) + pair + k for k in range(0, width // 2, 4)]
        self.corners = top, across * width

    def pitches(self, factor: Factor) -> dict[Axis, int]:
        """As in memory. The padding puts eight rows in eight different sets of banks."""
        if factor.layout[0].axis == self.inner:
            return {factor.axis: self.schedule.depth + self.padding, self.inner: 1}
        return {factor.axis: 1, self.inner: factor.tile + self.padding}

    def _square(self, side: int, array: Reg, line: int, level: int) -> list[Reg]:
        """16 lines of a factor from the warp's corner on, 16 deep, in the order of `a`."""
        factor = self.factors[side]
        pitches = self.pitches(factor)
        along, deep = pitches[factor.axis], pitches[self.inner]
        row, later, deeper = (Team(*team).rank(self.thread) for team in ((1, 8), (8, 2), (16, 2)))
        own = (
            (self.corners[side] + later * 8) * along + deeper * (8 * deep) + row * max(along, deep)
        )
        start = array.offset(self.type, own).offset(self.type, line * along + level * deep)
        return device.load_tiles(start, is_turned=along == 1)

    def multiply(self, arrays: Sequence[Reg], sums: Sequence[Sequence[Variable]]) -> None:
        """Tensor cores round towards zero as they add, so a long sum in them drifts. Each tile's
        sums therefore start from zero, and ordinary additions collect them."""
        levels, lines = range(0, self.schedule.depth, 16), range(0, 8 * len(self.columns), 16)
        squares = [[self._square(1, arrays[1], line, level) for level in levels] for line in lines]
        right = [[words[half::2] for words in deep] for deep in squares for half in range(2)]
        for first in range(0, len(self.rows), 2):
            left = [self._square(0, arrays[0], 8 * first, level) for level in levels]
            for column, upper, lower in zip(right, sums[first], sums[first + 1], strict=True):
                fresh = [self.fn.const(F32, 0.0)] * 4
                for a, b in zip(left, column, strict=True):
                    fresh = device.multiply_tiles(self.schedule.dtype, a, b, fresh)
                upper.value += pack(fresh[:2])
                lower.value += pack(fresh[2:])
