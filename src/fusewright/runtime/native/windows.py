"""`system.System` on Windows, for x86-64."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusewright.llvm.builder import F64, I32, I64, PTR, VOID, Function, Reg, Type, Variable
from fusewright.runtime.native.records import c_bytes, c_string

_FOREVER = -1
_RESERVE_STACK = 0x10000  # so that a stack takes memory only as it is used
_SEARCH_AS_CTYPES_DOES = 0x1000
_SEARCH_BESIDE_LIBRARY = 0x100
_THREAD_BLOCK = Type("ptr addrspace(256)")  # the segment gs
# Where a thread's block has the top of its stack, the lowest page in use, and the lowest of all.
_STACK_FIELDS = (0x8, 0x10, 0x1478)


def sleep_while_set(word: Reg) -> None:
    fn, unwanted = word.fn, word.fn.alloca(4)
    unwanted.store(fn.const(I32, 1))
    limit = fn.const(I32, _FOREVER)
    fn.call("WaitOnAddress", I32, [word, unwanted, fn.const(I64, 4), limit])


def wake(word: Reg) -> None:
    word.fn.call("WakeByAddressSingle", VOID, [word])


def yield_core(fn: Function) -> None:
    fn.call("SwitchToThread", I32, [])


def nanoseconds(fn: Function) -> Reg:
    def query(name: str) -> Reg:
        number = fn.alloca(8)
        fn.call(f"QueryPerformance{name}", I32, [number])
        return number.load(I64).convert("sitofp", F64)

    return (query("Counter") * 1e9 / query("Frequency")).convert("fptosi", I64)


def permitted_cores(fn: Function, otherwise: int) -> Reg:
    own, machine = fn.alloca(8), fn.alloca(8)
    own.store(fn.const(I64, 0))
    fn.call("GetProcessAffinityMask", I32, [fn.call("GetCurrentProcess", PTR, []), own, machine])
    count = own.load(I64).intrinsic("ctpop").convert("trunc", I32)
    return count.ne(0).select(count, otherwise)


def current_core(fn: Function) -> Reg:
    return fn.call("GetCurrentProcessorNumber", I32, [])


def leave_core(core: Reg) -> None:
    """Windows wakes a thread on an idle core if there is one."""


def start_thread(routine: Reg, argument: Reg, stack_bytes: int) -> Reg:
    fn = routine.fn
    null, size, flags = fn.const(PTR, 0), fn.const(I64, stack_bytes), fn.const(I32, _RESERVE_STACK)
    thread = fn.call("CreateThread", PTR, [null, size, routine, argument, flags, null])
    with fn.when(thread.ne(0)):
        fn.call("CloseHandle", I32, [thread])
    return thread.ne(0)


def thread_value(key: Reg) -> Reg:
    return key.fn.call("TlsGetValue", I64, [key])


def set_thread_value(key: Reg, value: Reg) -> None:
    key.fn.call("TlsSetValue", I32, [key, value])


def stack_floor(fn: Function) -> Reg:
    floor, top = fn.alloca(8), fn.alloca(8)
    fn.call("GetCurrentThreadStackLimits", VOID, [floor, top])
    return floor.load(I64)


@contextmanager
def on_stack(floor: Reg, top: Reg) -> Iterator[None]:
    """The stack probes of C code go by these fields."""
    fields = [top.fn.const(I64, at).convert("inttoptr", _THREAD_BLOCK) for at in _STACK_FIELDS]
    own = [field.load(PTR) for field in fields]
    for field, value in zip(fields, (top, floor, floor), strict=True):
        field.store(value)
    yield
    for field, value in zip(fields, own, strict=True):
        field.store(value)


def allocate(size: Reg, alignment: Reg) -> Reg:
    return size.fn.call("_aligned_malloc", PTR, [size, alignment])


def free(allocation: Reg) -> None:
    allocation.fn.call("_aligned_free", VOID, [allocation])


def prefer_huge_pages(start: Reg, size: Reg) -> None:
    """Windows gives them only to users with a privilege that few have."""


def find_function(fn: Function, library: str, name: str) -> Reg:
    null, number = fn.const(PTR, 0), len(fn.module.globals)
    path = c_bytes(fn, f"library{number}", f"{library}\0".encode("utf-16-le", "surrogatepass"))
    search = _SEARCH_AS_CTYPES_DOES | _SEARCH_BESIDE_LIBRARY * ("\\" in library)
    loaded = fn.call("LoadLibraryExW", PTR, [path, null, fn.const(I32, search)])
    found = Variable(null)
    with fn.when(loaded.ne(0)):
        found.value = fn.call("GetProcAddress", PTR, [loaded, c_string(fn, f"name{number}", name)])
    return found.value
