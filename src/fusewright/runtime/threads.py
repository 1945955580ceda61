"""How many threads kernels use, and whose."""

from __future__ import annotations

import ctypes
import functools
import numbers
from collections.abc import Iterator
from contextlib import contextmanager

from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.runtime import system
from fusewright.runtime.native import openmp, pool
from fusewright.runtime.native.shared import runtime


def get_num_threads() -> int:
    """The most threads that a kernel called from this thread runs on."""
    limits = runtime().limits
    limits.allowed = system.available_threads()
    count: int = runtime().scoped_limit.value or limits.chosen or limits.allowed
    return min(count, pool.MOST_THREADS)


def set_num_threads(count: int | None) -> None:
    """For the whole process. None goes back to what the system and OMP_NUM_THREADS allow."""
    limits = runtime().limits
    limits.chosen = 0 if count is None else _checked(count)
    limits.allowed = system.available_threads()


@contextmanager
def num_threads(count: int) -> Iterator[None]:
    """Sets the number for the calling thread alone, inside a `with` block."""
    scoped = runtime().scoped_limit
    before, scoped.value = scoped.value, _checked(count)
    try:
        yield
    finally:
        scoped.value = before


def _checked(count: object) -> int:
    if not isinstance(count, numbers.Integral) or int(count) < 1:
        raise ArgumentError(f"the number of threads must be a positive integer, not {count!r}")
    return min(int(count), pool.MOST_THREADS)


def pool_launcher() -> int:
    """The address of the `launch` that runs on fusewright's own threads."""
    return runtime().address(pool.LAUNCH)


@functools.cache
def openmp_launcher(library: str) -> int:
    """The address of a `launch` on the OpenMP threads of a library that is already loaded.

    `library` is the OpenMP runtime or something linked to it, such as `torch._C.__file__`.
    """
    try:
        loaded = system.loaded_library(library)
        functions = [ctypes.cast(loaded[name], ctypes.c_void_p) for name in openmp.FUNCTIONS]
    except (OSError, AttributeError) as error:
        raise UnsupportedError(f"no OpenMP runtime is loaded with {library}: {error}") from None
    state = runtime().state(openmp.OpenMp)
    for name, function in zip(openmp.FUNCTIONS, functions, strict=True):
        if getattr(state, name) not in (None, function.value):
            raise UnsupportedError(f"{library} has a second OpenMP runtime; one is in use already")
        setattr(state, name, function)
    return runtime().address(openmp.LAUNCH)
