"""Lets a kernel travel as what it was built from, so that each machine compiles its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsIndex


class Portable:
    """`origin` is a function that builds the kernel again, and its arguments.

    A kernel that has none pickles with its code.
    """

    __slots__ = ()

    origin: tuple[Callable[..., Any], tuple[Any, ...]] | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.origin or self.__reduce__()
