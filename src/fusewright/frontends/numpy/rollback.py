"""A loop writes in place before its later rounds are checked, so a failure must undo the writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from fusewright.graph.primitives import Array

_SMALL_BYTES = 1 << 16  # are copied in about the time that Python takes for one round
# Python is seldom less than this many times as slow as a kernel that has loops.
_LEAST_GAIN = 20
_MOST_SKIPPED = 1024


class CheckFailed(Exception):
    """Python would have raised an error, or gone beyond what the kernel can do."""


class Rollback:
    """Calls a kernel, and gives False, with the `written` arrays as they were, if a check fails.

    A short loop may touch a few elements of a large array. If saving the array has taken longer
    than Python would for the loop, it gives False for some calls without trying, unless `strict`.
    """

    def __init__(self, attempt: Callable[..., Any], strict: bool) -> None:
        self._attempt, self._strict = attempt, strict
        self._wasted = self._skips = 0

    def __call__(self, written: Sequence[Array], *inputs: Any) -> Any:
        if self._skips > 0:
            self._skips -= 1
            return False
        start = perf_counter()
        saved = [x.copy("K") for x in written]
        middle = perf_counter()
        try:
            results = self._attempt(*inputs)
        except CheckFailed:
            for x, before in zip(written, saved, strict=True):
                x[...] = before
            return False
        if middle - start <= _LEAST_GAIN * (perf_counter() - middle):
            self._wasted = 0
        elif (
            results is not None and not self._strict and sum(x.nbytes for x in saved) > _SMALL_BYTES
        ):
            self._skips = self._wasted = min(8 * self._wasted + 8, _MOST_SKIPPED)
        return results
