"""All that generated code asks of the operating system."""

from __future__ import annotations

import mmap
import signal
import time

from fusewright.backends.llvm.builder import I32, I64, PTR, Function, Reg, Variable
from fusewright.runtime.native.records import c_string, is_arm

THREAD_NAME = "fusewright"
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # their forms that are private to a process
_MASK_BYTES = 128  # of sigset_t and of cpu_set_t


def _futex(word: Reg, operation: int) -> None:
    fn = word.fn
    number = 98 if is_arm(fn.module) else 202
    fn.module.declarations["syscall"] = "declare i64 @syscall(i64, ...)"
    arguments = f"i64 {number}, {word}, i64 {operation}, i64 1, ptr null"
    fn.emit(I64, f"call i64 (i64, ...) @syscall({arguments})")


def sleep_while_set(word: Reg) -> None:
    """Sleeps until `wake`, unless the int32 is no longer 1. It may return early."""
    _futex(word, _FUTEX_WAIT)


def wake(word: Reg) -> None:
    _futex(word, _FUTEX_WAKE)


def yield_core(fn: Function) -> None:
    fn.call("sched_yield", I32, [])


def nanoseconds(fn: Function) -> Reg:
    moment = fn.alloca(16)
    fn.call("clock_gettime", I32, [fn.const(I32, time.CLOCK_MONOTONIC), moment])
    return moment.load(I64) * 10**9 + moment.offset(I64, 1).load(I64)


def permitted_cores(fn: Function, otherwise: int) -> Reg:
    """How many cores the calling thread may run on, as an int32."""
    mask, count = fn.alloca(_MASK_BYTES), Variable(fn.const(I64, 0))
    failed = fn.call("sched_getaffinity", I32, [fn.const(I32, 0), fn.const(I64, _MASK_BYTES), mask])
    with fn.loop(0, _MASK_BYTES // 8) as k:
        count.value += mask.offset(I64, k).load(I64).intrinsic("ctpop")
    return failed.eq(0).select(count.value.convert("trunc", I32), otherwise)


def start_thread(routine: Reg, argument: Reg) -> Reg:
    """Whether a thread was started. It leaves signals to the program's own threads."""
    fn = routine.fn
    name = c_string(fn, "thread_name", THREAD_NAME)
    everything, before, thread = fn.alloca(_MASK_BYTES), fn.alloca(_MASK_BYTES), fn.alloca(8)
    replace, null = fn.const(I32, signal.SIG_SETMASK), fn.const(PTR, 0)
    fn.call("sigfillset", I32, [everything])
    fn.call("pthread_sigmask", I32, [replace, everything, before])
    started = fn.call("pthread_create", I32, [thread, null, routine, argument]).eq(0)
    fn.call("pthread_sigmask", I32, [replace, before, null])
    with fn.when(started):
        fn.call("pthread_setname_np", I32, [thread.load(I64), name])
    return started


def prefer_huge_pages(start: Reg, size: Reg) -> None:
    start.fn.call("madvise", I32, [start, size, start.fn.const(I32, mmap.MADV_HUGEPAGE)])
