"""All that generated code asks of the operating system. `linux` and `windows` emit the calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from fusewright.llvm.builder import Function, Reg
from fusewright.runtime.native import linux, windows
from fusewright.runtime.native.records import Record


class System(Protocol):
    def sleep_while_set(self, word: Reg) -> None:
        """Sleeps until `wake`, unless the int32 is no longer 1. It may return early."""

    def wake(self, word: Reg) -> None: ...

    def yield_core(self, fn: Function) -> None: ...

    def nanoseconds(self, fn: Function) -> Reg:
        """A clock that never goes back."""

    def permitted_cores(self, fn: Function, otherwise: int) -> Reg:
        """How many cores the process may run on, as an int32."""

    def current_core(self, fn: Function) -> Reg: ...

    def leave_core(self, core: Reg) -> None:
        """Moves the calling thread off this core, unless the system can be trusted to."""

    def start_thread(self, routine: Reg, argument: Reg, stack_bytes: int) -> Reg:
        """Whether a thread was started. It leaves signals to the program's own threads."""

    def thread_value(self, key: Reg) -> Reg:
        """The calling thread's int64 under a key from `system.host`."""

    def set_thread_value(self, key: Reg, value: Reg) -> None: ...

    def stack_floor(self, fn: Function) -> Reg:
        """The lowest address of the calling thread's stack as an int64, or 0 if it is not known."""

    def on_stack(self, floor: Reg, top: Reg) -> AbstractContextManager[None]:
        """Tells the system that the body moves the stack pointer into this memory."""

    def allocate(self, size: Reg, alignment: Reg) -> Reg:
        """Null if there is no memory."""

    def free(self, allocation: Reg) -> None: ...

    def prefer_huge_pages(self, start: Reg, size: Reg) -> None: ...

    def find_function(self, fn: Function, library: str, name: str) -> Reg:
        """Loads a library and gives the address of one of its functions, or null."""


def system_of(fn: Function) -> System:
    if "windows" in fn.module.triple:
        return windows
    return linux


@contextmanager
def spin_lock(record: Record, name: str) -> Iterator[None]:
    """Holds a field of a record as a lock. The body must not return."""
    fn = record.pointer.fn
    with fn.repeat() as again:
        again.value = record.update(name, "xchg", 1).ne(0)
        with fn.when(again.value, likely=False):
            system_of(fn).yield_core(fn)
    yield
    record.unlock(name)
