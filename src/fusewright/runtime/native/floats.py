"""A thread's rounding mode and treatment of subnormals, which tasks take from their caller."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusewright.llvm.builder import I32, I64, VOID, Function, Reg
from fusewright.runtime.native.records import is_arm

_MXCSR_FLAGS = 0x3F  # these bits only record what has happened


def current_mode(fn: Function) -> Reg:
    if is_arm(fn.module):
        return fn.call("llvm.aarch64.get.fpcr", I64, [])
    register = fn.alloca(4)
    fn.call("llvm.x86.sse.stmxcsr", VOID, [register])
    return (register.load(I32) & ~_MXCSR_FLAGS).convert("zext", I64)


@contextmanager
def under_mode(mode: Reg) -> Iterator[None]:
    own = current_mode(mode.fn)
    with mode.fn.when(own.ne(mode), likely=False):
        _set_mode(mode)
    yield
    with mode.fn.when(own.ne(mode), likely=False):
        _set_mode(own)


def _set_mode(mode: Reg) -> None:
    fn = mode.fn
    if is_arm(fn.module):
        fn.call("llvm.aarch64.set.fpcr", VOID, [mode])
    else:
        register = fn.alloca(4)
        register.store(mode.convert("trunc", I32))
        fn.call("llvm.x86.sse.ldmxcsr", VOID, [register])
