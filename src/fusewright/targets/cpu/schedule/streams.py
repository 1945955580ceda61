"""Lets a reduction that outgrows the caches read several distant parts of its operand at once.

A core fetches ahead for each run of memory that it sees. One run gets as little as half of the
bandwidth that four do.
"""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.index import Axis, axes_of, estimate, stride
from fusewright.kernel.ir import Kernel, Load, Values
from fusewright.kernel.sweeps import sweeps
from fusewright.llvm.processor import Processor
from fusewright.schedule.tiling import memory_order, traffic

_STREAMS = 4


def with_streams(kernel: Kernel, processor: Processor) -> Kernel:
    """If the kernel reads one run and reduces its slowest axis, cuts that into a few parts."""
    is_plain = not (kernel.is_scan or kernel.serial or kernel.limits or kernel.is_contraction)
    if not is_plain or len(kernel.inner) != 1 or traffic(kernel) <= processor.l3:
        return kernel
    whole = [x for x in kernel.accesses if axes_of(x.offset) == set(kernel.axes)]
    if len(whole) != 1 or len(sweeps(kernel)) != 1:
        return kernel
    (axis,), (access,) = kernel.inner, whole
    is_divisible = isinstance(axis.extent, int) and axis.extent % _STREAMS == 0
    if not is_divisible or axis.extent == _STREAMS or memory_order(access)[-1:] != [axis]:
        return kernel
    within = Axis(axis.number, axis.extent // _STREAMS)
    part = Axis(max(a.number for a in kernel.axes) + 1, _STREAMS)
    stores = Values().copy(kernel.stores, {axis: part * within.extent + within}, (part, within))
    return replace(kernel, inner=(part, within), stores=tuple(stores))


def stream_axis(kernel: Kernel, processor: Processor) -> Axis | None:
    """A short reduced axis whose steps lie far apart in memory. A tile should hold it whole."""
    if traffic(kernel) <= processor.l3:
        return None

    def is_distant(load: Load, axis: Axis) -> bool:
        step = estimate(stride(load.offset, axis) or 0) * load.dtype.itemsize
        return step >= processor.stream_gap_bytes

    reduced = (a for a in kernel.axes if a in kernel.inner or a in kernel.serial)
    short = (a for a in reduced if isinstance(a.extent, int) and 1 < a.extent <= _STREAMS)
    free = (a for a in short if a not in kernel.limits and a not in kernel.limiting)
    return next((a for a in free if any(is_distant(x, a) for x in kernel.loads)), None)
