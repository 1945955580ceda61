"""Brings a kernel's axes into normal form: no divisions that a split removes, and fewest loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fusewright.graph.index import (
    Axis,
    Index,
    Size,
    Symbol,
    axes_of,
    binaries,
    estimate,
    exact_quotient,
    leaves_of,
    parts_of,
    stride,
    substitute,
    volume,
)
from fusewright.kernel.ir import Kernel, Load, Position, Store, Values


def indices(kernel: Kernel) -> set[Index]:
    positions = [value.index for value in kernel.values if isinstance(value, Position)]
    return {*positions, *(access.offset for access in kernel.accesses)}


def symbols(kernel: Kernel) -> set[Symbol]:
    """The sizes given at launch that the kernel depends on."""
    sizes = [*indices(kernel), *kernel.limits.values(), *(axis.extent for axis in kernel.axes)]
    return {leaf for size in sizes for leaf in leaves_of(size) if isinstance(leaf, Symbol)}


def with_axes(
    kernel: Kernel, outer: Sequence[Axis], inner: Sequence[Axis], mapping: Mapping[Axis, Index]
) -> Kernel:
    stores = Values().copy(kernel.stores, mapping, tuple(inner))
    return replace(kernel, outer=tuple(outer), inner=tuple(inner), stores=tuple(stores))


def swap_in(axes: Sequence[Axis], old: Axis, new: Sequence[Axis]) -> list[Axis]:
    return [part for axis in axes for part in (new if axis == old else (axis,))]


def split_divided(kernel: Kernel, numbers: Iterator[int]) -> Kernel:
    """Splits each axis whose division by a factor of its extent appears in an index."""
    while (found := _divided_axis(kernel)) is not None:
        axis, high, low = found
        parts = Axis(next(numbers), high), Axis(next(numbers), low)
        outer, inner = swap_in(kernel.outer, axis, parts), swap_in(kernel.inner, axis, parts)
        kernel = with_axes(kernel, outer, inner, {axis: parts[0] * low + parts[1]})
    return kernel


def _divided_axis(kernel: Kernel) -> tuple[Axis, Size, Size] | None:
    divisions = {b for i in indices(kernel) for b in binaries(i) if b.name in ("div", "mod")}
    for division in sorted(divisions, key=lambda atom: atom.key):
        for product, factor in parts_of(division.left).items():
            if len(product) != 1 or not isinstance(axis := product[0], Axis):
                continue
            low = exact_quotient(division.right, factor)
            if low is None or estimate(low) <= 1 or (kernel.is_scan and axis in kernel.inner):
                continue
            high = exact_quotient(axis.extent, low)
            if high is not None and high != 1:
                return axis, high, low
    return None


def merge_contiguous(kernel: Kernel, numbers: Iterator[int] | None = None) -> Kernel:
    """Joins axes that every index walks as one, and numbers the result from `numbers`, or 0."""
    numbers = numbers or itertools.count()
    walked = indices(kernel)
    limited = set(kernel.limits).union(*map(axes_of, kernel.limits.values()))
    shifts = [a.shift.axes for a in kernel.stores if a.shift]
    strides = {axis: [stride(index, axis) for index in walked] for axis in kernel.axes}

    def continues(high: Axis, low: Axis) -> bool:
        pairs = zip(strides[high], strides[low], strict=True)
        in_step = all(b is not None and a == b * low.extent for a, b in pairs)
        is_free = limited.isdisjoint((high, low))
        return in_step and is_free and all((high in axes) == (low in axes) for axes in shifts)

    mapping: dict[Axis, Index] = {}

    def merged(axes: Sequence[Axis]) -> list[Axis]:
        runs: list[list[Axis]] = []
        for axis in axes:
            if runs and continues(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        result = [Axis(next(numbers), volume(axis.extent for axis in run)) for run in runs]
        for run, axis in zip(runs, result, strict=True):
            mapping.update(dict.fromkeys(run[:-1], 0) | {run[-1]: axis})
        return result

    outer, inner = merged(kernel.outer), merged(kernel.inner)
    renamed = {old: new for old, new in mapping.items() if isinstance(new, Axis)}
    limits = {renamed[axis]: substitute(end, mapping) for axis, end in kernel.limits.items()}
    return replace(with_axes(kernel, outer, inner, mapping), limits=limits)


def axes_of_access(access: Load | Store) -> frozenset[Axis]:
    """Those along which its address varies."""
    return axes_of(access.offset) | access.shift.axes if access.shift else axes_of(access.offset)


def footprint(access: Load | Store) -> int:
    """About how many bytes an access touches."""
    size = (access if isinstance(access, Load) else access.buffer).dtype.itemsize
    count = math.prod([estimate(axis.extent) for axis in axes_of_access(access)])
    return min(count * size, estimate(access.buffer.size) * access.buffer.dtype.itemsize)


def fastest_axis(offset: Index) -> Axis | None:
    """The axis along which an offset moves least."""
    steps = [(stride(offset, axis), axis) for axis in axes_of(offset)]
    ranked = [(abs(estimate(step)), -a.number, a) for step, a in steps if step is not None]
    return min(ranked)[2] if ranked else None
