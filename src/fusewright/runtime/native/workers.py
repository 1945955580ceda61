"""The threads of the pool. Each waits for a job with a lane for it, and sleeps if none comes."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.llvm.builder import I1, I64, PTR, VOID, Function, Module, Reg
from fusewright.runtime.native import jobs
from fusewright.runtime.native.jobs import Pool, job_in, lane_count
from fusewright.runtime.native.records import Record, pause, return_if
from fusewright.runtime.native.system import spin_lock, system_of

GROW = "pool_grow"  # void (int64 count): starts workers until there are that many, if it can
SPINS = 1024  # pauses, 20 to 50 us, before a waiting thread starts to offer its core to others
IDLE_NS = 500_000  # then a worker sleeps

_STACK = 8 << 20  # bytes for each worker; the default may be too few for a kernel
# These take a worker's number, and the last ticket that it has dealt with in each slot.
_AWAIT, _FIND = "pool_await", "pool_find"  # the slot that has work for it, or -1 from `_FIND`
_MAIN = "pool_worker"


def emit(module: Module) -> None:
    _emit_grow(module.function(GROW, VOID, [I64]))
    _emit_main(module.function(_MAIN, PTR, [PTR]))
    _emit_await(module.function(_AWAIT, I64, [I64, PTR]))
    _emit_find(module.function(_FIND, I64, [I64, PTR]))


def _emit_grow(fn: Function) -> None:
    pool = Record.single(Pool, fn)
    with spin_lock(pool, "growing"), fn.repeat() as again:
        number = pool.observe("started") + 1
        again.value = number <= fn.parameters[0]
        with fn.when(again.value):
            argument = number.convert("inttoptr", PTR)
            again.value = system_of(fn).start_thread(fn.symbol(_MAIN), argument, _STACK)
            pool.update("started", "add", again.value.convert("zext", I64))


def _is_lane(k: Reg, ticket: Reg) -> Reg:
    return (k >= 1) & (k < lane_count(ticket))


def _emit_main(fn: Function) -> None:
    number, seen = fn.parameters[0].convert("ptrtoint", I64), fn.alloca(8 * jobs.SLOTS)
    for k in range(jobs.SLOTS):
        seen.offset(I64, k).store(number.like(0))
    with fn.repeat():
        slot = fn.call(_AWAIT, I64, [number, seen])
        job = job_in(slot)
        ticket = job.observe("ticket")
        own = number - job["first"]
        with fn.when(_is_lane(own, ticket), likely=True):
            take_part(job, ticket, own)
            with fn.when(jobs.has_core(job, own), likely=True):  # or else it may come back
                seen.offset(I64, slot).store(ticket)


def _emit_find(fn: Function) -> None:
    number, seen = fn.parameters

    def try_slot(slot: Reg) -> None:
        job = job_in(slot)
        ticket = job.observe("ticket")
        own = number - job["first"]
        with fn.when(ticket.ne(seen.offset(I64, slot).load(I64)) & _is_lane(own, ticket)):
            return_if(jobs.has_core(job, own), slot)

    # With a single caller, a waiting worker reads only one cache line.
    try_slot(number.like(0))
    later = job_in(number.like(0)).observe("later_slots").convert("zext", I64)
    return_if(later.eq(0), number.like(-1))
    with fn.loop(1, jobs.SLOTS) as slot, fn.when((later >> slot & 1).ne(0)):
        try_slot(slot)
    fn.ret(number.like(-1))


def _emit_await(fn: Function) -> None:
    (number, seen), job = fn.parameters, job_in(fn.const(I64, 0))

    def find() -> tuple[Reg, Reg]:
        slot = fn.call(_FIND, I64, fn.parameters)
        return slot >= 0, slot

    def relieve() -> None:
        """If the last job is still not over, another worker may have lost its core."""
        ticket = seen.load(I64)
        is_open = (Record.single(Pool, fn).observe("taken") & 1).ne(0)
        with fn.when(is_open & _is_lane(number, ticket)):
            fn.call(jobs.HELP, VOID, [job.pointer, ticket, number])

    wait(jobs.worker(number), find, relieve)


def take_part(job: Record, ticket: Reg, own: Reg) -> None:
    own.fn.call(jobs.WAKE, I1, [job.pointer, ticket, own, own.like(jobs.FAN_OUT)])
    own.fn.call(jobs.RUN_OWN, VOID, [job.pointer, ticket, own])


def wait(
    worker: Record, find: Callable[[], tuple[Reg, Reg]], idle: Callable[[], None] = lambda: None
) -> None:
    """Spins, yields and then sleeps. `find` says whether there is work, and what to return."""
    fn = worker.pointer.fn
    system = system_of(fn)

    def look() -> None:
        is_found, found = find()
        with fn.when(is_found):
            fn.ret(found)

    with fn.repeat():
        with fn.loop(0, SPINS):
            look()
            pause(fn)
        idle()
        deadline = system.nanoseconds(fn) + IDLE_NS
        with fn.repeat() as again:
            system.yield_core(fn)
            look()
            again.value = system.nanoseconds(fn) < deadline
        # Either this thread sees the new job, or the one that wakes it sees `asleep`.
        worker.update("asleep", "xchg", 1)
        with fn.when(~find()[0]):
            system.sleep_while_set(worker.at("asleep"))
            system.leave_core(worker.observe("waker_core"))
        worker.update("asleep", "xchg", 0)
