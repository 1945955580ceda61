"""The memory that dropped results and finished scratch leave behind for later calls."""

from __future__ import annotations

import ctypes

from fusewright.runtime.native import memory
from fusewright.runtime.native.shared import runtime


def idle_bytes() -> int:
    return int(runtime().heap.idle)


def release_memory() -> None:
    """Hands all idle memory back. Results that are still held keep theirs."""
    ctypes.PYFUNCTYPE(None)(runtime().address(memory.TRIM))()
