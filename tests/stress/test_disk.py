import os
import random
import resource
import signal
from collections import Counter
from pathlib import Path

import fusewright as fw
from fusewright.runtime import cache
from tests.stress.strain import (
    SCALE,
    check_build,
    check_jit,
    fork,
    in_own_process,
    scaled_sums,
    status_of,
)


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def use_cache(seed):
    """Of four processes, one dies halfway through an entry, and one just before it renames one."""
    rng = random.Random(seed)
    for _ in range(6):
        check_build(rng.randrange(24))
    if seed % 4 == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        limit_files_to(rng.randrange(100, 1000))
    if seed % 4 == 1:
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    check_build(100 + seed)


def share_one_cache():
    cache.MEMORY_ENTRIES, cache.DISK_BYTES = 0, 128 << 10  # so that entries are evicted as well
    check_build(0)
    for first in range(0, 16 * SCALE, 16):
        children = [fork(use_cache, seed) for seed in range(first, first + 16)]
        ends = Counter(map(status_of, children))
        assert ends == {0: 8, -signal.SIGXFSZ: 4, -signal.SIGKILL: 4}, ends
        assert all(map(cache._read, cache.folder().glob("*.entry")))
        for seed in range(first, first + 4):
            check_build(100 + seed)
    assert cache.info().size <= 2 * cache.DISK_BYTES
    cache.clear()
    assert not [*cache.folder().glob("*.partial")]


def test_sixteen_processes_share_a_cache_while_half_are_killed(tmp_path):
    in_own_process(share_one_cache, tmp_path)


def fill_the_disk():
    def files():
        return {path: path.read_bytes() for path in Path("kept").rglob("*") if path.is_file()}

    def export(factor):
        fw.export_description(scaled_sums(factor), "kept")

    def tune(factor):
        fw.tune(scaled_sums(factor), {"repository_path": "kept"}, seconds=0)

    export(1)
    tune(1)
    before, rng = files(), random.Random(0)
    for factor in range(2, 2 + 4 * SCALE):
        limit_files_to(rng.randrange(400) if factor > 2 else 0)
        check_build(factor)
        check_jit(factor)
        for write in (export, tune):
            try:
                write(factor)
            except fw.FusewrightError as error:
                assert "cannot write" in str(error)
            else:
                raise AssertionError(f"{write.__name__} reported no error")
        assert files() == before
    assert not [*Path().rglob("*.partial")]


def test_a_full_disk_stops_no_build_and_spoils_no_file(tmp_path):
    in_own_process(fill_the_disk, tmp_path)
