"""The `launch` of the CPU ABI, on the threads of an OpenMP runtime that the process has loaded."""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_void_p

from fusewright.llvm.builder import I32, PTR, VOID, Function, Module
from fusewright.runtime.native import floats, linux
from fusewright.runtime.native.pool import run_alone_if
from fusewright.runtime.native.records import Record

LAUNCH = "fusewright_launch_openmp"
_FEWEST_TASKS = 6  # a parallel region costs 1 to 2 us, several times a launch of our own pool
FUNCTIONS = (
    "GOMP_parallel",
    "omp_get_max_threads",
    "omp_get_num_threads",
    "omp_get_thread_num",
    "omp_in_parallel",
)


class OpenMp(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in FUNCTIONS)


class _Region(ctypes.Structure):
    _fields_ = (
        ("task", c_void_p),
        ("closure", c_void_p),
        ("mode", c_int64),
        ("count", c_int32),
        ("status", c_int32),
        ("caller_core", c_int32),
    )


def emit(module: Module) -> None:
    _emit_launch(module.function(LAUNCH, I32, [PTR, PTR, I32], ""))
    _emit_member(module.function("openmp_member", VOID, [PTR]))


def _emit_launch(fn: Function) -> None:
    task, closure, wanted = fn.parameters
    openmp, zero = Record.single(OpenMp, fn), fn.const(I32, 0)
    count = wanted.intrinsic("smin", fn.call(openmp["omp_get_max_threads"], I32, []))
    is_nested = fn.call(openmp["omp_in_parallel"], I32, []).ne(0)
    run_alone_if((count <= 1) | (wanted < _FEWEST_TASKS) | is_nested, task, closure)
    region = Record(_Region, fn.alloca(ctypes.sizeof(_Region)))
    region["task"], region["closure"], region["mode"] = task, closure, floats.current_mode(fn)
    region["count"], region["status"], region["caller_core"] = count, 0, linux.current_core(fn)
    # The whole team joins, because libgomp ends the threads that a smaller one leaves out.
    fn.call(openmp["GOMP_parallel"], VOID, [fn.symbol("openmp_member"), region.pointer, zero, zero])
    fn.ret(region["status"])


def _emit_member(fn: Function) -> None:
    openmp, region = Record.single(OpenMp, fn), Record(_Region, fn.parameters[0])
    member = fn.call(openmp["omp_get_thread_num"], I32, [])
    members = fn.call(openmp["omp_get_num_threads"], I32, [])
    with fn.when(member.ne(0)):
        linux.leave_core(region["caller_core"])
    with floats.under_mode(region["mode"]), fn.loop(member, region["count"], members) as k:
        status = fn.call(region["task"], I32, [k, region["count"], region["closure"]])
        with fn.when(status.ne(0), likely=False):
            region.update("status", "umax", status)
