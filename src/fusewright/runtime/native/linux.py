"""`system.System` on Linux. Exports use it on any host, so no constant comes from Python."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from fusewright.llvm.builder import I32, I64, PTR, VOID, Function, Reg, Variable
from fusewright.runtime.native.records import c_bytes, c_string, is_arm

_THREAD_NAME = "fusewright"
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # their forms that are private to a process
_CLOCK_MONOTONIC, _SIG_SETMASK, _MADV_HUGEPAGE, _RTLD_NOW = 1, 2, 14, 2
_MASK_BYTES = 128  # of sigset_t and of cpu_set_t
_ATTRIBUTES_BYTES = 64  # of pthread_attr_t


def _futex(word: Reg, operation: int) -> None:
    fn = word.fn
    number = 98 if is_arm(fn.module) else 202
    fn.module.declarations["syscall"] = "declare i64 @syscall(i64, ...)"
    arguments = f"i64 {number}, {word}, i64 {operation}, i64 1, ptr null"
    fn.emit(I64, f"call i64 (i64, ...) @syscall({arguments})")


def sleep_while_set(word: Reg) -> None:
    _futex(word, _FUTEX_WAIT)


def wake(word: Reg) -> None:
    _futex(word, _FUTEX_WAKE)


def yield_core(fn: Function) -> None:
    fn.call("sched_yield", I32, [])


def nanoseconds(fn: Function) -> Reg:
    moment = fn.alloca(16)
    fn.call("clock_gettime", I32, [fn.const(I32, _CLOCK_MONOTONIC), moment])
    return moment.load(I64) * 10**9 + moment.offset(I64, 1).load(I64)


def _process_affinity(fn: Function) -> tuple[Reg, Reg]:
    """The mask, and whether it is known. It is the main thread's, since a caller may be pinned."""
    mask, process = fn.alloca(_MASK_BYTES), fn.call("getpid", I32, [])
    failed = fn.call("sched_getaffinity", I32, [process, fn.const(I64, _MASK_BYTES), mask])
    return mask, failed.eq(0)


def permitted_cores(fn: Function, otherwise: int) -> Reg:
    (mask, is_known), count = _process_affinity(fn), Variable(fn.const(I64, 0))
    with fn.loop(0, _MASK_BYTES // 8) as k:
        count.value += mask.offset(I64, k).load(I64).intrinsic("ctpop")
    return is_known.select(count.value.convert("trunc", I32), otherwise)


def current_core(fn: Function) -> Reg:
    return fn.call("sched_getcpu", I32, [])


def leave_core(core: Reg) -> None:
    """Linux often wakes a thread on its waker's core, and takes tens of ms to part them."""
    fn = core.fn
    with fn.when(current_core(fn).eq(core) & core.compare("ult", 8 * _MASK_BYTES), likely=False):
        mask = fn.alloca(_MASK_BYTES)
        arguments = [fn.const(I32, 0), fn.const(I64, _MASK_BYTES), mask]
        with fn.when(fn.call("sched_getaffinity", I32, arguments).eq(0)):
            word = mask.offset(I32, (core >> 5).convert("zext", I64))
            permitted = word.load(I32)
            for bits in (permitted & ~(core.like(1) << (core & 31)), permitted):
                word.store(bits)
                fn.call("sched_setaffinity", I32, arguments)


def start_thread(routine: Reg, argument: Reg, stack_bytes: int) -> Reg:
    fn = routine.fn
    attributes, thread = fn.alloca(_ATTRIBUTES_BYTES), fn.alloca(8)
    fn.call("pthread_attr_init", I32, [attributes])
    fn.call("pthread_attr_setstacksize", I32, [attributes, fn.const(I64, stack_bytes)])
    with _signals_blocked(fn):
        started = fn.call("pthread_create", I32, [thread, attributes, routine, argument]).eq(0)
    fn.call("pthread_attr_destroy", I32, [attributes])
    with fn.when(started):
        worker, (mask, is_known) = thread.load(I64), _process_affinity(fn)
        fn.call("pthread_setname_np", I32, [worker, c_string(fn, "thread_name", _THREAD_NAME)])
        with fn.when(is_known):
            fn.call("pthread_setaffinity_np", I32, [worker, fn.const(I64, _MASK_BYTES), mask])
    return started


@contextmanager
def _signals_blocked(fn: Function) -> Iterator[None]:
    everything, before = fn.alloca(_MASK_BYTES), fn.alloca(_MASK_BYTES)
    replace = fn.const(I32, _SIG_SETMASK)
    fn.call("sigfillset", I32, [everything])
    fn.call("pthread_sigmask", I32, [replace, everything, before])
    yield
    fn.call("pthread_sigmask", I32, [replace, before, fn.const(PTR, 0)])


def thread_value(key: Reg) -> Reg:
    return key.fn.call("pthread_getspecific", I64, [key])


def set_thread_value(key: Reg, value: Reg) -> None:
    key.fn.call("pthread_setspecific", I32, [key, value])


def stack_floor(fn: Function) -> Reg:
    attributes, floor, size = fn.alloca(_ATTRIBUTES_BYTES), fn.alloca(8), fn.alloca(8)
    floor.store(fn.const(I64, 0))
    thread = fn.call("pthread_self", I64, [])
    with fn.when(fn.call("pthread_getattr_np", I32, [thread, attributes]).eq(0)):
        fn.call("pthread_attr_getstack", I32, [attributes, floor, size])
        fn.call("pthread_attr_destroy", I32, [attributes])
    return floor.load(I64)


def on_stack(floor: Reg, top: Reg) -> AbstractContextManager[None]:
    return nullcontext()


def allocate(size: Reg, alignment: Reg) -> Reg:
    fn, found = size.fn, size.fn.alloca(8)
    failed = fn.call("posix_memalign", I32, [found, alignment, size]).ne(0)
    return failed.select(0, found.load(PTR))


def free(allocation: Reg) -> None:
    allocation.fn.call("free", VOID, [allocation])


def prefer_huge_pages(start: Reg, size: Reg) -> None:
    start.fn.call("madvise", I32, [start, size, start.fn.const(I32, _MADV_HUGEPAGE)])


def find_function(fn: Function, library: str, name: str) -> Reg:
    found, number = Variable(fn.const(PTR, 0)), len(fn.module.globals)
    path = c_bytes(fn, f"library{number}", os.fsencode(library) + b"\0")
    loaded = fn.call("dlopen", PTR, [path, fn.const(I32, _RTLD_NOW)])
    with fn.when(loaded.ne(0)):
        found.value = fn.call("dlsym", PTR, [loaded, c_string(fn, f"name{number}", name)])
    return found.value
