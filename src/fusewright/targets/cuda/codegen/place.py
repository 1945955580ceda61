"""Where a thread is along each axis, and the kernel's values there.

A point past the end of an axis is moved back onto the last one. So loads need no test, and only
stores and accumulations are masked. A value has one lane wherever all its lanes would be equal.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_

from fusewright.graph.index import Atom, Axis, Index, at_most, axes_of, exact_quotient
from fusewright.graph.nodes import topological
from fusewright.kernel.ir import Const, Load, Op, Position, Store, Value
from fusewright.llvm.builder import I64, Reg, Type
from fusewright.llvm.indices import emit_index
from fusewright.llvm.math.lanes import variables
from fusewright.llvm.scalar import (
    constant,
    emit_primitive,
    from_memory,
    memory_type,
    to_memory,
)
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.block import Block, Team
from fusewright.targets.cuda.schedule.axes import spread
from fusewright.targets.cuda.schedule.model import Layout, Loop

Point = Mapping[Axis, int]  # for each axis, which of the thread's groups


@dataclass(frozen=True)
class Span:
    """A thread's groups of `lanes` points along an axis. Positions count groups.

    `local` is the position within the block's tile, and `live` is None where it is sure to exist.
    """

    lanes: int
    local: list[Reg]
    positions: list[Reg]
    live: list[Reg | None]


def teams(layout: Layout) -> dict[Axis, Team]:
    """The threads that differ only in their place along each axis."""
    steps = itertools.accumulate((loop.threads for loop in layout), int.__mul__, initial=1)
    return {loop.axis: Team(step, loop.threads) for loop, step in zip(layout, steps, strict=False)}


def pack(scalars: list[Reg]) -> Reg:
    vector = scalars[0].fn.poison(scalars[0].type.times(len(scalars)))
    for lane, scalar in enumerate(scalars):
        vector = vector.insert(scalar, lane)
    return vector


def unpack(vector: Reg) -> list[Reg]:
    return [vector.extract(lane) for lane in range(vector.type.lanes)]


def alike(*registers: Reg) -> list[Reg]:
    """The same values, with the same number of lanes."""
    lanes = max(register.type.lanes for register in registers)
    return [register.splat(lanes) for register in registers]


@dataclass(frozen=True)
class Place:
    """Indices have the type `integer`. Places made from this one share `known` unless forked."""

    block: Block
    integer: Type
    limits: Mapping[Axis, Index]
    spans: Mapping[Axis, Span] = field(default_factory=dict)
    known: dict[tuple[Value, tuple[int, ...]], Reg] = field(default_factory=dict)

    def forked(self) -> Place:
        """For a loop or a branch, whose values are gone when it ends."""
        return replace(self, known=dict(self.known))

    def end(self, axis: Axis) -> Reg:
        return self.index(self.limits.get(axis, axis.extent))

    def at(self, axis: Axis, tile: int, number: Reg, local: list[Reg], lanes: int = 1) -> Place:
        """Adds an axis: the groups at `local` in its tile of this `number`."""
        local = [position.convert("zext", self.integer) for position in local]
        positions = [number * (tile // lanes) + position for position in local]
        live: list[Reg | None] = [None] * len(local)
        if axis in self.limits or exact_quotient(axis.extent, tile) is None:
            end = self.end(axis)
            count = end.like(end.literal // lanes) if end.literal else end.binary("udiv", lanes)
            live = [position < count for position in positions]
            positions = [position.intrinsic("smin", count - 1) for position in positions]
        return replace(self, spans={**self.spans, axis: Span(lanes, local, positions, live)})

    def along(self, loop: Loop, team: Team, number: Reg) -> Place:
        rank = team.rank(self.block.thread)
        local = [rank + k * loop.threads for k in range(loop.unroll)]
        return self.at(loop.axis, loop.tile, number, local, loop.lanes)

    def laid_out(self, layout: Layout, tiles: Mapping[Axis, Reg]) -> Place:
        """Adds the axes of a layout that `tiles` has a tile's number for."""
        place, team = self, teams(layout)
        for loop in layout:
            if loop.axis in tiles:
                place = place.along(loop, team[loop.axis], tiles[loop.axis])
        return place

    @property
    def lanes(self) -> int:
        return max((span.lanes for span in self.spans.values()), default=1)

    def points(self) -> list[Point]:
        counts = [range(len(span.positions)) for span in self.spans.values()]
        return [dict(zip(self.spans, slots, strict=True)) for slots in itertools.product(*counts)]

    def mask(self, point: Point, *conditions: Reg | None) -> Reg | None:
        """Whether the point exists and the conditions hold; None if that is certain."""
        tests = [*(self.spans[axis].live[slot] for axis, slot in point.items()), *conditions]
        present = [test for test in tests if test is not None]
        return reduce(and_, present) if present else None

    def index(self, index: Index, point: Point | None = None) -> Reg:
        """Of an index that is the same in all lanes."""
        (scalar,) = self._indices(index, point or {})[0]
        return scalar

    def _indices(self, index: Index, point: Point, split: bool = True) -> tuple[list[Reg], bool]:
        """The index in each lane, or once if they agree. Unless `split`, an aligned run of
        neighbours is given by its start, and the flag is set."""
        fn = self.block.fn
        if isinstance(index, int):
            return [fn.const(self.integer, index)], False
        bound: dict[Atom, Reg] = dict(self.block.sizes)
        lanes, wide = 1, None
        for axis in axes_of(index):
            span = self.spans[axis]
            position = span.positions[point.get(axis, 0)]
            if span.lanes > 1:
                lanes, wide = span.lanes, spread(index, axis, span.lanes)
            bound[wide.group if wide and span.lanes > 1 else axis] = position
        if wide is None:
            return [emit_index(fn, index, bound, self.integer)], False
        is_run = not split and wide.is_vector
        scalars = [
            emit_index(fn, wide.index, bound | {wide.lane: fn.const(self.integer, k)}, self.integer)
            for k in range(1 if is_run or wide.is_uniform else lanes)
        ]
        return scalars, is_run

    def key(self, value: Value, point: Point) -> tuple[Value, tuple[int, ...]]:
        return value, tuple([slot for axis, slot in point.items() if axis in value.axes])

    def set(self, value: Value, point: Point, register: Reg) -> None:
        self.known[self.key(value, point)] = register

    def compute(self, values: Iterable[Value], point: Point) -> None:
        """`values` lists operands first, and leaves out only what is known."""
        for value in values:
            if (key := self.key(value, point)) not in self.known:
                self.known[key] = self._computed(value, point)

    def value(self, value: Value, point: Point) -> Reg:
        key = self.key(value, point)
        if key not in self.known:
            self.compute(topological([value]), point)
        return self.known[key]

    def _computed(self, value: Value, point: Point) -> Reg:
        match value:
            case Const():
                return constant(self.block.fn, value.dtype, value.value)
            case Position():
                return pack([x.convert("sext", I64) for x in self._indices(value.index, point)[0]])
            case Load():
                return self.load(value, point)
        assert isinstance(value, Op), "totals and running values are set by their sweep"
        operands = alike(*(self.known[self.key(x, point)] for x in value.operands))
        return emit_primitive(value.primitive, operands, value.operands[-1].dtype, value.dtype)

    def _addresses(self, access: Load | Store, point: Point) -> tuple[list[Reg], Type]:
        """Either one pointer and a type for all lanes, or a pointer for each."""
        buffer, lanes = access.buffer, self.lanes
        is_guarded = isinstance(access, Load) and access.guarded
        shift = access.shift and self.known[self.key(access.shift, point)]
        # An aligned vector lies wholly inside a buffer of whole vectors, or wholly outside.
        split = is_guarded and exact_quotient(buffer.size, lanes) is None
        if access.shift and shift:
            split = split or shift.type.lanes > 1 or not _is_multiple(access.shift, lanes)
        offsets, is_run = self._indices(access.offset, point, split)
        if shift:
            count = max(len(offsets), shift.type.lanes)
            moves = [shift.extract(k).convert("trunc", self.integer) for k in range(count)]
            offsets = [offsets[k % len(offsets)] + move for k, move in enumerate(moves)]
        type = memory_type(buffer.dtype).times(lanes if is_run else 1)
        if is_guarded:
            last = self.index(buffer.size - type.lanes)
            offsets = [offset.intrinsic("umin", last) for offset in offsets]
        start = self.block.pointers[buffer]
        return [start.offset(type.times(1), offset) for offset in offsets], type

    def load(self, access: Load | Store, point: Point) -> Reg:
        buffer, fn = access.buffer, self.block.fn
        pointers, type = self._addresses(access, point)

        def loaded() -> Reg:
            found = [device.load(x, type, buffer in self.block.constant) for x in pointers]
            return found[0] if len(found) == 1 else pack(found)

        if not (isinstance(access, Load) and access.guarded) or at_most(1, buffer.size):
            return from_memory(loaded(), buffer.dtype)
        nothing = fn.const(type.times(type.lanes * len(pointers)), 0)
        with variables(nothing) as (result,), fn.when(self.index(buffer.size) > 0):
            result.value = loaded()
        return from_memory(result.value, buffer.dtype)

    def store(self, store: Store, point: Point, value: Reg, is_atomic: bool = False) -> None:
        pointers, type = self._addresses(store, point)
        value = to_memory(value, store.buffer.dtype)
        if type.lanes > 1 and not is_atomic:
            device.store(pointers[0], value.splat(type.lanes))
            return
        if type.lanes > 1:
            pointers = [pointers[0].offset(type.times(1), k) for k in range(type.lanes)]
        for lane, pointer in enumerate(pointers):
            (device.add_atomically if is_atomic else device.store)(pointer, value.extract(lane))

    def in_tile(
        self, array: Reg, type: Type, point: Point, pitches: Mapping[Axis, int]
    ) -> list[Reg]:
        """The address of each lane in an array that holds the block's tile, with these strides."""
        lanes, step = 1, 0
        for axis, pitch in pitches.items():
            span = self.spans[axis]
            array = array.offset(type, span.local[point[axis]] * (span.lanes * pitch))
            if span.lanes > 1:
                lanes, step = span.lanes, pitch
        return [array.offset(type, lane * step) for lane in range(lanes)]


def _is_multiple(shift: Value, lanes: int) -> bool:
    if not isinstance(shift, Op) or shift.primitive != "mul":
        return lanes == 1
    return any(isinstance(x, Const) and x.value % lanes == 0 for x in shift.operands)
