"""Tells the exceptions of a program's signal handlers from those of the interrupted code."""

from __future__ import annotations

import signal
import traceback
from typing import Any


def is_from_signal_handler(error: BaseException) -> bool:
    codes = {id(_code_of(signal.getsignal(number))) for number in signal.valid_signals()}
    return any(id(frame.f_code) in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> object:
    """For a function, a method, a `partial` or a callable object."""
    function = getattr(handler, "func", handler)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
