"""The compiler's caches of small answers, which can all be emptied once a model is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])

_clearers: list[Callable[[], None]] = []


def memoised(size: int) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        cached = functools.lru_cache(size, typed=True)(function)
        _clearers.append(cached.cache_clear)
        return cast(_Function, cached)

    return decorate


def clear_memos() -> None:
    """They hold so many objects that they would bring on a full collection."""
    for clear in _clearers:
        clear()
