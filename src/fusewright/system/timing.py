"""Times calls that may take anything from a tenth of a microsecond to seconds."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from timeit import Timer
from typing import NamedTuple

_LEAST_ROUNDS = 3
_ROUND_SECONDS = 1e-3  # long enough that reading the clock does not show


class Timing(NamedTuple):
    """Seconds a call, over rounds of calls."""

    median: float
    best: float


def time_calls(call: Callable[[], object], seconds: float = 0.2) -> Timing:
    """Calls for about `seconds`, after a warm-up that also settles how long a round is."""
    timer, calls = Timer(call), 1
    call()
    while (spent := timer.timeit(calls)) < _ROUND_SECONDS:
        calls *= 2
    rounds = timer.repeat(max(_LEAST_ROUNDS, round(seconds / spent)), calls)
    return Timing(statistics.median(rounds) / calls, min(rounds) / calls)


def format_seconds(seconds: float) -> str:
    scale, unit = next((s for s in ((1, "s"), (1e-3, "ms")) if seconds >= s[0]), (1e-6, "us"))
    return f"{seconds / scale:.2f} {unit}"
