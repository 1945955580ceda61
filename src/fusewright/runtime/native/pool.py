"""The `launch` of the CPU ABI, on persistent threads. It needs the C library alone.

The caller posts a job in a free slot, works on it, and waits for the workers. A warm launch moves
two cache lines for each worker: the job, and the report that its lane is done.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int32

from fusewright.llvm.builder import I1, I32, I64, PTR, VOID, Function, Module, Reg, Variable
from fusewright.runtime.abi import POLL
from fusewright.runtime.native import floats, jobs, workers
from fusewright.runtime.native.jobs import MOST_THREADS, Pool
from fusewright.runtime.native.records import Record, pause
from fusewright.runtime.native.system import system_of

LAUNCH, LAUNCH_BRIEF = "fusewright_launch", "fusewright_launch_brief"

_GRACE = 64  # pauses, 1 to 3 us, before the caller looks for tasks that nobody has started
# A lane gets a task for each so many that are wanted: about a millisecond of work, beside which
# it matters little that a task has to start up, or that its data is in another core's cache.
_WANTED_EACH, _MOST_DEPTH = 1024, 8


class Limits(ctypes.Structure):
    """On the number of threads. The first that is not 0 holds."""

    _fields_ = (
        ("scoped_key", c_int32),  # 1 + the key of the calling thread's own limit
        ("chosen", c_int32),
        ("allowed", c_int32),  # by the system; lowered to the CPU affinity when threads start
    )


def emit(module: Module) -> None:
    jobs.emit(module)
    workers.emit(module)
    _emit_launch(module.function(LAUNCH, I32, [PTR, PTR, I32], "protected"))
    _emit_launch_brief(module.function(LAUNCH_BRIEF, I32, [PTR, PTR, I32], "protected"))


def run_alone_if(condition: Reg, task: Reg, closure: Reg) -> None:
    """Ends a `launch` by running the job as one task."""
    fn = task.fn
    with fn.when(condition):
        fn.ret(fn.call(task, I32, [fn.const(I32, 0), fn.const(I32, 1), closure]))


@contextmanager
def counting_call(is_long: Reg) -> Iterator[None]:
    """Goes around a kernel, so that the pool leaves its caller's core alone between launches."""
    fn = is_long.fn
    pool, system = Record.single(Pool, fn), system_of(fn)
    with fn.when(is_long):
        others = pool.update("calls", "add", 1).convert("trunc", I32)
        # A thread that the GIL has just woken is often on the core of the one that let go of it.
        with fn.when(others.ne(0) & (others < Record.single(Limits, fn)["allowed"]), likely=False):
            system.leave_core(pool.observe("caller_core"))
        pool.update("caller_core", "xchg", system.current_core(fn))
    yield
    with fn.when(is_long):
        pool.update("calls", "sub", 1)


class _Threads:
    """The limits on the number of threads, as int64, for the calling thread."""

    def __init__(self, fn: Function) -> None:
        limits, scoped = Record.single(Limits, fn), Variable(fn.const(I32, 0))
        with fn.when(limits["scoped_key"].ne(0)):
            word = system_of(fn).thread_value(limits["scoped_key"] - 1)
            scoped.value = word.convert("trunc", I32)
        own, chosen, allowed = (
            x.convert("zext", I64) for x in (scoped.value, limits["chosen"], limits["allowed"])
        )
        allowed = allowed.ne(0).select(allowed, MOST_THREADS).intrinsic("smin", MOST_THREADS)
        process = chosen.ne(0).select(chosen, allowed)
        self.is_chosen = (own | chosen).ne(0)
        self.of_job = own.ne(0).select(own, process)
        self.of_pool = self.of_job.intrinsic("smax", process)
        self.cores = self.of_job.intrinsic("smax", allowed)


def _emit_launch(fn: Function) -> None:
    task, closure, wanted = *fn.parameters[:2], fn.parameters[2].convert("sext", I64)
    pool, threads = Record.single(Pool, fn), _Threads(fn)
    count = Variable(wanted.intrinsic("smin", threads.of_job))
    run_alone_if(count.value <= 1, task, closure)
    with fn.when(~threads.is_chosen & (count.value > pool.observe("started") + 1), likely=False):
        # A process often narrows its affinity late, as after a fork.
        permitted = system_of(fn).permitted_cores(fn, MOST_THREADS)
        with fn.when(permitted.convert("zext", I64) < threads.of_job):
            Record.single(Limits, fn)["allowed"] = permitted
            fn.ret(fn.call(LAUNCH, I32, fn.parameters))
    depth = depth_for(wanted, count.value)

    slot = _take_slot(fn)
    run_alone_if(slot.eq(jobs.SLOTS), task, closure)
    others = jobs.callers(fn) - 1
    with fn.when(depth.eq(1)):
        count.value = count.value.intrinsic("smin", threads.cores - others).intrinsic("smax", 1)
    # Each slot has workers of its own, as far as there are enough.
    first = Variable((slot * (count.value - 1)).intrinsic("smin", threads.of_pool - count.value))
    with fn.when(first.value + count.value > pool.observe("started") + 1, likely=False):
        fn.call(workers.GROW, VOID, [first.value + count.value - 1])
        available = pool.observe("started") + 1
        count.value = count.value.intrinsic("smin", available)
        first.value = first.value.intrinsic("smin", available - count.value)
    with fn.when(count.value.eq(1), likely=False):
        pool.update("taken", "and", ~(slot.like(1) << slot))
    run_alone_if(count.value.eq(1), task, closure)

    job = jobs.job_in(slot)
    ticket = fill_job(job, task, closure, count.value, depth)
    job["first"], job["cores"] = first.value, threads.cores
    with _posted(job, slot, ticket):
        # Workers that are busy with another job would not pass the word on.
        status = lead(job, ticket, others.eq(0).select(others.like(jobs.FAN_OUT), MOST_THREADS))
    fn.ret(status)


