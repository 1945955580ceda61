"""Gives deep Python calls one block of memory for their frames."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


def with_room_for_frames(work: Callable[[], _Result]) -> _Result:
    """CPython keeps frames in blocks of 16 kB, and unmaps a block as soon as it is empty. A loop
    whose calls cross the end of one takes a page fault for each, which can double compile time.

    This function's own frame is so large that it gets a block of twice its size.
    """
    return work()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=1 << 15)
