"""Proves that a kernel which changes a buffer in place reads nothing that it has overwritten."""

from __future__ import annotations

import itertools

from fusewright.graph.index import (
    Axis,
    Index,
    at_most,
    axes_of,
    exact_quotient,
    parts_of,
    substitute,
    volume,
)
from fusewright.kernel.ir import Buffer, Kernel


def can_overwrite(kernel: Kernel, buffer: Buffer) -> bool:
    """Each load must read the element that its own point writes, or one that no point writes."""
    loads = [load for load in kernel.loads if load.buffer is buffer]
    stores = [store for store in kernel.stores if store.buffer is buffer]
    return not kernel.axes or all(
        not (load.shift or store.shift)
        and (load.offset == store.offset or are_apart(load.offset, store.offset))
        for load, store in itertools.product(loads, stores)
    )


def are_apart(a: Index, b: Index) -> bool:
    """Whether two offsets differ, each at any point of its axes."""
    twins: dict[Axis, Index] = {axis: Axis(-1 - axis.number, axis.extent) for axis in axes_of(b)}
    gap = a - substitute(b, twins)
    if at_most(1, gap) or at_most(gap, -1):
        return True
    # Different columns: apart from multiples of a stride, the gap is less than that, but not 0.
    parts = parts_of(gap)
    for stride in {step for product, step in parts.items() if product}:
        rest = gap
        for product, step in parts.items():
            if product and exact_quotient(step, stride) is not None:
                rest -= volume(product) * step
        if any(at_most(1, x) and at_most(x, stride - 1) for x in (rest, -rest)):
            return True
    return False
