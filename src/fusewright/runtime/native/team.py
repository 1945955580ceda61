"""Keeps OpenMP's threads in one parallel region while their caller runs many kernels.

A region for each launch would cost microseconds, and wait for every thread. Inside this one, the
threads take jobs as the pool's workers do. One caller at a time can hold its team.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_void_p

from fusewright.llvm.builder import I1, I32, I64, PTR, Function, Module, Reg
from fusewright.runtime.native import jobs, openmp, pool, workers
from fusewright.runtime.native.jobs import MOST_THREADS, Job
from fusewright.runtime.native.records import Record, apart, return_if

HOLD = "fusewright_hold_team"  # object (function, argument), with the GIL
LAUNCH = "fusewright_launch_team"  # that of OpenMP, unless the caller holds its team

_MEMBER, _AWAIT = "team_member", "team_await"


class Team(ctypes.Structure):
    _fields_ = apart(
        [
            ("holder", c_int64),  # its `_thread`, or 0
            ("members", c_int64),  # 0 while a job runs, and outside the region
        ],
        [("job", Job)],
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("argument", c_void_p),
        ("result", c_void_p),
        ("earlier", c_int64),  # the last ticket from before the region
        ("is_over", c_int32),
    )


def emit(module: Module) -> None:
    _emit_hold(module.function(HOLD, PTR, [PTR, PTR], ""))
    _emit_member(module.function(_MEMBER, I32, [I32, I32, PTR]))
    _emit_await(module.function(_AWAIT, I64, [I64, I64]))
    _emit_launch(module.function(LAUNCH, I32, [PTR, PTR, I32], ""))


def _job(fn: Function) -> Record:
    return Record(Job, Record.single(Team, fn).at("job"))


def _thread(fn: Function) -> Reg:
    """Python's state for the calling thread, which it may ask for without the GIL."""
    return fn.call("PyGILState_GetThisThreadState", PTR, []).convert("ptrtoint", I64)


def _called(function: Reg, argument: Reg) -> Reg:
    return function.fn.call("PyObject_CallOneArg", PTR, [function, argument])


def _emit_hold(fn: Function) -> None:
    team, job = Record.single(Team, fn), _job(fn)
    may_hang = Record.single(openmp.OpenMp, fn)["may_hang"].ne(0)
    with fn.when(may_hang | team.observe("holder").ne(0), likely=False):
        fn.ret(_called(*fn.parameters))
    team.update("holder", "xchg", _thread(fn))  # The GIL keeps other callers out.
    call = Record(_Call, fn.alloca(ctypes.sizeof(_Call)))
    call["function"], call["argument"] = fn.parameters
    call["earlier"], call["is_over"] = job["ticket"], 0
    job["first"], job["cores"] = jobs.FIRST_OF_TEAM, 1 << 32
    fn.call(openmp.LAUNCH, I32, [fn.symbol(_MEMBER), call.pointer, fn.const(I32, MOST_THREADS)])
    team.update("holder", "xchg", 0)
    fn.ret(call["result"])


def _emit_member(fn: Function) -> None:
    """The caller is member 0. It dismisses the others with a job that nobody runs."""
    own, count = (number.convert("zext", I64) for number in fn.parameters[:2])
    call, team, job = Record(_Call, fn.parameters[2]), Record.single(Team, fn), _job(fn)
    done = fn.const(I32, 0)
    with fn.when(own.eq(0)):
        team["members"] = count
        call["result"] = _called(call["function"], call["argument"])
        team["members"] = 0
        call.update("is_over", "xchg", 1)
        ticket = pool.next_ticket(job, count)
        job.update("ticket", "xchg", ticket)
        fn.call(jobs.WAKE, I1, [job.pointer, ticket, own, count])
        fn.ret(done)
    seen = fn.alloca(8)
    seen.store(call["earlier"])
    with fn.repeat():
        ticket = fn.call(_AWAIT, I64, [own, seen.load(I64)])
        return_if(call.observe("is_over").ne(0), done)
        workers.take_part(job, ticket, own)
        seen.store(ticket)


def _emit_await(fn: Function) -> None:
    """Gives the ticket of a job that is new to the member, and has a lane for it."""
    own, seen = fn.parameters

    def find() -> tuple[Reg, Reg]:
        ticket = _job(fn).observe("ticket")
        return ticket.ne(seen) & (own < jobs.lane_count(ticket)), ticket

    workers.wait(jobs.worker(own + jobs.FIRST_OF_TEAM), find)


def _emit_launch(fn: Function) -> None:
    task, closure, wanted = *fn.parameters[:2], fn.parameters[2].convert("sext", I64)
    team, job = Record.single(Team, fn), _job(fn)
    with fn.when(team.observe("holder").ne(_thread(fn))):
        fn.ret(fn.call(openmp.LAUNCH, I32, fn.parameters))
    members = team["members"]
    count = wanted.intrinsic("smin", members)
    pool.run_alone_if(count <= 1, task, closure)
    team["members"] = 0  # A signal's handler may launch from inside a task.
    ticket = pool.fill_job(job, task, closure, count, pool.depth_for(wanted, count))
    job.update("ticket", "xchg", ticket)
    status = pool.lead(job, ticket, count.like(jobs.FAN_OUT))
    team["members"] = members
    fn.ret(status)
