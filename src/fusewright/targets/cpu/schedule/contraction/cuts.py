"""Cuts axes into tiles, the last of which may stop short at a limit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.graph.index import (
    Axis,
    Index,
    at_most,
    axes_of,
    ceil_div,
    estimate,
    flatten,
    minimum,
    substitute,
)
from fusewright.kernel.axes import merge_contiguous, swap_in, with_axes
from fusewright.kernel.ir import Kernel
from fusewright.llvm.processor import Processor
from fusewright.targets.cpu.schedule.vectors import choose_tile

Box = dict[Axis, int]  # how much of each axis goes into a tile, slowest axis first


@dataclass(frozen=True)
class Cut:
    """An axis as `counter * count + within`. Where one of the two would be idle, it is left out."""

    axis: Axis
    count: int
    counters: tuple[Axis, ...]
    within: tuple[Axis, ...]
    limits: Mapping[Axis, Index]

    @staticmethod
    def of(axis: Axis, count: int, numbers: Iterator[int], limit: Index | None = None) -> Cut:
        """`limit` is where the axis stops, if not at its extent."""
        if count == axis.extent:
            return Cut(axis, count, (), (axis,), {} if limit is None else {axis: limit})
        if count == 1 and limit is None:
            return Cut(axis, count, (axis,), (), {})
        counter = Axis(next(numbers), ceil_div(axis.extent, count))
        within = Axis(next(numbers), count)
        end = minimum(count, (axis.extent if limit is None else limit) - counter * count)
        return Cut(axis, count, (counter,), (within,), {} if end == count else {within: end})

    @property
    def index(self) -> Index:
        return sum(self.counters, 0) * self.count + sum(self.within, 0)

    @property
    def inverse(self) -> dict[Axis, Index]:
        if not self.counters or not self.within:
            return {}
        return {self.counters[0]: self.axis // self.count, self.within[0]: self.axis % self.count}


def box(run: Sequence[Axis], points: int) -> Box:
    """At most `points` of some axes, fastest first: whole ones, then a part of the next."""
    counts: Box = {}
    for axis in run:
        is_whole = isinstance(axis.extent, int) and axis.extent <= points
        if points > 1:
            counts[axis] = estimate(axis.extent) if is_whole else points
            points //= counts[axis]
    return dict(reversed(counts.items()))


def dense(axes: Sequence[Axis]) -> Index:
    return flatten(axes, [axis.extent for axis in axes])


def last_length(limit: Index) -> int | None:
    """Where the last tile stops, if that is known and all others are whole."""
    counters = axes_of(limit)
    length = substitute(limit, {counter: counter.extent - 1 for counter in counters})
    return length if isinstance(length, int) and len(counters) < 2 else None


def tidied(
    kernel: Kernel, processor: Processor, numbers: Iterator[int], is_panel: bool = False
) -> Kernel:
    """A copying kernel in the form that compiles best.

    A transposition is long code, and each limit would double it. So where it can, the last
    square moves back to end at the limit. In a panel that may be before the start of a row, where
    it finds the idle lanes of the row before, or a spare line in front.
    """
    kernel = merge_contiguous(kernel, numbers)
    tile = choose_tile(kernel, processor)
    if tile.crossing is None or not set(kernel.reads).isdisjoint(kernel.writes):
        return kernel
    for axis, limit in kernel.limits.items():
        side = tile.counts.get(axis, 1)
        is_row = is_panel and axis == kernel.outer[-1] and at_most(side, axis.extent)
        follows_another = all(at_most(2, counter.extent) for counter in axes_of(limit))
        may_precede = is_row and follows_another and side <= tile.lanes
        length = last_length(limit)
        if length and side > 1 and (side <= length or may_precede):
            square = Axis(next(numbers), ceil_div(axis.extent, side))
            within = Axis(next(numbers), side)
            moved = {axis: minimum(square * side, limit - side) + within}
            kernel = with_axes(kernel, swap_in(kernel.outer, axis, (square, within)), (), moved)
            others = {other: end for other, end in kernel.limits.items() if other != axis}
            kernel = replace(kernel, limits=others | {square: ceil_div(limit, side)})
    return kernel
