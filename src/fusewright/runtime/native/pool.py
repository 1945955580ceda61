"""The `launch` of the CPU ABI, on persistent threads. It needs the C library alone.

The caller posts a job under a new ticket, and runs task 0. Worker k runs task k, so its data stays
in its cache from call to call. Whoever raises a lane's `claim` to the ticket runs that lane's task,
which lets others take over for a worker that is asleep or has lost its core. Tickets only grow, so
a worker that comes late claims nothing.

A warm launch moves two cache lines for each worker: the job, and the report.
`launch` returns the greatest status of its tasks.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_void_p

from fusewright.llvm.builder import (
    I1,
    I32,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Reg,
    Variable,
)
from fusewright.runtime.abi import POLL
from fusewright.runtime.native import floats
from fusewright.runtime.native.records import Record, apart, pause, return_if
from fusewright.runtime.native.system import system_of

LAUNCH, LAUNCH_BRIEF = "fusewright_launch", "fusewright_launch_brief"
MOST_THREADS = 256

_COUNT_BITS = 9  # a ticket is a serial number above the count of tasks
_GRACE = 64  # pauses, 1 to 3 us, before the caller looks for tasks that nobody has started
_SPINS = 1024  # pauses, 20 to 50 us, before a waiting thread starts to offer its core to others
_IDLE_NS = 500_000  # then a worker sleeps
_STACK = 8 << 20  # bytes for each worker; the default may be too few for a kernel
_FAN_OUT = 4  # each thread wakes this many others, so that none makes all the system calls


class Limits(ctypes.Structure):
    """On the number of threads. The first that is not 0 holds."""

    _fields_ = (
        ("scoped_key", c_int32),  # 1 + the pthread key of the calling thread's own limit
        ("chosen", c_int32),
        ("allowed", c_int32),  # by the system; lowered to the CPU affinity when threads start
    )


class _Lane(ctypes.Structure):
    _fields_ = apart(
        [("claim", c_int64)],
        [("done", c_int64), ("status", c_int32)],
        [("asleep", c_int32), ("waker_core", c_int32)],
    )


class Pool(ctypes.Structure):
    """All zeros is a pool without threads, which is what the child of a fork needs."""

    _fields_ = apart(
        [("ticket", c_int64), ("task", c_void_p), ("closure", c_void_p), ("mode", c_int64)],
        [("serial", c_int64), ("last_brief", c_int64), ("busy", c_int32), ("workers", c_int32)],
        [("lanes", _Lane * MOST_THREADS)],
    )


def emit(module: Module) -> None:
    _emit_launch(module.function(LAUNCH, I32, [PTR, PTR, I32], "protected"))
    _emit_launch_brief(module.function(LAUNCH_BRIEF, I32, [PTR, PTR, I32], "protected"))
    _emit_grow(module.function("pool_grow", I32, [I32]))
    _emit_worker(module.function("pool_worker", PTR, [PTR]))
    _emit_await(module.function("pool_await", I64, [I64, I64]))
    _emit_wake(module.function("pool_wake", I1, [I64, I64]))
    _emit_run(module.function("pool_run", VOID, [I64, I64]))
    _emit_help(module.function("pool_help", VOID, [I64]))


def run_alone_if(condition: Reg, task: Reg, closure: Reg) -> None:
    """Ends a `launch` by running the job as one task."""
    fn = task.fn
    with fn.when(condition):
        fn.ret(fn.call(task, I32, [fn.const(I32, 0), fn.const(I32, 1), closure]))


def _lane(k: Reg) -> Record:
    return Record(_Lane, Record.single(Pool, k.fn).at("lanes")).after(k)


def _count(ticket: Reg) -> Reg:
    return ticket & (1 << _COUNT_BITS) - 1


def _limit(fn: Function) -> tuple[Reg, Reg]:
    """The most threads for this caller, and whether the program has chosen that number."""
    limits = Record.single(Limits, fn)
    chosen, key = Variable(limits["chosen"]), limits["scoped_key"]
    with fn.when(key.ne(0)):
        scoped = system_of(fn).thread_value(key - 1).convert("trunc", I32)
        chosen.value = scoped.ne(0).select(scoped, chosen.value)
    allowed, is_chosen = limits["allowed"], chosen.value.ne(0)
    limit = is_chosen.select(chosen.value, allowed.ne(0).select(allowed, MOST_THREADS))
    return limit.intrinsic("smin", MOST_THREADS), is_chosen


def _emit_launch(fn: Function) -> None:
    task, closure, wanted = fn.parameters
    pool = Record.single(Pool, fn)
    count = Variable(wanted.intrinsic("smin", _limit(fn)[0]))
    run_alone_if(count.value <= 1, task, closure)
    run_alone_if(pool.update("busy", "xchg", 1).ne(0), task, closure)
    with fn.when(count.value > pool["workers"] + 1, likely=False):
        count.value = fn.call("pool_grow", I32, [count.value])
    tasks = count.value.convert("zext", I64)

    serial, mode = pool["serial"] + 1, floats.current_mode(fn)
    ticket = serial << _COUNT_BITS | tasks
    pool["serial"], pool["task"], pool["closure"], pool["mode"] = serial, task, closure, mode
    pool.update("ticket", "xchg", ticket)
    were_asleep = fn.call("pool_wake", I1, [tasks.like(0), ticket])
    status = Variable(fn.call(task, I32, [fn.const(I32, 0), count.value, closure]))

    spins = Variable(were_asleep.select(tasks.like(_GRACE), 0))
    with fn.loop(1, tasks) as k:
        lane = _lane(k)
        with fn.when(lane.observe("done").ne(ticket)), fn.repeat() as again:
            with fn.when(spins.value.eq(_GRACE), likely=False):
                fn.call("pool_help", VOID, [ticket])
            with fn.when(spins.value > _SPINS, likely=False):
                system_of(fn).yield_core(fn)
                if POLL in fn.module.functions:
                    fn.call(POLL, I32, [])
            pause(fn)
            spins.value += 1
            again.value = lane.observe("done").ne(ticket)
        status.value = status.value.intrinsic("umax", lane["status"])
    pool.unlock("busy")
    fn.ret(status.value)


def _emit_launch_brief(fn: Function) -> None:
    """For a job that is over about as soon as a worker has woken: only a run of them wakes any."""
    task, closure, wanted = fn.parameters
    pool = Record.single(Pool, fn)
    is_cold = pool["workers"].eq(0) | _lane(fn.const(I64, 1)).observe("asleep").ne(0)
    with fn.when(is_cold & (wanted > 1), likely=False):
        now = system_of(fn).nanoseconds(fn)
        run_alone_if(now - pool.update("last_brief", "xchg", now) > _IDLE_NS, task, closure)
    fn.ret(fn.call(LAUNCH, I32, fn.parameters))


def _emit_grow(fn: Function) -> None:
    """Starts workers for a count of tasks, and returns the count that there are threads for."""
    pool, count = Record.single(Pool, fn), Variable(fn.parameters[0])
    limit, is_chosen = _limit(fn)
    # A process often narrows its affinity late, as after a fork.
    with fn.when(~is_chosen):
        allowed = limit.intrinsic("smin", system_of(fn).permitted_cores(fn, MOST_THREADS))
        Record.single(Limits, fn)["allowed"] = allowed
        count.value = count.value.intrinsic("smin", allowed)
    with fn.loop(pool["workers"] + 1, count.value) as k:
        started = system_of(fn).start_thread(
            fn.symbol("pool_worker"), k.convert("inttoptr", PTR), _STACK
        )
        return_if(~started, k)
        pool["workers"] = k
    fn.ret(count.value)


def _emit_worker(fn: Function) -> None:
    k, ticket = fn.parameters[0].convert("ptrtoint", I64), Variable(fn.const(I64, 0))
    with fn.repeat():
        ticket.value = fn.call("pool_await", I64, [k, ticket.value])
        fn.call("pool_wake", I1, [k, ticket.value])
        fn.call("pool_run", VOID, [k, ticket.value])


def _emit_await(fn: Function) -> None:
    """Waits for a ticket after `seen` that has a task for worker k."""
    k, seen = fn.parameters
    pool, lane = Record.single(Pool, fn), _lane(k)

    def is_awaited(ticket: Reg) -> Reg:
        return ticket.ne(seen) & (k < _count(ticket))

    def poll() -> None:
        ticket = pool.observe("ticket")
        with fn.when(is_awaited(ticket)):
            fn.ret(ticket)

    with fn.repeat():
        with fn.loop(0, _SPINS):
            poll()
            pause(fn)
        with fn.when(pool.observe("busy").ne(0)):
            fn.call("pool_help", VOID, [seen])
        deadline = system_of(fn).nanoseconds(fn) + _IDLE_NS
        with fn.repeat() as again:
            system_of(fn).yield_core(fn)
            poll()
            again.value = system_of(fn).nanoseconds(fn) < deadline
        # Either this thread sees the new ticket, or the one that wakes it sees `asleep`.
        lane.update("asleep", "xchg", 1)
        with fn.when(~is_awaited(pool.observe("ticket"))):
            system_of(fn).sleep_while_set(lane.at("asleep"))
            system_of(fn).leave_core(lane.observe("waker_core"))
        lane.update("asleep", "xchg", 0)


def _emit_wake(fn: Function) -> None:
    """Wakes those that thread k answers for, and returns whether any slept."""
    k, ticket = fn.parameters
    first, woke = k * _FAN_OUT + 1, Variable(fn.const(I1, False))
    with fn.loop(first, (first + _FAN_OUT).intrinsic("smin", _count(ticket))) as other:
        lane = _lane(other)
        with fn.when(lane.observe("asleep").ne(0), likely=False):
            lane.update("waker_core", "xchg", system_of(fn).current_core(fn))
            lane.update("asleep", "xchg", 0)
            system_of(fn).wake(lane.at("asleep"))
            woke.value = fn.const(I1, True)
    fn.ret(woke.value)


def _emit_run(fn: Function) -> None:
    """Runs task k, unless another thread has claimed it."""
    k, ticket = fn.parameters
    pool, lane = Record.single(Pool, fn), _lane(k)
    return_if(lane.update("claim", "max", ticket) >= ticket)
    arguments = [k.convert("trunc", I32), _count(ticket).convert("trunc", I32), pool["closure"]]
    with floats.under_mode(pool["mode"]):
        status = fn.call(pool["task"], I32, arguments)
    lane["status"] = status
    lane.update("done", "xchg", ticket)


def _emit_help(fn: Function) -> None:
    """Runs the tasks that nobody has started, from the last, whose worker wakes latest."""
    (ticket,) = fn.parameters
    with fn.loop(1, _count(ticket)) as step:
        k = _count(ticket) - step
        with fn.when(_lane(k).observe("claim") < ticket):
            fn.call("pool_run", VOID, [k, ticket])
