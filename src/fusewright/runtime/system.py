"""All that the runtime asks of the operating system. This is Linux."""

from __future__ import annotations

import ctypes
import fcntl
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import llvmlite.binding as llvm

from fusewright.llvm.objects import using_llvm
from fusewright.llvm.processor import PROCESSORS, Processor

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_OWN_MAPS = Path("/proc/self/maps")
_CGROUPS = Path("/sys/fs/cgroup")


@functools.cache
def host_processor() -> Processor:
    with using_llvm():
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        # On aarch64 LLVM reads /proc/cpuinfo, which an emulator or a sandbox may not fill in.
        features = PROCESSORS["neon"].features if triple.startswith("aarch64") else frozenset()
        with suppress(RuntimeError):
            features |= {name for name, has in llvm.get_host_cpu_features().items() if has}
    return Processor(triple, cpu, features, **_caches())


def _caches() -> dict[str, int]:
    """The bytes of each level of data cache that the system reports."""
    sizes = {}
    for folder in _CACHES.glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = ((folder / name).read_text() for name in ("type", "level", "size"))
            kibibytes = int(size.strip().removesuffix("K"))
            if kind.strip() != "Instruction" and int(level) <= 3 and kibibytes:
                sizes[f"l{int(level)}"] = kibibytes << 10
    return sizes


def available_threads() -> int:
    """The least of what the main thread's affinity, the cgroup and OMP_NUM_THREADS allow."""
    quotas = _cgroup_limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    limits = [
        len(os.sched_getaffinity(os.getpid())),
        *(quota // period for quota, period in quotas),
    ]
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        limits.append(int(outermost))
    return max(1, min(limits))


def available_memory() -> int:
    """The bytes of the machine, or of the cgroup if that has fewer."""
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


def user_id() -> int:
    return os.geteuid()


def is_private(status: os.stat_result) -> bool:
    """Whether nobody but this user can write to a file or folder. A link never passes."""
    return status.st_uid == user_id() and not status.st_mode & 0o022


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds off all other threads and processes that ask, until the block or the process ends."""
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:  # closing is not enough if a child has been forked meanwhile
            fcntl.flock(file, fcntl.LOCK_UN)


def loaded_library(path: str | None) -> ctypes.CDLL:
    """A library that the process has already; None is the program with its global symbols."""
    return ctypes.CDLL(path, mode=os.RTLD_NOLOAD)


def mapped_files() -> set[Path]:
    """The libraries and other files that are in this process's memory."""
    rows = (line.split(maxsplit=5) for line in _OWN_MAPS.read_bytes().splitlines())
    return {Path(os.fsdecode(row[5])) for row in rows if len(row) == 6}


class ThreadLocal:
    """An integer that each thread has for itself, which native code can read by its key."""

    _libc = loaded_library(None)

    def __init__(self) -> None:
        key = ctypes.c_uint()
        if error := self._libc.pthread_key_create(ctypes.byref(key), None):
            raise OSError(error, os.strerror(error))
        self.key = key.value

    @property
    def value(self) -> int:
        return int(self._libc.pthread_getspecific(self.key))

    @value.setter
    def value(self, number: int) -> None:
        self._libc.pthread_setspecific(self.key, ctypes.c_void_p(number))
