"""Which scans may be taken in another order than step by step, and which lie across the lanes."""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.dtypes import DType
from fusewright.graph.index import estimate, stride, volume
from fusewright.kernel.ir import Kernel, Load, Op, Running, Value, Values
from fusewright.kernel.sweeps import needed

LONG_SCAN = 256  # steps; a shorter scan takes them one by one
_MANY_ROWS = 8  # from so many on, scans that keep their order take a lane each


def scans_of(kernel: Kernel) -> list[Running]:
    return [value for value in kernel.values if isinstance(value, Running)]


def may_regroup(scan: Running) -> bool:
    """Whether another order is as accurate, whatever the data.

    Floats that add up exactly in order, such as differences, need not do so in groups, and a group
    can overflow where the running value does not. So a sum needs a wider type than its terms have.
    """
    if not scan.dtype.is_float or scan.reducer not in ("add", "mul"):
        return True
    (term,) = scan.operands
    is_widened = (
        isinstance(term, Op) and term.primitive == "cast" and term.operands[0].dtype.bits < 64
    )
    return scan.reducer == "add" and scan.dtype is DType.float64 and is_widened


def with_wide_sums(kernel: Kernel) -> Kernel:
    """The kernel with its running sums of float32 carried in float64."""
    values = Values()

    def widened(value: Value) -> Value | None:
        if not isinstance(value, Running) or (value.reducer, value.dtype) != ("add", DType.float32):
            return None
        term = values.cast(
            values.moved(value.operands[0], {}, widened, kernel.inner), DType.float64
        )
        return values.cast(values.running("add", term, kernel.inner), DType.float32)

    return replace(kernel, stores=tuple(values.copy(kernel.stores, {}, kernel.inner, widened)))


def scans_in_lanes(kernel: Kernel) -> bool:
    """Whether a scan takes a register of steps at a time, and not one step of several rows.

    If it may be regrouped, only what is scanned decides this, so that all parts of a split scan
    round alike.
    """
    scans = scans_of(kernel)
    if not scans or any(store.revisits for store in kernel.stores):
        return False
    (axis,), rows = kernel.inner, estimate(volume(axis.extent for axis in kernel.outer))
    loads = [x for x in needed(kernel, [*scans]) if isinstance(x, Load)]
    return (
        estimate(axis.extent) >= LONG_SCAN
        and all(stride(load.offset, axis) in (-1, 0, 1) for load in loads)
        and all(scan.dtype.itemsize >= 4 for scan in scans)
        and (rows < _MANY_ROWS or all(map(may_regroup, scans)))
    )
