"""Rewrites a long reduction as partial results for chunks of an axis, which can run in parallel.

The chunks depend on the kernel's sizes alone, so results do not change with the number of threads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusewright.graph.index import (
    Axis,
    Index,
    Size,
    axes_of,
    ceil_div,
    flatten,
    minimum,
    volume,
)
from fusewright.kernel.axes import merge_contiguous, swap_in
from fusewright.kernel.ir import Buffer, Kernel, Store, Total, Value, Values
from fusewright.kernel.sweeps import is_swept, sweeps


class Chunks:
    """`axis` as `number * size + within`."""

    def __init__(self, kernel: Kernel, axis: Axis, size: Size) -> None:
        fresh = itertools.count(max(a.number for a in kernel.axes) + 1)
        count = 1 if size == axis.extent else ceil_div(axis.extent, size)
        self.axes = () if count == 1 else (Axis(next(fresh), count),)
        self.within = Axis(next(fresh), axis.extent if count == 1 else size)
        self.number: Index = self.axes[0] if self.axes else 0
        self.count = count
        self.mapping = {axis: self.number * size + self.within}
        end = minimum(self.within.extent, axis.extent - self.number * size)
        self.limits = {} if end == self.within.extent else {self.within: end}

    def partial(self, value: Value, kept: Sequence[Axis]) -> tuple[Buffer, Index]:
        """A buffer with one result for each chunk and each point of `kept`, and its offset."""
        shape = [axis.extent for axis in kept]
        buffer = Buffer("partial", value.dtype, self.count * volume(shape))
        return buffer, self.number * volume(shape) + flatten(kept, shape)

    def combined(self, values: Values, reducer: str, buffer: Buffer, offset: Index) -> Value:
        found = values.load(buffer, offset)
        return values.total(reducer, (found,), self.axes) if self.axes else found


def split_totals(kernel: Kernel, axis: Axis, size: Size, in_memory: bool = False) -> list[Kernel]:
    """Cuts the first sweep off, in chunks of `size` along an inner axis. The kernels after it
    combine the chunks and do the rest, and may be split again.

    With `in_memory` the first kernel has no inner axes, and accumulates in the partial results.
    """
    chunks, first = Chunks(kernel, axis, size), sweeps(kernel)[0]
    partials = {total: chunks.partial(total, kernel.outer) for total in first.totals}
    later = [store for store in kernel.stores if store not in first.stores]
    inner = tuple(swap_in(kernel.inner, axis, [chunks.within]))
    stores = [
        Store(buffer, offset, total.operands[0], total.reducer)
        if in_memory
        else Store(buffer, offset, total)
        for total, (buffer, offset) in partials.items()
    ]
    stores = Values().copy([*stores, *first.stores], chunks.mapping, inner)
    outer = (*chunks.axes, *kernel.outer)
    nest = (outer + inner, ()) if in_memory else (outer, inner)
    head = Kernel(*nest, tuple(stores), chunks.limits, kernel.origins)

    values = Values()
    combined: dict[Value, Value] = {
        total: chunks.combined(values, total.reducer, *partial)
        for total, partial in partials.items()
    }
    if not any(is_swept(kernel, store) for store in later) and len(sweeps(kernel)) == 1:
        rest = values.copy(later, {}, chunks.axes, combined.get)
        return [head, *_kernels(kernel, kernel.outer, chunks.axes, rest)]
    shape = [axis.extent for axis in kernel.outer]
    offset = flatten(kernel.outer, shape)
    wholes = {x: Buffer("total", x.dtype, volume(shape)) for x in _known_next(kernel, later)}
    combining = [Store(buffer, offset, value) for value, buffer in wholes.items()]
    combining = values.copy(combining, {}, chunks.axes, combined.get)
    loaded = {value: values.load(buffer, offset) for value, buffer in wholes.items()}
    rest = values.copy(later, {}, kernel.inner, loaded.get)
    return [
        head,
        *_kernels(kernel, kernel.outer, chunks.axes, combining),
        *_remainder(replace(kernel, stores=tuple(rest))),
    ]


def _known_next(kernel: Kernel, stores: Sequence[Store]) -> list[Value]:
    """What the stores need that is the same along a row, and known after the first sweep.

    It is worked out once, since the later kernels may not have the rows outermost.
    """
    wanted = {value for store in stores for value in store.operands}
    found = []
    for value in reversed(kernel.values):
        is_known = value.axes.isdisjoint(kernel.inner) and kernel.depths[value] <= 1
        is_worth_keeping = value.operands and (value.axes or kernel.depths[value])
        if value in wanted and is_known and is_worth_keeping:
            found.append(value)
        elif value in wanted:
            wanted.update(value.operands)
    return found


def _remainder(kernel: Kernel) -> list[Kernel]:
    if any(isinstance(value, Total) for value in kernel.values):
        return [kernel]
    swept = [store for store in kernel.stores if is_swept(kernel, store)]
    last = [store for store in kernel.stores if store not in swept]
    return [*_kernels(kernel, kernel.axes, (), swept), *_kernels(kernel, kernel.outer, (), last)]


def split_serial(kernel: Kernel, axis: Axis, size: Size) -> list[Kernel]:
    """Makes chunks of an outer axis that stores accumulate along, each with results of its own."""
    chunks = Chunks(kernel, axis, size)
    stores, finishing = [], []
    for store in kernel.stores:
        if store.reducer is None:
            stores.append(store)
            continue
        kept = [a for a in kernel.axes if a in axes_of(store.offset)]
        buffer, offset = chunks.partial(store.value, kept)
        stores.append(replace(store, buffer=buffer, offset=offset))
        whole = chunks.combined(Values(), store.reducer, buffer, offset)
        finishing += _kernels(kernel, kept, chunks.axes, [Store(store.buffer, store.offset, whole)])
    outer = (*chunks.axes, *swap_in(kernel.outer, axis, [chunks.within]))
    stores = Values().copy(stores, chunks.mapping, kernel.inner)
    return [Kernel(outer, kernel.inner, tuple(stores), chunks.limits, kernel.origins), *finishing]


def _kernels(
    model: Kernel, outer: Sequence[Axis], inner: Sequence[Axis], stores: Iterable[Store]
) -> list[Kernel]:
    """A kernel, unless there is nothing to store."""
    kernel = Kernel(tuple(outer), tuple(inner), tuple(stores), origins=model.origins)
    return [merge_contiguous(kernel)] if kernel.stores else []
