"""What differs between operating systems in tests."""

import ctypes
import mmap
import sys

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def forbid_access(page):
    """Makes any use of a page of memory crash. `page` is a ctypes pointer."""
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(page, mmap.PAGESIZE, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
