"""The steps that the routes into a kernel share.

A call's frame is an array of words: the address of each buffer, that of scratch, then the sizes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusewright.llvm.builder import (
    I1,
    I8,
    I32,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Reg,
    Variable,
)
from fusewright.llvm.processor import LINE
from fusewright.runtime.native import memory, pool, python, signals, stacks
from fusewright.runtime.native.python import Array, known
from fusewright.runtime.native.records import Record, return_if
from fusewright.runtime.native.table import RESIDENT_FRAMES, Binding, Resident, Slot, Table, decode

MEASURE = "measure"  # bool (table, sizes): completes the sizes, and says whether they are valid
NEW_ARRAY = "new_array"  # array (slot, sizes, int64 *traffic): null with an exception
EXECUTE = "execute"  # bool (kernel, frame, launch, traffic): false with an exception

_SMALL_SCRATCH = 2 << 10  # bytes; it lies on the stack, since the allocator takes a lock
_HANDLER_STACK = 256 << 10  # bytes. Python checks its stack, so no handler may run on a lent one.


def emit(module: Module) -> None:
    _emit_measure(module.function(MEASURE, I1, [PTR, PTR]))
    _emit_new_array(module.function(NEW_ARRAY, PTR, [PTR, PTR, PTR]))
    _emit_execute(module.function(EXECUTE, I1, [PTR, PTR, PTR, I64]))


def table_of(kernel: Reg) -> Record:
    return Record(Table, python.bytes_data(python.body(kernel).load(PTR)))


def stack_words(count: Reg) -> Reg:
    return count.fn.emit(PTR, f"alloca i64, {count}, align 16")


def sizes_in(frame: Reg, table: Record) -> Reg:
    return frame.offset(I64, table["buffers"] + 1)


def bytes_of(slot: Record, sizes: Reg, shape: Reg | None = None) -> Reg:
    """The size of a slot's array. Its dimensions go to `shape`."""
    fn, total = sizes.fn, Variable(slot["itemsize"])
    with fn.loop(0, slot["rank"].convert("zext", I64)) as axis:
        size = decode(slot["shape"].offset(I64, axis).load(I64), sizes)
        total.value = memory.saturating_product(total.value, size)
        if shape is not None:
            shape.offset(I64, axis).store(size)
    return total.value


def _emit_measure(fn: Function) -> None:
    table, sizes = Record(Table, fn.parameters[0]), fn.parameters[1]
    invalid = fn.const(I1, False)
    with fn.loop(0, table["symbols"]) as k:
        least = Record(Binding, table["bindings"]).after(k)["least"]
        return_if(sizes.offset(I64, k).load(I64) < least, invalid)
    with fn.when(table["measure"].ne(0)):
        return_if(~fn.call(table["measure"], I1, [sizes]), invalid)
    with fn.loop(0, table["conditions"]) as k:
        return_if(decode(table["nonnegative"].offset(I64, k).load(I64), sizes) < 0, invalid)
    fn.ret(fn.const(I1, True))


def _take(allocator: str, size: Reg, failure: Reg) -> Reg:
    fn = size.fn
    data = fn.call(allocator, PTR, [size])
    with fn.when(data.eq(0), likely=False):
        fn.call("PyErr_NoMemory", PTR, [])
        fn.ret(failure)
    return data


def _emit_new_array(fn: Function) -> None:
    """An array that owns a block of our allocator, and gives it back when its last view dies."""
    slot, (sizes, traffic) = Record(Slot, fn.parameters[0]), fn.parameters[1:]
    null, shape = fn.const(PTR, 0), stack_words(slot["rank"].convert("zext", I64))
    size = bytes_of(slot, sizes, shape)
    data = _take(memory.TAKE, size, null)
    dtype = python.retain(slot["dtype"])
    arguments = [known(fn, "ndarray"), dtype, slot["rank"], shape, null, data, slot["flags"], null]
    made = fn.call(python.numpy_function(fn, python.NEW_FROM_DESCR), PTR, arguments)
    with fn.when(made.eq(0), likely=False):
        fn.call(memory.GIVE, VOID, [data])
        fn.ret(null)
    array = Record(Array, made)
    array["flags"] |= python.OWNS_DATA
    array["handler"] = python.retain(known(fn, "handler"))
    fn.call("PyTraceMalloc_Track", I32, [known(fn, "trace_domain"), data, size])
    traffic.store(traffic.load(I64) + size)
    fn.ret(made)


