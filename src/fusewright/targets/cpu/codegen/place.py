"""A place in the loop nest: which tile of which axes the code there works on."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusewright.graph.index import (
    Atom,
    Axis,
    Index,
    axes_of,
    leaves_of,
    stride,
    substitute,
    terms_of,
)
from fusewright.kernel.ir import Buffer, Value
from fusewright.llvm.builder import I1, I32, I64, Function, Reg
from fusewright.llvm.indices import emit_index
from fusewright.system.memos import memoised
from fusewright.targets.cpu.codegen.tiles import Layout, Point, Tile

# With small steps, an index that is far from 0 has one sign throughout a tile.
_SMALL_STEP, _FAR = 1 << 16, 1 << 30


@dataclass(frozen=True)
class Place:
    """`bound` holds the symbols, and where the tile starts along each axis that is in scope.

    `counts` is the tile's size along the axes that are tiled. Along those in `live`, only that
    many steps are real, but at least one. `known` holds the values computed so far.
    """

    fn: Function
    pointers: Mapping[Buffer, Reg]
    bound: Mapping[Atom, Reg]
    packed: tuple[Axis, ...] = ()
    lanes: int = 1
    counts: Mapping[Axis, int] = field(default_factory=dict)
    live: Mapping[Axis, Reg] = field(default_factory=dict)
    known: dict[Value, Tile] = field(default_factory=dict)

    def at(
        self, axis: Axis, start: Reg, count: int | None = None, live: Reg | None = None
    ) -> Place:
        """A place inside this one. Without a count, the axis is at a single point."""
        counts = {a: n for a, n in self.counts.items() if a != axis}
        lives = {a: n for a, n in self.live.items() if a != axis}
        return replace(
            self,
            bound={**self.bound, axis: start},
            counts=counts if count is None else counts | {axis: count},
            live=lives if live is None else lives | {axis: live},
            known={v: tile for v, tile in self.known.items() if axis not in v.axes},
        )

    def layout(self, axes: Collection[Axis]) -> Layout:
        """Of a value that varies along `axes`."""
        unrolled = [axis for axis in self.counts if axis in axes and axis not in self.packed]
        packed = [axis for axis in self.packed if axis in axes and axis in self.counts]
        order = (*sorted(unrolled, key=lambda axis: axis.number), *packed)
        counts = tuple(self.counts[axis] for axis in order)
        return Layout(order, counts, len(unrolled), self.lanes if packed else 1)

    def index(self, index: Index, steps: Mapping[Axis, int] | None = None) -> Reg:
        """At the tile's first point, or that many steps from it."""
        moved: dict[Atom, Reg] = {a: self.bound[a] + n for a, n in (steps or {}).items() if n}
        return emit_index(self.fn, index, {**self.bound, **moved} if moved else self.bound)

    def hoist(self, offset: Index, axis: Axis) -> None:
        """Works out the part of an offset that the loop over `axis` leaves the same.

        LLVM would multiply by a stride that is known only at launch in every round.
        """
        if (fixed := _fixed_part(offset, axis)) is not None:
            self._opaque(fixed)

    def offset(self, offset: Index) -> Reg:
        """Like `index`, but it builds on what `hoist` has worked out."""
        if leaves_of(offset) == axes_of(offset):
            return self.index(offset)
        axis = next(reversed([*self.bound]))
        fixed = _fixed_part(offset, axis) if isinstance(axis, Axis) else None
        if fixed is None:
            return self.index(offset)
        return self._opaque(fixed) + self.index(offset - fixed)

    def _opaque(self, index: Index) -> Reg:
        """Strength reduction would spend a tenth of LLVM's time on other ways to write it."""
        value = self.index(index)
        is_left = value.literal is not None or self.fn.name in self.fn.module.optimised
        return value if is_left else self.fn.pure(I64, f"freeze {value}")

    def indices(self, index: Index, layout: Layout, points: Sequence[Point]) -> Reg:
        """At some points of the tile, one a lane."""
        if not layout.packed:
            return self.index(index, dict(zip(layout.axes, points[0], strict=True)))
        padded = [*points, *[points[0]] * (layout.lanes - len(points))]
        spread: dict[Atom, Reg] = {
            axis: self.bound[axis].splat(layout.lanes) + self.fn.vector(I64, [p[k] for p in padded])
            for k, axis in enumerate(layout.axes)
            if axis in axes_of(index)
        }
        return emit_index(self.fn, index, {**self.bound, **spread}, I64.times(layout.lanes))

    def is_natural(self, index: Index, layout: Layout, points: Sequence[Point]) -> Reg:
        """In which lanes an index is not negative. Compares 32 bits a lane, if it can."""
        steps = [stride(index, axis) for axis in layout.packed]
        small = [step for step in steps if isinstance(step, int) and abs(step) < _SMALL_STEP]
        if small != steps:
            return self.indices(index, layout, points) >= 0
        start = self.index(
            index, dict(zip(layout.axes[: layout.unrolled], points[0], strict=False))
        )
        start = start.intrinsic("smax", -_FAR).intrinsic("smin", _FAR).convert("trunc", I32)
        least = [-sum(map(operator.mul, small, point[layout.unrolled :])) for point in points]
        least += [0] * (layout.lanes - len(points))
        return self.fn.vector(I32, least) <= start.splat(layout.lanes)

    def is_cut(self, layout: Layout) -> bool:
        """Whether it is known only at run time which of the layout's points are real."""
        return any(axis in self.live for axis in layout.axes)

    def mask(self, layout: Layout, points: Sequence[Point | None]) -> Reg | None:
        """Which lanes hold real points, or None if all do."""
        padded = [*points, *[None] * (layout.lanes - len(points))]
        mask = None
        for k, axis in enumerate(layout.axes):
            if axis in self.live and any(point and point[k] for point in padded):
                steps = [layout.counts[k] if point is None else point[k] for point in padded]
                live = self.live[axis].intrinsic("smin", layout.counts[k]).convert("trunc", I32)
                real = self.fn.vector(I32, steps) < live.splat(layout.lanes)
                mask = real if mask is None else mask & real
        if mask is None and None in padded:
            return self.fn.vector(I1, [point is not None for point in padded])
        return mask


@memoised(512)
def _fixed_part(offset: Index, axis: Axis) -> Index | None:
    """None if there is no gain in splitting the offset."""
    if leaves_of(offset) == axes_of(offset) or not stride(offset, axis):
        return None
    fixed = substitute(offset, {axis: 0})
    return fixed - terms_of(fixed).get((), 0)  # Neighbours then share a register.
