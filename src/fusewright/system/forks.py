"""A forked child has only the thread that forked, so it must not inherit another thread's lock."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

__all__ = ["after_fork", "before_fork", "cached_property", "held_across_forks"]

_Lock = TypeVar("_Lock", bound=AbstractContextManager[Any])

# An import may be waiting for a lock that another library has taken for this very fork.
_LONGEST_WAIT_SECONDS = 20

_locks: list[AbstractContextManager[Any]] = []
_forking = threading.local()


def _register(**callbacks: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**callbacks)


def before_fork(callback: Callable[[], object]) -> None:
    _register(before=callback)


def after_fork(callback: Callable[[], object]) -> None:
    """It is called in the child."""
    _register(after_in_child=callback)


def held_across_forks(lock: _Lock) -> _Lock:
    """A fork waits for the lock. Of two locks, it takes the later one to be registered first."""
    _locks.append(lock)
    return lock


def _take_locks() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while True:
        with ExitStack() as held:
            for lock in _locks[::-1]:
                held.enter_context(lock)
            if not _is_importing_elsewhere() or time.monotonic() > deadline:
                _forking.held = held.pop_all()
                return
        time.sleep(0.001)


def _release_locks() -> None:
    if held := vars(_forking).pop("held", None):  # there is none if Ctrl-C has ended the wait
        held.close()


def _is_importing_elsewhere() -> bool:
    """Much of the package is imported on first use, and Python locks each module meanwhile."""
    locks = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    ours = (lock() for name, lock in locks.items() if name.startswith("fusewright."))
    return any(lock and lock.owner not in (None, threading.get_ident()) for lock in ours)


before_fork(_take_locks)
_register(after_in_parent=_release_locks)
after_fork(_release_locks)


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
