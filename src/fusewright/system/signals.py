"""Tells the exceptions of a program's signal handlers from those of the interrupted code."""

from __future__ import annotations

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_INTERRUPTING = [getattr(signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(signal, name)]


@contextmanager
def handler_errors_kept() -> Iterator[None]:
    """Raises at the end what a handler has raised in the block, if some code there has caught it.

    The cache and Python's own imports, for example, take an alarm's TimeoutError for a file's.
    """
    raised: list[BaseException] = []

    def recording(handler: Any, *arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            raised.append(error)
            raise

    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in _INTERRUPTING if is_main}
    wrappers = {
        number: partial(recording, handler)
        for number, handler in handlers.items()
        if callable(handler) and handler is not signal.default_int_handler
    }
    try:
        for number, wrapper in wrappers.items():
            signal.signal(number, wrapper)
        yield
    finally:
        for number, wrapper in wrappers.items():
            if signal.getsignal(number) is wrapper:  # a handler may have installed another
                signal.signal(number, handlers[number])
        if raised:
            raise raised[-1]


def is_from_signal_handler(error: BaseException) -> bool:
    codes = {id(_code_of(signal.getsignal(number))) for number in signal.valid_signals()}
    return any(id(frame.f_code) in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> object:
    """For a function, a method, a `partial` or a callable object."""
    function = getattr(handler, "func", handler)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
