"""The `launch` of the CPU ABI, on the threads of an OpenMP runtime that the process has loaded."""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_void_p

from fusewright.llvm.builder import I32, I64, PTR, VOID, Function, Module, Reg, Variable
from fusewright.runtime.native import floats, memory, pool, stacks
from fusewright.runtime.native.records import Record, c_string
from fusewright.runtime.native.system import system_of

LAUNCH = "fusewright_launch_openmp"
QUERIES = ("omp_get_max_threads", "omp_get_num_threads", "omp_get_thread_num", "omp_in_parallel")
# GNU's way to start a region, and Intel's and LLVM's, which on Windows is the only one.
STARTERS = ("GOMP_parallel", "__kmpc_fork_call")
FUNCTIONS = (*QUERIES, *STARTERS)

_FEWEST_TASKS = 6  # a parallel region costs 1 to 2 us, several times a launch of our own pool
_MEMBER, _INTEL_MEMBER = "openmp_member", "openmp_intel_member"
_FROM_C = 2  # the flag of a `_Location`


class OpenMp(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in FUNCTIONS),
        ("may_hang", c_int32),  # as after a fork that left the team behind; our pool then stands in
    )


class _Location(ctypes.Structure):
    """Intel's ident_t."""

    _fields_ = (("reserved", c_int32), ("flags", c_int32), ("more", c_int64), ("text", c_void_p))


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
    _emit_member(module.function(_MEMBER, VOID, [PTR]))
    fn = module.function(_INTEL_MEMBER, VOID, [PTR, PTR, PTR])
    fn.call(_MEMBER, VOID, fn.parameters[2:])


def _emit_launch(fn: Function) -> None:
    task, closure, wanted = fn.parameters
    openmp = Record.single(OpenMp, fn)
    count = wanted.intrinsic("smin", fn.call(openmp["omp_get_max_threads"], I32, []))
    is_nested = fn.call(openmp["omp_in_parallel"], I32, []).ne(0)
    pool.run_alone_if((count <= 1) | (wanted < _FEWEST_TASKS) | is_nested, task, closure)
    with fn.when(openmp["may_hang"].ne(0), likely=False):
        fn.ret(fn.call(pool.LAUNCH, I32, [task, closure, count]))
    region = Record(_Region, fn.alloca(ctypes.sizeof(_Region)))
    region["task"], region["closure"], region["mode"] = task, closure, floats.current_mode(fn)
    region["count"], region["status"] = count, 0
    region["caller_core"] = system_of(fn).current_core(fn)
    _run_region(region.pointer)
    fn.ret(region["status"])


def _run_region(region: Reg) -> None:
    """The whole team joins, because libgomp ends the threads that a smaller one leaves out."""
    fn, zero = region.fn, region.fn.const(I32, 0)
    gnu, intel = (Record.single(OpenMp, fn)[name] for name in STARTERS)
    with fn.when(gnu.ne(0)):
        fn.call(gnu, VOID, [fn.symbol(_MEMBER), region, zero, zero])
    with fn.when(gnu.eq(0)):
        location = Record.single(_Location, fn)
        location["flags"], location["text"] = _FROM_C, c_string(fn, "nowhere", ";;;0;0;;")
        arguments = f"{location.pointer}, i32 1, {fn.symbol(_INTEL_MEMBER)}, {region}"
        fn.do(f"call void (ptr, i32, ptr, ...) {intel.ref}({arguments})")


def _emit_member(fn: Function) -> None:
    openmp, region = Record.single(OpenMp, fn), Record(_Region, fn.parameters[0])
    member = fn.call(openmp["omp_get_thread_num"], I32, [])
    members = fn.call(openmp["omp_get_num_threads"], I32, [])
    stack, size = Variable(fn.const(PTR, 0)), Variable(fn.const(I64, 0))
    with fn.when(member.ne(0)):
        system_of(fn).leave_core(region["caller_core"])
        lent = stacks.bytes_to_lend(Record.single(stacks.Stacks, fn)["deepest"])
        with fn.when(lent.ne(0), likely=False):
            stack.value = fn.call(memory.TAKE, PTR, [lent])
            size.value = stack.value.ne(0).select(lent, 0)
    with floats.under_mode(region["mode"]), fn.loop(member, region["count"], members) as k:
        arguments = [k, region["count"], region["closure"]]
        status = stacks.call_on(stack.value, size.value, region["task"], arguments)
        with fn.when(status.ne(0), likely=False):
            region.update("status", "umax", status)
    with fn.when(stack.value.ne(0), likely=False):
        fn.call(memory.GIVE, VOID, [stack.value])
