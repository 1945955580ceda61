"""Cuts a long scan into parallel chunks: their totals, a scan of those, and the rest."""

from __future__ import annotations

import math

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Size, maximum
from fusewright.kernel.ir import Kernel, Running, Store, Total, Value, Values
from fusewright.schedule.split import Chunks


def split_scan(
    kernel: Kernel, size: Size, seamless: bool = False
) -> tuple[Kernel, Kernel, Kernel] | None:
    """The first and last kernels have a new first outer axis, which numbers the chunks.

    If it is `seamless`, the total of a chunk is rounded as its last running sum is. A running sum
    of positive floats then never falls from one chunk to the next.
    """
    (inner,) = kernel.inner
    combining = [value for value in kernel.values if isinstance(value, Running | Total)]
    chunks = Chunks(kernel, inner, size)
    is_swept = all(inner in store.value.axes for store in kernel.stores)
    if len(combining) != 1 or not chunks.axes or not is_swept:
        return None
    (scan,), (number,), within = combining, chunks.axes, (chunks.within,)
    outer = (number, *kernel.outer)

    totals, offset = chunks.partial(scan, kernel.outer)
    values = Values()
    term = values.moved(scan.operands[0], chunks.mapping)
    total = values.total(scan.reducer, (term,), within)
    if seamless and scan.reducer == "add" and scan.dtype.is_float:
        total = _last(values, values.running(scan.reducer, term, within), chunks.within)
    first = Kernel(outer, within, (Store(totals, offset, total),), chunks.limits, kernel.origins)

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
    swap: dict[Value, Value] = {scan: whole}
    stores = values.copy(kernel.stores, chunks.mapping, within, swap.get)
    return first, second, Kernel(outer, within, tuple(stores), chunks.limits, kernel.origins)


def _last(values: Values, value: Value, axis: Axis) -> Value:
    """A float at the end of an axis, as a total."""
    is_last = values.op("le", values.position(axis.extent - 1), values.position(axis))
    least = values.const(value.dtype, -math.inf)
    return values.total("max", (values.op("select", is_last, value, least),), [axis])
