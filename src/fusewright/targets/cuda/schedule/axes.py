"""Joins a kernel's axes into the few that threads are laid along, and finds its vector width.

On a GPU a division by a constant is cheap and an idle thread is not. So axes are joined even where
some operand then has to take them apart again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fusewright.graph.index import (
    Axis,
    Index,
    axes_of,
    bind,
    exact_quotient,
    rejoin,
    stride,
    substitute,
    unflatten,
    volume,
)
from fusewright.kernel.axes import footprint, with_axes
from fusewright.kernel.ir import Kernel, Load, Store
from fusewright.system.memos import memoised
from fusewright.targets.cuda.schedule.model import ACCESS_BYTES, power_below

_MOST_LANES = 8  # a whole access of halves; more would only lengthen the code for bytes
_MOST_IN_FLIGHT = 64  # elements of one group; more would leave registers for too few threads
_GROUP, _LANE = 1 << 20, 1 << 21  # numbers that no kernel's axes have


def joined(kernel: Kernel, outer: Sequence[Sequence[Axis]], inner: Sequence[Axis] = ()) -> Kernel:
    """One outer axis for each group in `outer`, and one inner axis unless `inner` is empty.

    Each group lists its axes slowest first. An empty one gives an axis of extent 1.
    """
    mapping: dict[Axis, Index] = {}
    axes = []
    for number, group in enumerate([*outer, inner] if inner else outer):
        shape = [axis.extent for axis in group]
        axes.append(Axis(number, volume(shape)))
        mapping |= bind(group, unflatten(axes[-1], shape))
    return with_axes(kernel, axes[: len(outer)], axes[len(outer) :], mapping)


@dataclass(frozen=True)
class Spread:
    """An index with one axis written as `group * lanes + lane`."""

    index: Index
    group: Axis
    lane: Axis

    @property
    def is_uniform(self) -> bool:
        return self.lane not in axes_of(self.index)

    @property
    def is_vector(self) -> bool:
        """Whether the lanes are neighbours, and start at a multiple of their number."""
        if stride(self.index, self.lane) != 1:
            return False
        return exact_quotient(self.index - self.lane, self.lane.extent) is not None


@memoised(1024)
def spread(index: Index, axis: Axis, lanes: int) -> Spread:
    group, lane = Axis(_GROUP, axis.extent // lanes), Axis(_LANE, lanes)
    parts: Mapping[Axis, Index] = {axis: group * lanes + lane}
    return Spread(rejoin(substitute(index, parts)), group, lane)


def heavy(accesses: Iterable[Load | Store], axis: Axis) -> list[Load | Store]:
    """Those along `axis` that move a fair share of the bytes."""
    sizes = [(x, footprint(x)) for x in accesses if axis in axes_of(x.offset)]
    largest = max((size for _, size in sizes), default=0)
    return [access for access, size in sizes if 8 * size >= largest]


def widest_lanes(accesses: Sequence[Load | Store]) -> int:
    itemsize = max((access.buffer.dtype.itemsize for access in accesses), default=ACCESS_BYTES)
    affordable = power_below(_MOST_IN_FLIGHT // max(1, len(accesses)))
    return min(_MOST_LANES, ACCESS_BYTES // itemsize, affordable)


def vector_lanes(accesses: Iterable[Load | Store], axis: Axis, most: int = _MOST_LANES) -> int:
    """The most lanes along `axis` at which half of the heavy accesses are aligned vectors."""
    along = heavy(accesses, axis)
    lanes = min(most, widest_lanes(along))
    while lanes > 1:
        if exact_quotient(axis.extent, lanes) is not None:
            vectors = sum(spread(access.offset, axis, lanes).is_vector for access in along)
            if 2 * vectors >= len(along):
                break
        lanes //= 2
    return lanes
