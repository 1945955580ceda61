"""Kernels keep rows and panels on the stack, so a thread that has too little left is lent one."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int32, c_int64

from fusewright.llvm.builder import I8, I32, I64, PTR, VOID, Function, Module, Reg, Variable
from fusewright.llvm.processor import LINE
from fusewright.runtime.native.records import Record
from fusewright.runtime.native.system import system_of

FOREIGN_BYTES = 1 << 20  # of a lent stack, for the user's C functions

_CALL_ON = "call_on_stack"  # int32 (void *floor, int64 size, function, and its three arguments)


class Stacks(ctypes.Structure):
    _fields_ = (
        ("floor_key", c_int32),  # of each thread's own word, which holds its lowest address
        ("deepest", c_int64),  # the most bytes that any kernel so far has needed
    )


def emit(module: Module) -> None:
    fn = module.function(_CALL_ON, I32, [PTR, I64, PTR, I64, I64, I64])
    fn.attributes += ' "frame-pointer"="all"'  # by which a debugger finds the thread's own stack
    floor, size, function, *arguments = fn.parameters
    own, top = _stack_pointer(fn), floor.offset(I8, size)
    with system_of(fn).on_stack(floor, top):
        # On Windows a function may write just above its return address.
        fn.call("llvm.stackrestore.p0", VOID, [top.offset(I8, -LINE)])
        status = fn.call(function, I32, arguments)
        fn.call("llvm.stackrestore.p0", VOID, [own])
    fn.ret(status)


def call_on(floor: Reg, size: Reg, function: Reg, arguments: Sequence[Reg]) -> Reg:
    """Calls `int32 function(a, b, c)` on the lent stack, or on the thread's own if `size` is 0."""
    fn = function.fn
    status = Variable(fn.const(I32, 0))
    with fn.when(size.eq(0), likely=True):
        status.value = fn.call(function, I32, arguments)
    with fn.when(size.ne(0), likely=False):
        words = [x.convert("ptrtoint" if x.type.is_pointer else "sext", I64) for x in arguments]
        status.value = fn.call(_CALL_ON, I32, [floor, size, function, *words])
    return status.value


def bytes_to_lend(needed: Reg) -> Reg:
    """0 if the calling thread has that much stack left."""
    return lacks(needed).select(needed + FOREIGN_BYTES & -LINE, 0)


def lacks(size: Reg) -> Reg:
    """Whether the calling thread has fewer bytes of stack left."""
    fn, system = size.fn, system_of(size.fn)
    key = Record.single(Stacks, fn)["floor_key"]
    floor = Variable(system.thread_value(key))
    with fn.when(floor.value.eq(0), likely=False):
        floor.value = system.stack_floor(fn) | 1  # so that a thread asks only once
        system.set_thread_value(key, floor.value)
    return (_stack_pointer(fn).convert("ptrtoint", I64) - floor.value).compare("ult", size)


def _stack_pointer(fn: Function) -> Reg:
    return fn.call("llvm.stacksave.p0", PTR, [])
