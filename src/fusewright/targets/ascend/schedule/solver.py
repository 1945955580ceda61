"""Chooses the tile that a vector core works on, to fit its unified buffer and fill the cores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fusewright.errors import UnsupportedError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Size, estimate
from fusewright.graph.printing import printable
from fusewright.kernel.ir import Kernel
from fusewright.schedule.tiling import (
    Constraint,
    fastest_first,
    grow,
    leading_accesses,
    memory_order,
    tile_count,
)
from fusewright.system.forks import cached_property
from fusewright.targets.ascend.schedule.capacity import Footprint, alignments, round_up
from fusewright.targets.ascend.schedule.device import REPEAT_BYTES, Device
from fusewright.targets.ascend.schedule.tiles import Body, lower

MOST_DIMS = 4  # the vendor's routines take three, and loop over further ones
# The least rows worth moving, in elements, best first: a repeat of float32, a transposed square.
_ROWS = (REPEAT_BYTES // 4, 16, 1)
# Estimates, since no device was at hand: starting a tile costs as much as this many points,
_TILE_OVERHEAD = 1024
# and a kernel with this many points for each core is large enough to need them all.
_CORE_POINTS = 4096
# The vendor's planner places buffers first-fit, and so leaves gaps.
_USABLE_SHARE = 7 / 8
_SHRINK, _CANDIDATES = 0.8, 8


@dataclass(frozen=True)
class Schedule:
    """`sizes` has every axis of the kernel. `padded` has those of a tile, slowest first, with
    their sizes in the unified buffer, of which the `body` needs at most `buffer_bytes`."""

    sizes: Mapping[Axis, int]
    padded: Mapping[Axis, int]
    tiles: Size  # of the outer axes, which the cores share out
    passes: int  # tiles of the inner axes, which one core takes in turn; a typical number
    buffer_bytes: int
    body: Body = field(repr=False)

    def __str__(self) -> str:
        tile = ", ".join(f"{a}: {self.sizes[a]} in {n}" for a, n in self.padded.items())
        return f"{self.tiles} tiles of ({tile}), {self.buffer_bytes} bytes of unified buffer"


def is_large(kernel: Kernel, device: Device) -> bool:
    return estimate(kernel.points) >= _CORE_POINTS * device.cores


class Solver:
    def __init__(self, kernel: Kernel, device: Device) -> None:
        self.kernel, self.device = kernel, device
        self.capacity = int(device.buffer_bytes * _USABLE_SHARE)
        self._bodies: dict[object, tuple[Body, dict[Axis, int], Footprint]] = {}
        self._orders = [memory_order(access) for access in leading_accesses(kernel)]

    @cached_property
    def layout(self) -> list[Axis]:
        """The axes that a tile may span, slowest first, as the heaviest access has them."""
        kernel = self.kernel
        walked = fastest_first(kernel)
        if kernel.is_scan:  # the unit scans across a tile's rows, and not along them
            walked.sort(key=lambda axis: axis in kernel.inner)
        stored = [axis for store in kernel.stores for axis in memory_order(store)[:1]]
        rows = [order[0] for order in self._orders]
        wanted = [*rows, *(a for a in walked if a in kernel.inner), *stored, *walked]
        chosen: set[Axis] = set()
        for axis in wanted:
            trial = [a for a in walked if a in chosen or a == axis]
            fits = len(trial) <= MOST_DIMS and self._reduces_at_ends(trial)
            if axis not in kernel.limiting and fits:
                chosen.add(axis)
        return [axis for axis in reversed(walked) if axis in chosen]

    def _reduces_at_ends(self, axes: list[Axis]) -> bool:
        runs = [is_inner for is_inner, _ in itertools.groupby(a in self.kernel.inner for a in axes)]
        return runs.count(False) <= 1

    def schedule(self, chosen: Mapping[Axis, int]) -> Schedule:
        """With tiles of these sizes, and of 1 along other axes. It may not fit."""
        kernel = self.kernel
        sizes = {axis: chosen.get(axis, 1) for axis in kernel.axes}
        layout = tuple(axis for axis in self.layout if sizes[axis] > 1)
        key = layout, all(sizes[axis] == axis.extent for axis in kernel.inner)
        if key not in self._bodies:
            body = lower(kernel, *key)
            self._bodies[key] = body, alignments(body), Footprint(body)
        body, multiples, footprint = self._bodies[key]
        padded = {axis: round_up(sizes[axis], multiples.get(axis, 1)) for axis in layout}
        tiles, passes = (tile_count({a: sizes[a] for a in x}) for x in (kernel.outer, kernel.inner))
        return Schedule(sizes, padded, tiles, estimate(passes), footprint.peak(padded), body)

    def around(self, fixed: Mapping[Axis, int]) -> Schedule | None:
        """The best that fits, of those with the `fixed` sizes."""
        for row in _ROWS:
            if candidates := list(itertools.islice(self._fitting(row, fixed), _CANDIDATES)):
                return min(candidates, key=self._cost)
        return None

    def best(self) -> Schedule:
        if schedule := self.around({}):
            return schedule
        operators = printable(", ".join(self.kernel.origins))
        raise UnsupportedError(
            f"{operators}: too many values are live at once for the unified buffer of "
            f"{self.device.name}"
        )

    def _fitting(self, row: int, fixed: Mapping[Axis, int]) -> Iterator[Schedule]:
        """Ever smaller tiles. Inner axes grow first, since rows that stay whole are read once."""
        rows = {order[0] for order in self._orders}
        rows.update(self.layout[-1:] if self.kernel.is_scan else ())
        axes = sorted(self.layout, key=lambda axis: axis in self.kernel.inner)[::-1]
        constraints = [Constraint(a, row if a in rows else 1) for a in axes if a not in fixed]
        most = min(estimate(self.kernel.points), self.capacity // DType.float32.itemsize)
        points = max(1, most // math.prod(fixed.values()))
        previous = None
        while points >= 1:
            sizes = {axis: estimate(size) for axis, size in grow(constraints, points).items()}
            if sizes != previous:
                schedule = self.schedule({**sizes, **fixed})
                if schedule.buffer_bytes <= self.capacity:
                    yield schedule
            previous, points = sizes, int(points * _SHRINK)

    def _cost(self, schedule: Schedule) -> tuple[bool, int]:
        """The work of the busiest core. First, though, a large kernel must reach every core."""
        tiles, passes, cores = estimate(schedule.tiles), schedule.passes, self.device.cores
        rounds = -(-tiles // cores)
        work = rounds * passes * (math.prod(schedule.padded.values()) + _TILE_OVERHEAD)
        return is_large(self.kernel, self.device) and tiles * passes < cores, work
