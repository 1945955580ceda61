import ctypes
import mmap
import os
from pathlib import Path

import pytest

from fusewright.runtime import system
from fusewright.system import host

linux = pytest.importorskip("fusewright.system.linux", exc_type=ImportError)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "_CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


V1 = {"own": "3:cpuset:/\n2:cpu,cpuacct:/docker/a", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 64),
        ({"own": "0::/", "cpu.max": "max 100000"}, 64),
        ({"own": "0::/", "cpu.max": "1250000 100000"}, 12),
        ({"own": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"own": "0::/a/b", "a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        (V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 64),
        (V1 | {"cpu/cpu.cfs_quota_us": "400000"}, 4),
    ],
)
def test_cpu_quota(cgroups, files, count):
    cgroups(files)
    assert host.available_threads() == count


@pytest.mark.parametrize(
    ("text", "count"), [("3", 3), (" 4,2", 4), ("100", 64), ("0", 64), ("", 64), ("many", 64)]
)
def test_omp_num_threads(cgroups, monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert host.available_threads() == count


@pytest.mark.parametrize(
    ("own", "file"), [("0::/a", "a/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_memory_limit(cgroups, own, file):
    assert linux.usable_memory() > 1 << 26
    cgroups({"own": own, file: str(1 << 26)})
    assert linux.usable_memory() == 1 << 26


def test_cache_sizes(tmp_path, monkeypatch):
    caches = [("Data", 1, "48K"), ("Instruction", 1, "32K"), ("Unified", 2, "2048K")]
    for k, cache in enumerate([*caches, ("Unified", 3, ""), ("Unified", 4, "65536K")]):
        (tmp_path / f"index{k}").mkdir()
        for name, value in zip(("type", "level", "size"), cache, strict=True):
            (tmp_path / f"index{k}" / name).write_text(f"{value}\n")
    monkeypatch.setattr(linux, "_CACHES", tmp_path)
    processor = system.host_processor.__wrapped__()
    assert (processor.l1, processor.l2, processor.l3) == (48 << 10, 2 << 20, 32 << 20)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
def test_advice_covers_only_whole_pages_of_the_range():
    memory = mmap.mmap(-1, 8 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    linux.prefer_huge_pages(start + 1, 4 * mmap.PAGESIZE)
    stretch = f"{start + mmap.PAGESIZE:x}-{start + 4 * mmap.PAGESIZE:x} "
    flags = Path("/proc/self/smaps").read_text().split(stretch)[1].split("VmFlags:")[1]
    assert "hg" in flags.splitlines()[0].split()
