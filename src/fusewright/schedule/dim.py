"""The tilings that a target accepts, and the `dim` attribute, which asks for one of them.

A band is one loop nest, after long reductions have been split. Each of its axes has an outer and an
inner tile.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.errors import ScheduleError
from fusewright.graph.index import Axis
from fusewright.kernel.ir import Kernel, Step
from fusewright.schedule.tiling import Role, role

# Stands for the whole of an axis whose extent is known only at launch.
DYNAMIC_EXTENT = 2**31 - 1
_LONGEST_DIM = 1 << 20  # characters
_MAPPINGS = {"b0", "b1", "b2", "t0", "t1", "t2"}


class Tile(NamedTuple):
    outer: int
    inner: int


Tiles = Mapping[Axis, Tile]
Dim = Mapping[tuple[int, int], Tile]  # by band and axis number


@dataclass(frozen=True)
class Span:
    """The sizes from `least` to `most` that are multiples of `multiple`, and `most` itself."""

    least: int
    most: int
    multiple: int = 1
    reason: str = ""  # for a span that is narrower than the axis

    def __contains__(self, size: int) -> bool:
        return size == self.most or (self.least <= size < self.most and size % self.multiple == 0)

    def __str__(self) -> str:
        sizes = f"from {self.least} to {self.most}" if self.least < self.most else str(self.most)
        multiple = f", a multiple of {self.multiple}" if self.multiple > 1 else ""
        return sizes + multiple + (f" ({self.reason})" if self.reason else "")


@dataclass(frozen=True)
class AxisSpace:
    """`chosen` is the solver's own choice."""

    axis: Axis
    role: Role
    outer: Span
    inner: Span
    chosen: Tile

    def refusal(self, tile: Tile) -> str | None:
        """An inner tile of 1, or of the outer tile's size, asks for no second level."""
        if tile.outer not in self.outer:
            return f"the outer tile must be {self.outer}, not {tile.outer}"
        if tile.inner in (1, tile.outer):
            return None
        if tile.inner not in self.inner:
            return f"the inner tile must be {self.inner}, not {tile.inner}"
        if tile.inner > tile.outer or (tile.outer % tile.inner and tile.outer < extent(self.axis)):
            return f"the inner tile {tile.inner} does not divide the outer tile {tile.outer}"
        return None


@dataclass(frozen=True)
class Band:
    """`overflow` says why tiles that each suit their axis do not fit the hardware together.

    Where few combinations do, `suggestions` has some for the tuner, each for the first axes.
    """

    axes: tuple[AxisSpace, ...]
    overflow: Callable[[Tiles], str | None] = lambda _: None
    suggestions: tuple[tuple[Tile, ...], ...] = ()


def extent(axis: Axis) -> int:
    return max(1, axis.extent) if isinstance(axis.extent, int) else DYNAMIC_EXTENT


def fixed_axis(kernel: Kernel, axis: Axis, reason: str) -> AxisSpace:
    whole = extent(axis)
    outer, inner = Span(whole, whole, reason=reason), Span(1, 1, reason=reason)
    return AxisSpace(axis, role(kernel, axis), outer, inner, Tile(whole, 1))


def fixed_band(step: Step, reason: str) -> Band:
    """A band that takes no tiling."""
    if not isinstance(step, Kernel):
        return Band(())
    return Band(tuple(fixed_axis(step, axis, reason) for axis in step.axes))


def read_dim(text: str) -> Dim:
    """Groups of band, axis, outer tile and inner tile."""
    if len(text) > _LONGEST_DIM:
        raise ScheduleError(f"dim is longer than {_LONGEST_DIM} characters")
    words = text.split()
    if not _MAPPINGS.isdisjoint(words):
        raise ScheduleError(
            "dim cannot map axes to blocks and threads: the solver does, "
            "within bind_block and bind_thread"
        )
    for word in words:
        if not re.fullmatch("[0-9]{1,18}", word):
            raise ScheduleError(f"dim holds {word!r:.40}, which is not a size or a position")
    if len(words) % 4:
        raise ScheduleError(
            f"dim has {len(words)} numbers, and takes groups of four: "
            "band, axis, outer tile, inner tile"
        )
    dim: dict[tuple[int, int], Tile] = {}
    for start in range(0, len(words), 4):
        band, axis, outer, inner = map(int, words[start : start + 4])
        if (band, axis) in dim:
            raise ScheduleError(f"dim names axis {axis} of band {band} twice")
        dim[band, axis] = Tile(outer, inner)
    return dim


def format_dim(dim: Dim) -> str:
    return " ".join(str(n) for place in sorted(dim) for n in (*place, *dim[place]))


def fit(dim: Dim, bands: Sequence[Band]) -> dict[int, Tiles]:
    """The tiles of each band that `dim` names. Raises `ScheduleError` unless all can be had."""
    found: dict[int, dict[Axis, Tile]] = {}
    for (number, position), tile in dim.items():
        if number >= len(bands):
            raise ScheduleError(f"dim names band {number}, but there are only {len(bands)}")
        axes = bands[number].axes
        if not axes:
            raise ScheduleError(f"dim names band {number}, which has no axes that take tiles")
        if position >= len(axes):
            raise ScheduleError(
                f"dim names axis {position} of band {number}, which has only {len(axes)}"
            )
        if why := axes[position].refusal(tile):
            raise ScheduleError(f"dim, band {number}, axis {position}: {why}")
        found.setdefault(number, {})[axes[position].axis] = tile
    for number, tiles in found.items():
        if why := bands[number].overflow(tiles):
            raise ScheduleError(f"dim, band {number}: {why}")
    return dict(found)
