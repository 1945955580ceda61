"""What every supported system must answer alike."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy  # noqa: F401 (its library must be among the mapped files)

from fusewright.system.host import SYSTEM, locked
from fusewright.system.workers import processes
from tests.support.systems import on_windows


def count_up(folder):
    for _ in range(10):
        with locked(folder / "lock"):
            number = int((folder / "count").read_text())
            time.sleep(0.001)
            (folder / "count").write_text(str(number + 1))


def test_a_lock_holds_off_threads_and_processes(tmp_path):
    (tmp_path / "count").write_text("0")
    with processes(2) as others, ThreadPoolExecutor(2) as own:
        counts = [pool.submit(count_up, tmp_path) for pool in (others, others, own, own)]
        assert [count.result() for count in counts] == [None] * 4
    assert (tmp_path / "count").read_text() == "40"


def test_each_thread_has_a_value_of_its_own():
    key = SYSTEM.new_thread_key()
    SYSTEM.set_thread_value(key, 1 << 40)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(SYSTEM.thread_value, key).result() == 0
    assert SYSTEM.thread_value(key) == 1 << 40


def test_the_machine_has_plausible_sizes():
    assert 1 <= SYSTEM.usable_cores() <= 1 << 14 and 1 << 26 < SYSTEM.usable_memory() < 1 << 50
    assert all(1 << 12 <= size <= 1 << 32 for size in SYSTEM.cache_sizes().values())
    assert any("multiarray" in path.name for path in SYSTEM.mapped_files())


@on_windows
def test_what_everyone_may_write_is_not_private(tmp_path):
    (path := tmp_path / "file").touch()
    assert SYSTEM.is_private(path)
    security, descriptor, access_list = ctypes.WinDLL("advapi32"), ctypes.c_void_p(), 4
    security.ConvertStringSecurityDescriptorToSecurityDescriptorW(
        "D:(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None
    )
    assert security.SetFileSecurityW(str(path), access_list, descriptor)
    with open(path) as file:
        assert not SYSTEM.is_private(path) and not SYSTEM.is_private(file.fileno())