def _emit_execute(fn: Function) -> None:
    kernel, frame, launch, traffic = fn.parameters
    table, null, failure = table_of(kernel), fn.const(PTR, 0), fn.const(I1, False)
    # One block holds the lent stack, if any, and above it the scratch memory.
    stack = stacks.bytes_to_lend(table["stack"])
    size = decode(table["scratch"], sizes_in(frame, table)) + stack
    block, thread, polls = Variable(null), Variable(null), Variable(table["polls"].ne(0))
    with fn.when(polls.value, likely=False):
        polls.value = ~stacks.lacks(table["stack"] + _HANDLER_STACK)
    is_small = size.compare("ule", _SMALL_SCRATCH)
    with fn.when(~is_small):
        block.value = _take(memory.BORROW, size, failure)
    scratch = is_small.select(fn.alloca(_SMALL_SCRATCH, LINE), block.value.offset(I8, stack))
    frame.offset(PTR, table["buffers"]).store(scratch)

    may_share = traffic >= table["shares_from"]
    with _made_resident(frame, table, may_share) as shared, pool.counting_call(may_share):
        with fn.when(traffic >= table["releases_from"]):
            thread.value = fn.call("PyEval_SaveThread", PTR, [])
        with signals.watching(polls.value, thread.value, launch) as (watched_launch, call):
            arguments = [shared, sizes_in(shared, table), watched_launch]
            status = stacks.call_on(block.value, stack, table["run"], arguments)
    with fn.when(thread.value.ne(0)):
        fn.call("PyEval_RestoreThread", VOID, [thread.value])

    with fn.when(block.value.ne(0)):
        fn.call(memory.GIVE, VOID, [block.value])
    return_if(call["interrupted"].ne(0), failure)
    with fn.when(status.ne(0), likely=False):
        number = fn.call("PyLong_FromLong", PTR, [status.convert("sext", I64)])
        return_if(number.eq(0), failure)
        python.call_method(kernel, "raise_failure", number)
        python.release(number)
        fn.ret(failure)
    fn.ret(fn.const(I1, True))


@contextmanager
def _made_resident(frame: Reg, table: Record, is_worth_it: Reg) -> Iterator[Reg]:
    """The kernel's own copy of the frame, unless another call has the copies.

    Nothing is written for a call that repeats a recent one, so workers find it in their caches.
    """
    fn, resident, chosen = frame.fn, Record(Resident, table["resident"]), Variable(frame)
    size = table["words"] * 8
    with fn.when(is_worth_it), fn.when(resident.update("taken", "xchg", 1).eq(0)):
        with fn.loop(0, RESIDENT_FRAMES) as k, fn.when(chosen.value.eq(frame)):
            recent = resident.at("frames").offset(I8, k * size)
            is_equal = fn.call("memcmp", I32, [recent, frame, size]).eq(0)
            chosen.value = is_equal.select(recent, frame)
        with fn.when(chosen.value.eq(frame), likely=False):
            oldest = resident["misses"] & RESIDENT_FRAMES - 1
            replaced = resident.at("frames").offset(I8, oldest * size)
            chosen.value = fn.call("memcpy", PTR, [replaced, frame, size])
            resident["misses"] += 1
    yield chosen.value
    with fn.when(chosen.value.ne(frame)):
        resident.unlock("taken")
