"""Processes that compile side by side."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

# A fork saves importing the compiler again. Even so, a worker costs about as much to start and
# warm up as two small kernels do to compile.
_START, _KERNELS_EACH = ("fork", 3) if sys.platform == "linux" else ("spawn", 20)


def workers(most: int, kernels: int) -> AbstractContextManager[Executor]:
    """Processes, or one thread if there is too little to do."""
    count = min(most, kernels // _KERNELS_EACH)
    return processes(count) if count > 1 else _dropping_the_rest(ThreadPoolExecutor(1))


@contextmanager
def processes(count: int) -> Iterator[Executor]:
    """An exception ends them at once. On Windows they inherit nothing but the environment."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, multiprocessing.get_context(_START), _follow_parent)
    with _dropping_the_rest(pool):
        try:
            yield pool
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


@contextmanager
def _dropping_the_rest(executor: Executor) -> Iterator[Executor]:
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
