"""All that the Python code asks of the operating system. `linux` and `windows` give the answers.

This module can be imported on any system, so that a front end can ask whether it is supported.
"""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from fusewright.errors import UnsupportedError


class System(Protocol):
    def cache_sizes(self) -> dict[int, int]:
        """The bytes of each level of data cache that the system reports."""

    def usable_cores(self) -> int:
        """How many cores' worth of time the process may use."""

    def usable_memory(self) -> int:
        """How many bytes the process may use."""

    def prefer_huge_pages(self, address: int, size: int) -> None:
        """Advises that fresh memory will be used whole, so that it takes fewer page faults."""

    def release_free_memory(self) -> None:
        """Gives the system back the pages of the C heap that nothing uses."""

    def release_library(self, function: int) -> None:
        """Unmaps the code and constants of the library with this function, until they are used."""

    def user_id(self) -> int: ...

    def is_private(self, file: Path | int) -> bool:
        """Whether nobody but this user can write to a path or an open file. No link passes."""

    def lock(self, file: BinaryIO) -> None:
        """Waits until no other thread or process has the file locked."""

    def unlock(self, file: BinaryIO) -> None: ...

    def function_address(self, name: str, caller: str | None = None) -> int | None:
        """Of the C function that the loaded library `caller`, or Python, knows by this name."""

    def mapped_files(self) -> set[Path]:
        """The libraries that are in this process's memory, and maybe other files."""

    def was_forked(self) -> bool:
        """Whether this process is a copy of another, and has not started a program since."""

    def new_thread_key(self) -> int:
        """The key of a word that each thread has for itself. It starts as 0."""

    def thread_value(self, key: int) -> int: ...

    def set_thread_value(self, key: int, value: int) -> None: ...


if sys.platform == "win32":
    from fusewright.system import windows as _this
else:
    from fusewright.system import linux as _this

SYSTEM: System = _this
_PLATFORMS = {"linux-x86_64", "linux-aarch64", "win-amd64"}


def require_supported() -> None:
    if (platform := sysconfig.get_platform()) not in _PLATFORMS or sys.maxsize < 1 << 32:
        raise UnsupportedError(
            f"fusewright does not support this system ({platform}); it needs a 64-bit Python on "
            "Linux (x86-64 or aarch64) or on Windows (x86-64)"
        )


def require_linux(what: str) -> None:
    if sys.platform != "linux":
        raise UnsupportedError(f"{what} needs Linux")


def available_threads() -> int:
    """The least of what the system and OMP_NUM_THREADS allow."""
    require_supported()
    limits = [SYSTEM.usable_cores()]
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        limits.append(int(outermost))
    return max(1, min(limits))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds off all other threads and processes that ask, until the block or the process ends."""
    with open(path, "ab") as file:
        SYSTEM.lock(file)
        try:
            yield
        finally:  # closing is not enough if a child has been forked meanwhile
            SYSTEM.unlock(file)
