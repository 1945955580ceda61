"""All that the runtime asks of the operating system. This is Linux."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import llvmlite.binding as llvm

from fusewright.backends.llvm.objects import LLVM_LOCK
from fusewright.schedule.machine import Processor

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


@functools.cache
def host_processor() -> Processor:
    with LLVM_LOCK:
        features = frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
        return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, **_caches())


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
    """The least of what CPU affinity, the cgroup's quota and OMP_NUM_THREADS allow."""
    limits = [len(os.sched_getaffinity(0)), *map(math.floor, _quotas())]
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        limits.append(int(outermost))
    return max(1, min(limits))


def _quotas() -> Iterator[float]:
    """The cores' worth of time granted to this process's cgroups and to each one above them."""
    try:
        memberships = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if not controllers:  # version 2
            root, names = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such group in a container, or "max"
                text = " ".join([(root / folder / name).read_text() for name in names])
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
