"""Processes that compile side by side."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

# A worker costs about as much to start and warm up as two small kernels do to compile.
_KERNELS_EACH = 3


@contextmanager
def workers(most: int, kernels: int) -> Iterator[Executor]:
    """They are forked, to save importing the compiler again. On leaving, what waits is dropped."""
    count = min(most, kernels // _KERNELS_EACH)
    executor: Executor
    if count > 1:
        executor = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _follow_parent)
    else:
        executor = ThreadPoolExecutor(1)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Ctrl-C is the parent's to answer, and a worker must not outlive one that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
