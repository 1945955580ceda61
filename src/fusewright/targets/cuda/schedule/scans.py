"""Cuts a long scan into chunks for many blocks: their totals, a scan of those, and the rest."""

from __future__ import annotations

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Size, maximum
from fusewright.kernel.ir import Kernel, Running, Store, Total, Value, Values
from fusewright.schedule.split import Chunks


def split_scan(kernel: Kernel, size: Size) -> tuple[Kernel, Kernel, Kernel] | None:
    """The first and last kernels have a new first outer axis, which numbers the chunks."""
    (inner,) = kernel.inner
    combining = [value for value in kernel.values if isinstance(value, Running | Total)]
    chunks = Chunks(kernel, inner, size)
    is_swept = all(inner in store.value.axes for store in kernel.stores)
    if len(combining) != 1 or not chunks.axes or not is_swept:
        return None
    (scan,), (number,), within = combining, chunks.axes, (chunks.within,)
    outer = (number, *kernel.outer)

    def chunked(values: Values, stores: list[Store], swap: dict[Value, Value]) -> Kernel:
        copies = values.copy(stores, chunks.mapping, within, swap.get)
        return Kernel(outer, within, tuple(copies), chunks.limits, kernel.origins)

    totals, offset = chunks.partial(scan, kernel.outer)
    total = Values().total(scan.reducer, scan.operands, kernel.inner)
    first = chunked(Values(), [Store(totals, offset, total)], {})

    values = Values()
    prefixes, _ = chunks.partial(scan, kernel.outer)
    prefix = values.running(scan.reducer, values.load(totals, offset), [number])
    second = Kernel(kernel.outer, (number,), (Store(prefixes, offset, prefix),), {}, kernel.origins)

    values = Values()
    own = values.running(scan.reducer, values.moved(scan.operands[0], chunks.mapping), within)
    earlier: dict[Axis, Size] = {number: maximum(number - 1, 0)}
    before = values.moved(values.load(prefixes, offset), earlier)
    is_first = values.op("eq", values.position(number), values.const(DType.int64, 0))
    whole = values.op("select", is_first, own, values.op(scan.reducer, before, own))
    return first, second, chunked(values, list(kernel.stores), {scan: whole})
