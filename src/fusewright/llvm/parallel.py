"""Generates the code of modules on other threads, while Python goes on.

LLVM allows that if each thread has a context and a machine of its own. Only that one call is made
there, since each further call would have to wait for Python's lock.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any

import llvmlite.binding as llvm

from fusewright.llvm.builder import Module
from fusewright.llvm.objects import new_machine, parsed, shared_machine, using_llvm
from fusewright.llvm.processor import Processor
from fusewright.system.forks import held_across_forks
from fusewright.system.host import SYSTEM, available_threads
from fusewright.system.memos import clear_memos

_EMIT = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn  # without llvmlite's lock around it
# Each worker holds one of these while it lives, so that a fork waits for it.
_SLOTS = [held_across_forks(threading.Lock()) for _ in range(7)]
_queue: deque[weakref.ref[Job]] = deque(maxlen=4096)  # One that drops out is left to its caller.


class Job:
    """A module on its way to an object file. Malformed IR raises RuntimeError at once."""

    @using_llvm()
    def __init__(self, module: Module, processor: Processor) -> None:
        self._processor, self._owned = processor, ExitStack()
        self._free = weakref.finalize(self, _close, self._owned)
        self._free.atexit = False
        self._source = self._owned.enter_context(parsed(module, processor))
        self._claim: dict[str, threading.Event | None] = {}
        self._buffer: Any = None
        self._code = b""
        _queue.append(weakref.ref(self))

    def start(self) -> None:
        """Adds a worker, if a core is free. Without this, it waits for one that others start."""
        slots = range(len(_machines(self._processor)))
        if free := [k for k in slots if not _SLOTS[k].locked()]:
            with suppress(RuntimeError):  # No thread can start, so the caller does the work.
                threading.Thread(target=_work, args=free[:1], name="fusewright-llvm").start()

    @property
    def is_claimed(self) -> bool:
        return bool(self._claim)

    def _claimed(self, done: threading.Event | None) -> threading.Event | None:
        """Atomically, the first to ask wins: a worker with its event, or a caller with None."""
        return self._claim.setdefault("done", done)

    def code(self) -> bytes:
        """Waits for the worker that has begun it, or else does the work on this thread."""
        if (done := self._claimed(None)) and not done.is_set():
            done.wait()
        with using_llvm():
            if not self._code:
                if not self._buffer:
                    self._emit(shared_machine(self._processor))
                lib, buffer = llvm.ffi.lib, self._buffer
                start, size = lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer)
                self._code = ctypes.string_at(start, size)
                self._free()
        return self._code

    def run_on(self, slot: int) -> None:
        machines, done = _machines(self._processor), threading.Event()
        try:
            if self._claimed(done) is done and slot < len(machines):
                with suppress(RuntimeError):  # The caller will meet the same error.
                    self._emit(machines[slot])
        finally:
            done.set()

    def _emit(self, machine: llvm.TargetMachine) -> None:
        message = ctypes.c_char_p()
        if not (buffer := _EMIT(machine, self._source, 1, ctypes.byref(message))):
            raise RuntimeError(message.value)
        self._owned.callback(llvm.ffi.lib.LLVMPY_DisposeMemoryBuffer, buffer)
        self._buffer = buffer


def release_compiler_memory() -> None:
    """Once a model is compiled, its data can have the room that LLVM and our passes took."""
    clear_memos()
    SYSTEM.release_library(ctypes.cast(_EMIT, ctypes.c_void_p).value or 0)
    SYSTEM.release_free_memory()


@functools.cache
@using_llvm()
def _machines(processor: Processor) -> list[llvm.TargetMachine]:
    """One for each worker. A core is left to the caller."""
    return [new_machine(processor) for _ in _SLOTS[: available_threads() - 1]]


def _work(slot: int) -> None:
    with _SLOTS[slot], suppress(IndexError):  # The queue is empty.
        while True:
            if job := _queue.popleft()():
                job.run_on(slot)


@using_llvm()
def _close(owned: ExitStack) -> None:
    owned.close()
