"""Weighs what tracing a call costs against what fusing saves, and says where to cut a long loop.

It counts and never times, so that the same call is always treated alike.
"""

from __future__ import annotations

from collections.abc import Hashable

# Fusing saves NumPy about as much time on this many bytes of results as one step takes to trace.
_BYTES_FOR_A_STEP = 1_250_000
_STEPS_FOR_A_FLUSH = 2
# Tracing a call for a replay may take a second or two. Without one in view, a tenth of a second.
_MOST_REPLAYED_STEPS = 25_000
_MOST_UNPAID_STEPS = 1_000
# An unrolled loop is cut into kernels of about this many operations, which then repeat.
_LONGEST_KERNEL = 400
# With fewer elements to an operation, a loop takes longer to compile than it can ever save.
_FEWEST_ELEMENTS = 100


class Pace:
    def __init__(self) -> None:
        self._steps, self._bytes = _STEPS_FOR_A_FLUSH, 0
        self._operations = self._elements = 0  # since the last kernel
        self._cut_at: Hashable = None

    @property
    def has_paid(self) -> bool:
        """Whether tracing such a call each time is faster than NumPy."""
        return self._bytes >= _BYTES_FOR_A_STEP * self._steps

    @property
    def loops_over_elements(self) -> bool:
        return self._elements < self._operations * _FEWEST_ELEMENTS

    def is_long(self, may_be_replayed: bool) -> bool:
        return self._steps > (_MOST_REPLAYED_STEPS if may_be_replayed else _MOST_UNPAID_STEPS)

    def step(self) -> None:
        self._steps += 1

    def operation(self, elements: int = 0, itemsize: int = 0) -> None:
        self._operations += 1
        self._elements += elements
        self._bytes += elements * itemsize

    def kernel(self) -> None:
        self._steps += _STEPS_FOR_A_FLUSH
        self._operations = self._elements = 0

    def cuts_at(self, instruction: Hashable, is_convenient: bool) -> bool:
        """Kernels repeat if all cuts fall on one instruction, so it waits a while for that."""
        overdue = self._operations // _LONGEST_KERNEL
        if overdue > 1 or (overdue and is_convenient and self._cut_at in (None, instruction)):
            self._cut_at = instruction
            return True
        return False
