"""Lets "any" and "all" stop as soon as their result is known."""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Index, Size, maximum, minimum
from fusewright.kernel.axes import swap_in
from fusewright.kernel.ir import Buffer, Const, Kernel, Store, Total, Value, Values
from fusewright.kernel.sweeps import Sweep, sweeps
from fusewright.schedule.split import Chunks


def is_search(sweep: Sweep) -> bool:
    """Whether the sweep only takes totals of bools, each of which one element can decide."""
    return not sweep.stores and all(total.dtype is DType.bool for total in sweep.totals)


def decisive(total: Total) -> bool:
    """The value that decides a total of bools: true for "any", and false for "all"."""
    return total.reducer == "max"


def can_split_search(kernel: Kernel) -> bool:
    first, *later = sweeps(kernel)
    return not kernel.outer and not later and is_search(first) and len(first.totals) == 1


def split_search(kernel: Kernel, axis: Axis, probed: int, size: Size) -> list[Kernel]:
    """One thread tries the first `probed` steps of `axis`, and leaves its result in a flag.

    The second kernel searches the rest in chunks of `size`. A chunk that decides the result marks
    the flag, which stops the others. The third kernel does the stores.
    """
    (total,) = sweeps(kernel)[0].totals
    flag, values = Buffer("found", DType.bool, 1), Values()

    def part(steps: Size, start: Index) -> Kernel:
        own = Axis(axis.number, steps)
        inner = tuple(swap_in(kernel.inner, axis, [own]))
        stores = Values().copy([Store(flag, 0, total)], {axis: own + start}, inner)
        return replace(kernel, inner=inner, stores=tuple(stores))

    probe = part(minimum(axis.extent, probed), 0)
    rest = part(maximum(axis.extent - probed, 0), probed)
    long = rest.inner[kernel.inner.index(axis)]
    chunks = Chunks(rest, long, size)
    inner = tuple(swap_in(rest.inner, long, [chunks.within]))
    found = values.copy(rest.stores, chunks.mapping, inner)[0].value
    condition = found if decisive(total) else values.op("not", found)
    mark = Store(flag, 0, values.const(DType.bool, decisive(total)), condition=condition)
    search = Kernel(chunks.axes, inner, (mark,), chunks.limits, kernel.origins)

    values = Values()
    result: dict[Value, Value] = {total: values.load(flag, 0)}
    stores = values.copy(kernel.stores, {}, (), result.get)
    return [probe, search, Kernel((), (), tuple(stores), origins=kernel.origins)]


def mark_of(kernel: Kernel) -> Store | None:
    """The store of a kernel that does nothing but put a constant in a flag, if some point says so.

    Once the flag holds that constant, the rest of the kernel's work is of no use.
    """
    store, *others = kernel.stores
    is_mark = store.condition and not store.revisits and isinstance(store.value, Const)
    return store if is_mark and store.offset == 0 and not others else None
