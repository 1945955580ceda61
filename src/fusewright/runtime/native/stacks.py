"""Kernels keep rows and panels on the stack, so a thread that has too little left is lent one."""

from __future__ import annotations

import ctypes
from ctypes import c_int32

from fusewright.llvm.builder import I32, I64, PTR, VOID, Function, Module, Reg, Variable
from fusewright.runtime.native import linux
from fusewright.runtime.native.records import Record

RUN_ON = "run_on_stack"  # int32 (void *top, run, buffers, sizes, launch)


class Stacks(ctypes.Structure):
    _fields_ = (("floor_key", c_int32),)  # the pthread key of each thread's lowest address


def emit(module: Module) -> None:
    fn = module.function(RUN_ON, I32, [PTR] * 5)
    fn.attributes += ' "frame-pointer"="all"'  # by which a debugger finds the thread's own stack
    top, run, *arguments = fn.parameters
    own = _stack_pointer(fn)
    fn.call("llvm.stackrestore.p0", VOID, [top])
    status = fn.call(run, I32, arguments)
    fn.call("llvm.stackrestore.p0", VOID, [own])
    fn.ret(status)


def lacks(size: Reg) -> Reg:
    """Whether the calling thread has fewer bytes of stack left."""
    fn = size.fn
    key = Record.single(Stacks, fn)["floor_key"]
    floor = Variable(fn.call("pthread_getspecific", PTR, [key]).convert("ptrtoint", I64))
    with fn.when(floor.value.eq(0), likely=False):
        floor.value = linux.stack_floor(fn) | 1  # so that a thread asks only once
        fn.call("pthread_setspecific", I32, [key, floor.value])
    return (_stack_pointer(fn).convert("ptrtoint", I64) - floor.value).compare("ult", size)


def _stack_pointer(fn: Function) -> Reg:
    return fn.call("llvm.stacksave.p0", PTR, [])
