"""A tile is a small box of points whose values lie in registers."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.graph.index import Axis
from fusewright.llvm.builder import Reg
from fusewright.llvm.reducing import Combine, combine_all
from fusewright.system.memos import memoised
from fusewright.targets.cpu.codegen.shuffles import Cell, permute, reduce_lanes

Point = tuple[int, ...]
Slot = tuple[Point, int]  # a point of the unrolled axes, and a register's number there


class Layout(NamedTuple):
    """The first `unrolled` axes have registers of their own for each step. The others lie
    row-major across the lanes; without any, each point is a scalar."""

    axes: tuple[Axis, ...]
    counts: tuple[int, ...]
    unrolled: int
    lanes: int

    @property
    def packed(self) -> tuple[Axis, ...]:
        return self.axes[self.unrolled :]

    @property
    def points(self) -> dict[Slot, tuple[Point, ...]]:
        """What each register holds, lane by lane. Lanes past the last point are padding."""
        return _points(self.counts, self.unrolled, self.lanes)

    def projection(self, onto: tuple[Axis, ...]) -> Callable[[Point], Point]:
        places = [self.axes.index(axis) for axis in onto]
        return lambda point: tuple([point[k] for k in places])


@memoised(512)
def _points(counts: Point, unrolled: int, lanes: int) -> dict[Slot, tuple[Point, ...]]:
    packed = list(itertools.product(*map(range, counts[unrolled:])))
    return {
        (step, start // lanes): tuple(step + point for point in packed[start : start + lanes])
        for step in itertools.product(*map(range, counts[:unrolled]))
        for start in range(0, len(packed), lanes)
    }


@dataclass(frozen=True)
class Tile:
    layout: Layout
    registers: dict[Slot, Reg]

    @staticmethod
    def of(layout: Layout, registers: Iterable[Reg]) -> Tile:
        """From registers in the order of the layout's slots."""
        return Tile(layout, dict(zip(layout.points, registers, strict=True)))

    @property
    def only(self) -> Reg:
        (register,) = self.registers.values()
        return register

    def map(self, function: Callable[[Reg], Reg]) -> Tile:
        return Tile(self.layout, {slot: function(reg) for slot, reg in self.registers.items()})

    def cells(self) -> dict[Point, Cell]:
        return {
            point: (self.registers[slot], lane)
            for slot, points in self.layout.points.items()
            for lane, point in enumerate(points)
        }

    def spread(self, layout: Layout) -> Tile:
        """The same values in a layout that has all of this one's axes."""
        own = self.layout
        if own == layout:
            return self
        if own.packed and own.packed != layout.packed:
            cells, project = self.cells(), layout.projection(own.axes)
            wanted = [[cells[project(p)] for p in points] for points in layout.points.values()]
            return Tile.of(layout, permute(wanted))
        project = layout.projection(own.axes[: own.unrolled])
        registers = {
            (step, k): self.registers[project(step), k if own.packed else 0].splat(layout.lanes)
            for step, k in layout.points
        }
        return Tile(layout, registers)

    def fold(self, layout: Layout, combine: Combine) -> Tile:
        """Reduces over the axes that `layout` lacks."""
        project = self.layout.projection(layout.axes)
        alike: dict[tuple[Point, ...], list[Reg]] = {}
        for slot, points in self.layout.points.items():
            alike.setdefault(tuple(map(project, points)), []).append(self.registers[slot])
        if self.layout.packed == layout.packed:
            return Tile.of(
                layout, (combine_all(alike[ps], combine) for ps in layout.points.values())
            )
        # Registers that hold the same rows are combined first, if all rows stay equally long.
        if len(set(Counter(point for points in alike for point in points).values())) == 1:
            alike = {points: [combine_all(same, combine)] for points, same in alike.items()}
        rows: dict[Point, list[Cell]] = {p: [] for ps in layout.points.values() for p in ps}
        for points, same in alike.items():
            for register, (lane, point) in itertools.product(same, enumerate(points)):
                rows[point].append((register, lane))
        found = dict(zip(rows, reduce_lanes(list(rows.values()), combine), strict=True))
        wanted = [[found[point] for point in points] for points in layout.points.values()]
        registers = permute(wanted) if layout.packed else [r.extract(k) for ((r, k),) in wanted]
        return Tile.of(layout, registers)
