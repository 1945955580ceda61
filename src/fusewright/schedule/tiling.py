"""The tiling solver that all targets share: how much of each axis goes into one tile."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from fusewright.graph.index import (
    Axis,
    Index,
    Size,
    axes_of,
    ceil_div,
    estimate,
    maximum,
    minimum,
    stride,
    volume,
)
from fusewright.kernel.axes import footprint
from fusewright.kernel.ir import Kernel, Load, Store
from fusewright.system.memos import memoised

_T = TypeVar("_T")


class Role(enum.Enum):
    PARALLEL = "parallel"
    REDUCTION = "reduction"  # or otherwise bound to run in order


@dataclass(frozen=True)
class Constraint:
    """A tile along `axis` is a multiple of `multiple`, or the whole axis."""

    axis: Axis
    multiple: int = 1


def once_per_kernel(function: Callable[[Kernel], _T]) -> Callable[[Kernel], _T]:
    """Keeps the result with the kernel, as a cached property would. Callers must not change it."""

    @functools.wraps(function)
    def cached(kernel: Kernel) -> _T:
        known = vars(kernel)
        if function.__name__ not in known:
            known[function.__name__] = function(kernel)
        return cast(_T, known[function.__name__])

    return cached


def role(kernel: Kernel, axis: Axis) -> Role:
    return Role.REDUCTION if axis in kernel.inner or axis in kernel.serial else Role.PARALLEL


def grow(constraints: Sequence[Constraint], capacity: Size) -> dict[Axis, Size]:
    """Fills a tile of about `capacity` points, taking the axes in turn, each as far as it goes.

    The tile is larger only if the least multiples are. With symbolic extents the sizes are
    expressions, so the choice falls at launch.
    """
    sizes: dict[Axis, Size] = {c.axis: c.multiple for c in constraints}
    for constraint in constraints:
        axis, multiple = constraint.axis, constraint.multiple
        others = volume(minimum(n, a.extent) for a, n in sizes.items() if a != axis)
        steps = maximum(1, capacity // multiple // maximum(1, others))
        if isinstance(steps, int) and isinstance(axis.extent, int):
            sizes[axis] = min(
                axis.extent, even_share(ceil_div(axis.extent, multiple), steps) * multiple
            )
        else:
            sizes[axis] = steps * multiple
    return sizes


def even_share(count: Size, most: int) -> int:
    """A share of at most `most` that leaves the smallest rest: a near divisor, if there is one."""
    assert isinstance(count, int)
    fewest = max(1, -(-count // most))
    exact = (parts for parts in range(fewest, min(2 * fewest, fewest + 64)) if count % parts == 0)
    return max(1, -(-count // next(exact, fewest)))


def longest(axes: Iterable[Axis]) -> Axis:
    """Of equals, the outermost."""
    return max(axes, key=lambda axis: (estimate(axis.extent), -axis.number))


def memory_order(access: Load | Store) -> list[Axis]:
    """The axes of an access that have a fixed stride, fastest first."""
    return [*_memory_order(access.offset)]


@memoised(1024)
def _memory_order(offset: Index) -> list[Axis]:
    strides = {axis: stride(offset, axis) for axis in axes_of(offset)}
    ranks = {a: (abs(estimate(step)), -a.number) for a, step in strides.items() if step is not None}
    return sorted(ranks, key=ranks.__getitem__)


def contiguous_axes(access: Load | Store) -> list[Axis]:
    """The fastest axes of an access, as far as together they walk memory without a gap."""
    return [*_contiguous_axes(access.offset)]


@memoised(1024)
def _contiguous_axes(offset: Index) -> list[Axis]:
    run: list[Axis] = []
    for axis in _memory_order(offset):
        step = volume(earlier.extent for earlier in run)
        if stride(offset, axis) not in (step, -step):
            break
        run.append(axis)
    return run


@once_per_kernel
def leading_accesses(kernel: Kernel) -> list[Load | Store]:
    """For each order in which much memory is walked, one access; the heaviest order first."""
    weights: dict[tuple[Axis, ...], float] = {}
    leaders: dict[tuple[Axis, ...], Load | Store] = {}
    for access in kernel.accesses:
        order = tuple(memory_order(access))
        # A store that misses the cache also reads the line.
        weight = footprint(access) * (1.5 if isinstance(access, Store) else 1)
        if order:
            weights[order] = weights.get(order, 0) + weight
            leaders.setdefault(order, access)
    ranked = sorted(weights, key=lambda order: (-len(order), -weights[order]))
    heaviest = max(weights.values(), default=0)
    return [leaders[order] for order in ranked if weights[order] * 8 >= heaviest]


@once_per_kernel
def fastest_first(kernel: Kernel) -> list[Axis]:
    """The axes as the heaviest operands lie in memory."""
    walked = [axis for access in leading_accesses(kernel) for axis in memory_order(access)]
    return list(dict.fromkeys([*walked, *reversed(kernel.axes)]))


def walks(kernel: Kernel) -> list[Load | Store]:
    """The leading accesses that touch a new element at every point."""
    leaders = leading_accesses(kernel)
    return [access for access in leaders if len(axes_of(access.offset)) == len(kernel.axes)]


@once_per_kernel
def traffic(kernel: Kernel) -> int:
    """About how many bytes of memory the kernel touches."""
    largest: dict[object, int] = {}
    for access in kernel.accesses:
        largest[access.buffer] = max(largest.get(access.buffer, 0), footprint(access))
    return sum(largest.values())


def tile_count(sizes: Mapping[Axis, Size]) -> Size:
    return volume(1 if n == axis.extent else ceil_div(axis.extent, n) for axis, n in sizes.items())
