"""A forked child has only the thread that forked, so it must not inherit another thread's lock."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any, TypeVar

__all__ = ["cached_property", "held_across_forks"]

_Lock = TypeVar("_Lock", bound=Any)


def held_across_forks(lock: _Lock) -> _Lock:
    """A fork waits for the lock. Of two locks, it takes the later one to be registered first."""
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that Python 3.11 shares among all instances of a class."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value
