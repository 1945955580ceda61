"""The jobs of the thread pool, and how a thread claims and runs their tasks.

A job has one lane for each of its threads. Lane 0 is the caller's, and lane k belongs to worker
`first + k`, so that its data stays in one cache from call to call. A lane of a short job holds one
task. A lane of a long job holds several, so that faster threads can relieve slower ones.

Each job gets a greater ticket than the last in its slot. A thread claims a task by raising the
lane's `claim` by one, up to the ticket, and `done` follows it. So any thread can take over for
one that is asleep or has lost its core, and a thread that comes late claims nothing.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_void_p

from fusewright.llvm.builder import I1, I32, I64, PTR, VOID, Function, Module, Reg, Variable
from fusewright.runtime.native import floats
from fusewright.runtime.native.records import Record, apart, return_if
from fusewright.runtime.native.system import system_of

MOST_THREADS = 256
FIRST_OF_TEAM = MOST_THREADS  # OpenMP's threads have records after those of our own workers
SLOTS = 8  # for jobs at one time. Further callers run alone.
COUNT_BITS = 9  # a ticket is a serial number above the count of lanes
FAN_OUT = 4  # each thread wakes this many others, so that none makes all the system calls

# Each takes a job, its ticket and the lane of the thread that calls it.
WAKE = "pool_wake"  # bool (..., int64 count): wakes that many; whether any of them slept
RUN_OWN = "pool_run_own"  # void (...)
HELP = "pool_help"  # void (...): runs the tasks that nobody has started
_RUN = "pool_run"  # void (..., int64 lane)


class Lane(ctypes.Structure):
    _fields_ = apart([("claim", c_int64)], [("done", c_int64)])


class Job(ctypes.Structure):
    _fields_ = apart(
        [
            ("ticket", c_int64),
            ("task", c_void_p),
            ("closure", c_void_p),
            ("mode", c_int64),
            ("first", c_int64),
            ("depth", c_int64),  # tasks in each lane
            ("cores", c_int64),  # that callers and workers have between them
            ("status", c_int32),
            ("later_slots", c_int32),  # in slot 0, a bit for each other slot that has a job
        ],
        [("serial", c_int64)],
        [("lanes", Lane * MOST_THREADS)],
    )


class Worker(ctypes.Structure):
    _fields_ = apart([("asleep", c_int32), ("waker_core", c_int32)])


class Pool(ctypes.Structure):
    """All zeros is a pool without threads, which is what the child of a fork needs."""

    _fields_ = apart(
        [
            ("taken", c_int64),  # a bit for each slot
            ("calls", c_int64),  # of kernels in progress, if whoever makes them keeps count
            ("last_brief", c_int64),
            ("started", c_int64),  # workers; they are numbered from 1
            ("growing", c_int32),
            ("caller_core", c_int32),  # of the latest call
        ],
        [("workers", Worker * (FIRST_OF_TEAM + MOST_THREADS))],
        [("jobs", Job * SLOTS)],
    )


def emit(module: Module) -> None:
    _emit_wake(module.function(WAKE, I1, [PTR, I64, I64, I64]))
    _emit_run(module.function(_RUN, VOID, [PTR, I64, I64, I64]))
    _emit_help(module.function(HELP, VOID, [PTR, I64, I64]))
    fn = module.function(RUN_OWN, VOID, [PTR, I64, I64])
    fn.call(_RUN, VOID, [*fn.parameters, fn.parameters[2]])
    with fn.when(Record(Job, fn.parameters[0])["depth"] > 1):
        fn.call(HELP, VOID, fn.parameters)


def job_in(slot: Reg) -> Record:
    return Record(Job, Record.single(Pool, slot.fn).at("jobs")).after(slot)


def worker(number: Reg) -> Record:
    return Record(Worker, Record.single(Pool, number.fn).at("workers")).after(number)


def lane_of(job: Record, k: Reg) -> Record:
    return Record(Lane, job.at("lanes")).after(k)


def lane_count(ticket: Reg) -> Reg:
    return ticket & (1 << COUNT_BITS) - 1


def callers(fn: Function) -> Reg:
    """How many threads that are not workers are inside kernels."""
    pool = Record.single(Pool, fn)
    return pool.observe("calls").intrinsic("smax", pool.observe("taken").intrinsic("ctpop"))


def has_core(job: Record, k: Reg) -> Reg:
    """Whether lane k's thread should work on a job. The last workers make way for other callers.

    A short job has no more lanes than there were free cores, so it need not be asked again.
    """
    fn = k.fn
    answer = Variable(fn.const(I1, True))
    with fn.when((job["depth"] > 1) & k.ne(0), likely=False):
        answer.value = job["first"] + k + callers(fn) <= job["cores"]
    return answer.value


def _emit_wake(fn: Function) -> None:
    job, (ticket, own, count) = Record(Job, fn.parameters[0]), fn.parameters[1:]
    start, woke = own * FAN_OUT + 1, Variable(fn.const(I1, False))
    with fn.loop(start, (start + count).intrinsic("smin", lane_count(ticket))) as k:
        # A thread that comes late may see the `first` of a later job, and wake one in vain.
        other = worker(job["first"] + k)
        with fn.when(other.observe("asleep").ne(0), likely=False), fn.when(has_core(job, k)):
            other.update("waker_core", "xchg", system_of(fn).current_core(fn))
            other.update("asleep", "xchg", 0)
            system_of(fn).wake(other.at("asleep"))
            woke.value = fn.const(I1, True)
    fn.ret(woke.value)


def _emit_run(fn: Function) -> None:
    job, (ticket, own, k) = Record(Job, fn.parameters[0]), fn.parameters[1:]
    lane, depth = lane_of(job, k), job["depth"]

    def run(number: Reg) -> None:
        arguments = [x.convert("trunc", I32) for x in (number, lane_count(ticket) * depth)]
        with floats.under_mode(job["mode"]):
            status = fn.call(job["task"], I32, [*arguments, job["closure"]])
        with fn.when(status.ne(0), likely=False):
            job.update("status", "umax", status)

    # A late thread may see the depth of a later job, but then finds every task claimed.
    with fn.when(depth.eq(1), likely=True):
        return_if(lane.update("claim", "max", ticket) >= ticket)
        run(k)
        lane.update("done", "xchg", ticket)
        fn.ret()
    start = ticket - depth
    lane.update("claim", "max", start)
    lane.update("done", "max", start)
    with fn.repeat():
        claim = lane.observe("claim")
        return_if((claim >= ticket) | ~has_core(job, own))
        with fn.when(lane.replace("claim", claim, claim + 1)):
            fn.call(WAKE, I1, [job.pointer, ticket, own, own.like(FAN_OUT)])  # a core may be free
            run(k * depth + claim - start)
            lane.update("done", "add", 1)


def _emit_help(fn: Function) -> None:
    """Each thread goes down from its own lane. So the caller starts with the last to wake."""
    job, (ticket, own) = Record(Job, fn.parameters[0]), fn.parameters[1:]
    with fn.loop(1, lane_count(ticket)) as step:
        k = own - step + (own < step).select(lane_count(ticket), 0)
        with fn.when(lane_of(job, k).observe("claim") < ticket):
            fn.call(_RUN, VOID, [job.pointer, ticket, own, k])
