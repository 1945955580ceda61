"""Schedules scatters. Updates that may meet are applied atomically, or by one thread in order.

To share the second kind among threads, a stable radix sort groups the updates by a hash of their
destination. It sorts *entries*, which hold that hash above the update's number. Then one thread for
each group, and each element of an update, walks through the group.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Size, at_most, ceil_div, estimate
from fusewright.kernel.ir import Buffer, Invocation, Kernel, Step, Store, Values
from fusewright.targets.cuda.schedule.axes import joined
from fusewright.targets.cuda.schedule.model import Budget, Loop, Schedule

NUMBER_BITS = 40  # of an entry
DIGIT_BITS = 6
DIGITS = 1 << DIGIT_BITS
CHUNK = 64  # neighbouring entries that one thread sorts
_FEW_UPDATES = 64  # walking through these takes no longer than the launches of a sort
_FEW_GROUPS = 4
_GOLDEN_RATIO = 0x9E37_79B9_7F4A_7C15  # times 2**64; it spreads evenly spaced destinations


@dataclass(frozen=True)
class _DigitStep:
    """A thread for each chunk of `count` entries, which looks at the digit from `bit` on.

    Its counter for a digit is number `digit * points + chunk`, so a running sum of all counters
    gives the end of each chunk's entries with that digit in the sorted array.
    """

    count: Size
    bit: int

    @property
    def points(self) -> Size:
        return ceil_div(self.count, CHUNK)


class CountDigits(_DigitStep):
    """Takes the entries, and fills the counters."""

    name = "count_digits"


class SortByDigit(_DigitStep):
    """Takes the entries and the summed counters, which it uses up. Fills the sorted entries."""

    name = "sort_by_digit"


@dataclass(frozen=True)
class GroupedScatter:
    """A scatter whose inner axis numbers the updates, and the sorted entries of those."""

    kernel: Kernel
    entries: Buffer

    name: ClassVar[str] = "grouped_scatter"

    @property
    def points(self) -> Size:
        return self.kernel.points


def adds_atomically(dtype: DType, budget: Budget) -> bool:
    """Integer sums do not depend on their order."""
    return dtype.itemsize >= 4 and (budget.float_atomics or dtype.is_integer)


def schedule_scatter(kernel: Kernel, budget: Budget) -> Schedule | list[Step]:
    """One launch, or steps that are still to be scheduled."""
    (store,) = kernel.stores
    if store.reducer == "add" and adds_atomically(store.buffer.dtype, budget):
        flat = joined(kernel, [kernel.outer])
        return Schedule(flat, (Loop(flat.outer[0], budget.threads),), atomic=flat.stores)
    serial = [axis for axis in kernel.outer if axis in kernel.serial]
    flat = joined(kernel, [[axis for axis in kernel.outer if axis not in serial]], serial)
    if passes := _passes(flat, budget):
        return list(_grouped(flat, passes))
    steps = [Loop(axis, unroll=4) for axis in flat.inner]
    return Schedule(flat, (Loop(flat.outer[0], budget.threads), *steps))


def _passes(kernel: Kernel, budget: Budget) -> int:
    """How many digits make enough groups to fill the device. None do if sorting would not pay."""
    (store,), (element,) = kernel.stores, kernel.outer
    assert store.shift
    if not kernel.inner or element in store.shift.axes:
        return 0
    resident = budget.gpu.resident_threads
    threads = min(resident, estimate(store.buffer.size), estimate(kernel.points))
    groups = threads // max(1, estimate(element.extent))
    if groups < _FEW_GROUPS or at_most(kernel.inner[0].extent, _FEW_UPDATES):
        return 0
    return min(max(1, round(math.log(groups, DIGITS))), (64 - NUMBER_BITS) // DIGIT_BITS)


def _grouped(kernel: Kernel, passes: int) -> Iterator[Step]:
    count, origins = kernel.inner[0].extent, kernel.origins
    yield (first := _hashed(kernel, passes * DIGIT_BITS))
    (entries,) = first.writes
    for bit in range(NUMBER_BITS, NUMBER_BITS + passes * DIGIT_BITS, DIGIT_BITS):
        counting = CountDigits(count, bit)
        axis, values = Axis(0, DIGITS * counting.points), Values()
        counts, ends = (Buffer(name, DType.int64, axis.extent) for name in ("counts", "ends"))
        yield Invocation(counting, (entries,), (counts,), origins)
        running = values.running("add", values.load(counts, axis), [axis])
        yield Kernel((), (axis,), (Store(ends, axis, running),), origins=origins)
        unsorted, entries = entries, Buffer("entries", DType.uint64, count)
        yield Invocation(SortByDigit(count, bit), (unsorted, ends), (ends, entries), origins)
    reads = (entries, *kernel.reads)
    yield Invocation(GroupedScatter(kernel, entries), reads, kernel.writes, origins)


def _hashed(kernel: Kernel, bits: int) -> Kernel:
    """Makes the entries, with hashes of this many bits."""
    (update,), shift, values, word = kernel.inner, kernel.stores[0].shift, Values(), DType.uint64
    assert shift
    spread = values.op("mul", values.cast(shift, word), values.const(word, _GOLDEN_RATIO))
    group = values.op("shr", spread, values.const(word, 64 - bits))
    high = values.op("shl", group, values.const(word, NUMBER_BITS))
    entry = values.op("or", high, values.cast(values.position(update), word))
    store = Store(Buffer("entries", word, update.extent), update, entry)
    return Kernel((update,), (), (store,), origins=kernel.origins)