def depth_for(wanted: Reg, count: Reg) -> Reg:
    """The tasks in each of `count` lanes."""
    depth = Variable(wanted.like(1))
    with wanted.fn.when(wanted >= count * (2 * _WANTED_EACH), likely=False):
        tasks = (wanted.binary("udiv", _WANTED_EACH)).intrinsic("smin", MOST_THREADS)
        depth.value = tasks.binary("udiv", count).intrinsic("smin", _MOST_DEPTH)
    return depth.value


def next_ticket(job: Record, count: Reg) -> Reg:
    job["serial"] += 1
    return job["serial"] << jobs.COUNT_BITS | count


def fill_job(job: Record, task: Reg, closure: Reg, count: Reg, depth: Reg) -> Reg:
    """Gives the ticket that will post it."""
    ticket, mode = next_ticket(job, count), floats.current_mode(task.fn)
    job["task"], job["closure"], job["mode"], job["status"] = task, closure, mode, 0
    job["depth"] = depth
    return ticket


def lead(job: Record, ticket: Reg, sleepers: Reg) -> Reg:
    """The caller's part in a job: it wakes workers, runs its lane, and waits for the status."""
    fn, own = ticket.fn, [job.pointer, ticket, ticket.like(0)]
    were_asleep = fn.call(jobs.WAKE, I1, [*own, sleepers])
    fn.call(jobs.RUN_OWN, VOID, own)
    _await_lanes(job, ticket, were_asleep)
    return job.observe("status")


def _take_slot(fn: Function) -> Reg:
    """The first that is free, or `SLOTS`."""
    pool, slot = Record.single(Pool, fn), Variable(fn.const(I64, -1))
    with fn.repeat() as again:
        slot.value += 1
        bit = slot.value.like(1) << slot.value & (1 << jobs.SLOTS) - 1
        again.value = (pool.update("taken", "or", bit) & bit).ne(0)
    return slot.value


@contextmanager
def _posted(job: Record, slot: Reg, ticket: Reg) -> Iterator[None]:
    """Shows a job to the workers, and frees its slot afterwards."""
    fn, bit, front = slot.fn, slot.like(1) << slot, jobs.job_in(slot.like(0))
    job.update("ticket", "xchg", ticket)
    with fn.when(slot.ne(0), likely=False):
        front.update("later_slots", "or", bit.convert("trunc", I32))
    yield
    with fn.when(slot.ne(0), likely=False):
        front.update("later_slots", "and", ~bit.convert("trunc", I32))
    Record.single(Pool, fn).update("taken", "and", ~bit)


def _await_lanes(job: Record, ticket: Reg, were_asleep: Reg) -> None:
    fn = ticket.fn
    spins = Variable(were_asleep.select(ticket.like(workers.SPINS), 0))
    with fn.loop(0, jobs.lane_count(ticket)) as k:
        lane = jobs.lane_of(job, k)
        with fn.when(lane.observe("done").ne(ticket)), fn.repeat() as again:
            # Looking at every lane takes long with many cores, so it waits for a sign of trouble.
            is_late = Variable(spins.value.eq(workers.SPINS))
            with fn.when(spins.value >= _GRACE, likely=False):
                is_late.value |= lane.observe("claim") < ticket
            with fn.when(is_late.value, likely=False):
                fn.call(jobs.HELP, VOID, [job.pointer, ticket, ticket.like(0)])
            with fn.when(spins.value > workers.SPINS, likely=False):
                system_of(fn).yield_core(fn)
                if POLL in fn.module.functions:
                    fn.call(POLL, I32, [])
            pause(fn)
            spins.value += 1
            again.value = lane.observe("done").ne(ticket)


def _emit_launch_brief(fn: Function) -> None:
    """For a job that is over about as soon as a worker has woken: only a run of them wakes any."""
    task, closure, wanted = fn.parameters
    pool, worker = Record.single(Pool, fn), jobs.worker(fn.const(I64, 1))
    is_cold = pool.observe("started").eq(0) | worker.observe("asleep").ne(0)
    with fn.when(is_cold & (wanted > 1), likely=False):
        now = system_of(fn).nanoseconds(fn)
        run_alone_if(now - pool.update("last_brief", "xchg", now) > workers.IDLE_NS, task, closure)
    fn.ret(fn.call(LAUNCH, I32, fn.parameters))
