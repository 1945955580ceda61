"""`host.System` on Linux."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

assert sys.platform != "win32"

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_OWN_MAPS = Path("/proc/self/maps")
_CGROUPS = Path("/sys/fs/cgroup")
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a process
_ELF_HEADER = struct.Struct("<32xQ16xH")  # where the table of segments is, and its length
_ELF_SEGMENT = struct.Struct("<II8xQ16xQ8x")  # type, flags, address and size
_LOADED, _WRITABLE = 1, 2

_PROCESS = ctypes.CDLL(None)  # the program, with the symbols that are global in it
_PROCESS.pthread_getspecific.restype = ctypes.c_size_t


def cache_sizes() -> dict[int, int]:
    sizes = {}
    for folder in _CACHES.glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = ((folder / name).read_text() for name in ("type", "level", "size"))
            kibibytes = int(size.strip().removesuffix("K"))
            if kind.strip() != "Instruction" and kibibytes:
                sizes[int(level)] = kibibytes << 10
    return sizes


def usable_cores() -> int:
    """The least of the main thread's affinity and the cgroups' quotas."""
    quotas = _cgroup_limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    affinity = len(os.sched_getaffinity(os.getpid()))
    return min([affinity, *(quota // period for quota, period in quotas)])


def usable_memory() -> int:
    limits = _cgroup_limits("memory", ["memory.limit_in_bytes"], ["memory.max"])
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(limit for (limit,) in limits)])


def _cgroup_limits(
    controller: str, files_v1: list[str], files_v2: list[str]
) -> Iterator[list[int]]:
    """The numbers in these files, for each group around this process that sets a limit."""
    try:
        lines = os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, files = (_CGROUPS / controller, files_v1) if controllers else (_CGROUPS, files_v2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such group in a container, or "max"
                text = " ".join([(root / folder / name).read_text() for name in files])
                numbers = [int(word) for word in text.split()]
                if min(numbers) > 0:
                    yield numbers


def prefer_huge_pages(address: int, size: int) -> None:
    _advise(address, size, mmap.MADV_HUGEPAGE)


def _advise(address: int, size: int, advice: int) -> None:
    """On the pages that lie wholly inside."""
    skipped = -address % mmap.PAGESIZE
    length = max(size - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    _PROCESS.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), advice)


def release_library(function: int) -> None:
    """Segments that were never writable are still equal to the file."""
    info = (ctypes.c_size_t * 4)()
    if _PROCESS.dladdr(ctypes.c_void_p(function), info):
        base = info[1]
        table, count = _ELF_HEADER.unpack(ctypes.string_at(base, _ELF_HEADER.size))
        if table + count * _ELF_SEGMENT.size > mmap.PAGESIZE:  # a tool has moved the table
            return
        segments = ctypes.string_at(base + table, count * _ELF_SEGMENT.size)
        for kind, flags, start, size in _ELF_SEGMENT.iter_unpack(segments):
            if kind == _LOADED and not flags & _WRITABLE:
                _advise(base + start, size, mmap.MADV_DONTNEED)


def release_free_memory() -> None:
    with suppress(AttributeError):  # only glibc has it
        _PROCESS.malloc_trim(ctypes.c_size_t(0))


def user_id() -> int:
    return os.geteuid()


def is_private(file: Path | int) -> bool:
    status = os.fstat(file) if isinstance(file, int) else file.lstat()
    return status.st_uid == user_id() and not status.st_mode & 0o022


def lock(file: BinaryIO) -> None:
    fcntl.flock(file, fcntl.LOCK_EX)


def unlock(file: BinaryIO) -> None:
    fcntl.flock(file, fcntl.LOCK_UN)


def function_address(name: str, caller: str | None = None) -> int | None:
    # Like the dynamic linker, this puts a preloaded library before those that `caller` names.
    with suppress(OSError):
        for scope in (_PROCESS, ctypes.CDLL(caller, os.RTLD_NOLOAD)) if caller else (_PROCESS,):
            with suppress(AttributeError):
                return ctypes.cast(scope[name], ctypes.c_void_p).value
    return None


def mapped_files() -> set[Path]:
    rows = (line.split(maxsplit=5) for line in _OWN_MAPS.read_bytes().splitlines())
    return {Path(os.fsdecode(row[5])) for row in rows if len(row) == 6}


def was_forked() -> bool:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True  # which is the safe thing to assume
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def new_thread_key() -> int:
    key = ctypes.c_uint()
    if error := _PROCESS.pthread_key_create(ctypes.byref(key), None):
        raise OSError(error, os.strerror(error))
    return key.value


def thread_value(key: int) -> int:
    return int(_PROCESS.pthread_getspecific(key))


def set_thread_value(key: int, value: int) -> None:
    _PROCESS.pthread_setspecific(key, ctypes.c_void_p(value))
