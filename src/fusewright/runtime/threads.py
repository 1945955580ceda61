"""How many threads kernels use, and whose."""

from __future__ import annotations

import ctypes
import functools
import numbers
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.runtime.native import jobs, openmp, pool, team
from fusewright.runtime.native.shared import runtime
from fusewright.system.forks import after_fork, before_fork
from fusewright.system.host import SYSTEM, available_threads

_SOFT_PAUSE = 1  # of omp_pause_resource_t


def get_num_threads() -> int:
    """The most threads that a kernel called from this thread runs on."""
    limits = runtime().limits
    limits.allowed = available_threads()
    count: int = SYSTEM.thread_value(limits.scoped_key - 1) or limits.chosen or limits.allowed
    return min(count, jobs.MOST_THREADS)


def set_num_threads(count: int | None) -> None:
    """For the whole process. None goes back to what the system and OMP_NUM_THREADS allow."""
    limits = runtime().limits
    limits.chosen = 0 if count is None else _checked(count)
    limits.allowed = available_threads()


@contextmanager
def num_threads(count: int) -> Iterator[None]:
    """Sets the number for the calling thread alone, inside a `with` block."""
    key = runtime().limits.scoped_key - 1
    before = SYSTEM.thread_value(key)
    SYSTEM.set_thread_value(key, _checked(count))
    try:
        yield
    finally:
        SYSTEM.set_thread_value(key, before)


def _checked(count: object) -> int:
    if not isinstance(count, numbers.Integral) or int(count) < 1:
        raise ArgumentError(f"the number of threads must be a positive integer, not {count!r}")
    return min(int(count), jobs.MOST_THREADS)


def pool_launcher() -> int:
    """The address of the `launch` that runs on fusewright's own threads."""
    return runtime().address(pool.LAUNCH)


@functools.cache
def openmp_launcher(library: str) -> int:
    """The address of a `launch` on the OpenMP threads that a loaded library uses, if it does.

    `library` is the OpenMP runtime or something linked to it, such as `torch._C.__file__`.
    Otherwise this is `pool_launcher`.
    """
    found = {name: SYSTEM.function_address(name, library) for name in openmp.FUNCTIONS}
    if not all(map(found.get, openmp.QUERIES)) or not any(map(found.get, openmp.STARTERS)):
        return pool_launcher()
    state = runtime().state(openmp.OpenMp)
    if not state.omp_get_max_threads:
        state.may_hang = SYSTEM.was_forked()  # and the parent may have had a team
        _end_team_before_forks(state, SYSTEM.function_address("omp_pause_resource_all", library))
    elif state.omp_get_max_threads != found["omp_get_max_threads"]:
        raise UnsupportedError(f"{library} has a second OpenMP runtime; one is in use already")
    for name, address in found.items():
        setattr(state, name, address)
    return runtime().address(team.LAUNCH)


@functools.cache
def team_holder(launch: int) -> Callable[[Callable[[Any], Any], Any], Any]:
    """What calls a function of one argument while the threads of `launch` stand ready for it."""
    if launch == pool_launcher():
        return operator.call
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
    return prototype(runtime().address(team.HOLD))


def _end_team_before_forks(state: openmp.OpenMp, pause: int | None) -> None:
    """In the child of a fork, GNU's OpenMP would wait for ever for the parent's threads.

    We may have started those where the library itself would not have. So the thread that forks
    ends its team first, and both processes start a new one when they need it.
    """
    forking = threading.local()

    def end_team() -> None:
        forking.has_team = True
        if pause and not state.may_hang:
            forking.has_team = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(pause)(_SOFT_PAUSE) != 0

    def note_team() -> None:
        state.may_hang = getattr(forking, "has_team", True)

    before_fork(end_team)
    after_fork(note_team)
