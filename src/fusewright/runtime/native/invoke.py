"""Checks a call's arrays against a kernel's table, makes its results and runs it.

    PyObject *invoke(PyObject *kernel, PyObject **inputs, int64 count, PyObject *out)

It returns the results, or None if the arguments do not fit as they are, or null with an exception.
"""

from __future__ import annotations

import ctypes

from fusewright.backends.llvm.builder import (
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
from fusewright.runtime.native import memory, overlap, pool, python
from fusewright.runtime.native.python import Array, known
from fusewright.runtime.native.records import Record, return_if
from fusewright.runtime.native.table import Binding, Slot, Table, decode

INVOKE = "invoke"
MEASURE = "measure"  # bool (Table *, int64 *sizes): completes the sizes, and says if they are valid
EXECUTE = "execute"  # bool (kernel, buffers, sizes, launch, bytes): false with an exception
_NEW_ARRAY = "new_array"


def emit(module: Module) -> None:
    _Invocation(module.function(INVOKE, PTR, [PTR, PTR, I64, PTR])).emit()
    _emit_measure(module.function(MEASURE, I1, [PTR, PTR]))
    _emit_execute(module.function(EXECUTE, I1, [PTR, PTR, PTR, PTR, I64]))
    _emit_new_array(module.function(_NEW_ARRAY, PTR, [PTR, PTR, PTR]))
    overlap.emit(module)


def table_of(kernel: Reg) -> Record:
    return Record(Table, python.bytes_data(python.body(kernel).load(PTR)))


def stack_words(count: Reg) -> Reg:
    return count.fn.emit(PTR, f"alloca i64, {count}, align 16")


def new_sizes(table: Record) -> Reg:
    return stack_words(table["sizes"] + 1)  # `decode` always reads a place


def bytes_of(slot: Record, sizes: Reg, shape: Reg | None = None) -> Reg:
    """The size of a slot's array. Its dimensions go to `shape`."""
    fn, total = sizes.fn, Variable(slot["itemsize"])
    with fn.loop(0, slot["rank"].convert("zext", I64)) as axis:
        size = decode(slot["shape"].offset(I64, axis).load(I64), sizes)
        total.value = memory.saturating_product(total.value, size)
        if shape is not None:
            shape.offset(I64, axis).store(size)
    return total.value


class _Invocation:
    def __init__(self, fn: Function) -> None:
        self.fn = fn
        self.kernel, self.inputs, self.count, self.out = fn.parameters
        self.none, self.ndarray = known(fn, "none"), known(fn, "ndarray")
        self.table = table = table_of(self.kernel)
        self.slots, self.results = Record(Slot, table["slots"]), table["results"]
        self.sizes = new_sizes(table)
        self.buffers = stack_words(table["buffers"] + 1)
        span_words = ctypes.sizeof(overlap.Span) // 8
        self.spans = Record(overlap.Span, stack_words(table["buffers"] * span_words))
        self.span_count = Variable(fn.const(I64, 0))
        self.flags = Variable(fn.const(I32, 0))  # all that were asked of any given array
        self.traffic = fn.alloca(8)  # the bytes of all arrays

    def emit(self) -> None:
        fn = self.fn
        self.traffic.store(fn.const(I64, 0))
        self._require(self.count.eq(self.table["inputs"]))
        with fn.when((self.table["symbols"] | self.table["conditions"]).ne(0)):
            self._bind_symbols()
        with fn.loop(0, self.count) as k:
            self._accept_input(k)
        given, is_complete = self._accept_out()
        with fn.when((self.flags.value & python.WRITEABLE).ne(0)):
            spans = [self.spans.pointer, self.span_count.value]
            self._require(~fn.call(overlap.OVERLAPS, I1, spans))

        results = Variable(self.out)
        with fn.when(is_complete):
            python.retain(self.out)
        with fn.when(~is_complete):
            results.value = self._gather_results(given)
        traffic = self.traffic.load(I64)
        is_brief = traffic < self.table["wakes_from"]
        launch = is_brief.select(fn.symbol(pool.LAUNCH_BRIEF), fn.symbol(pool.LAUNCH))
        ran = fn.call(EXECUTE, I1, [self.kernel, self.buffers, self.sizes, launch, traffic])
        self._abandon_if(~ran, results.value)
        fn.ret(results.value)

    def _require(self, condition: Reg) -> None:
        with self.fn.when(~condition, likely=False):
            self.fn.ret(python.retain(self.none))

    def _abandon_if(self, has_raised: Reg, results: Reg) -> None:
        with self.fn.when(has_raised, likely=False):
            python.release(results)
            self.fn.ret(self.fn.const(PTR, 0))

    def _input(self, k: Reg) -> Reg:
        return self.inputs.offset(PTR, k).load(PTR)

    def _bind_symbols(self) -> None:
        with self.fn.loop(0, self.table["symbols"]) as k:
            binding = Record(Binding, self.table["bindings"]).after(k)
            array, axis = Record(Array, self._input(binding["input"])), binding["axis"]
            self._require(python.type_of(array.pointer).eq(self.ndarray))
            self._require(axis < array["rank"].convert("zext", I64))
            self.sizes.offset(I64, k).store(array["shape"].offset(I64, axis).load(I64))
        self._require(self.fn.call(MEASURE, I1, [self.table.pointer, self.sizes]))

    def _accept_input(self, k: Reg) -> None:
        value, slot = self._input(k), self.slots.after(k)
        type = python.type_of(value)
        with self.fn.when(type.eq(self.ndarray), likely=True):
            self._accept_array(value, slot, k)
        with self.fn.when(type.ne(self.ndarray), likely=False):
            self._require(type.eq(slot["scalar"]) | type.eq(slot["builtin_scalar"]))
            self.buffers.offset(PTR, k).store(python.body(value))

    def _accept_array(self, value: Reg, slot: Record, buffer: Reg) -> None:
        fn, array = self.fn, Record(Array, value)
        flags, rank = slot["flags"], slot["rank"]
        self._require((array["flags"] & flags).eq(flags))
        self._require(array["rank"].eq(rank))
        total, shape, coded = Variable(slot["itemsize"]), array["shape"], slot["shape"]
        with fn.loop(0, rank.convert("zext", I64)) as axis:
            size = shape.offset(I64, axis).load(I64)
            self._require(size.eq(decode(coded.offset(I64, axis).load(I64), self.sizes)))
            total.value *= size
        dtypes = [array["dtype"], slot["dtype"]]
        with fn.when(dtypes[0].ne(dtypes[1]), likely=False):  # as after unpickling
            equivalent = python.numpy_function(fn, python.EQUIVALENT_TYPES)
            self._require(fn.call(equivalent, I8, dtypes).ne(0))

        data = array["data"]
        self.buffers.offset(PTR, buffer).store(data)
        span, start = self.spans.after(self.span_count.value), data.convert("ptrtoint", I64)
        span["start"], span["end"] = start, start + total.value
        span["is_written"] = (flags & python.WRITEABLE).convert("zext", I64)
        self.span_count.value += total.value.ne(0).convert("zext", I64)
        self.flags.value |= flags
        self.traffic.store(self.traffic.load(I64) + total.value)

    def _accept_out(self) -> tuple[Reg, Reg]:
        """The items of `out` or null, and whether `out` is the very tuple to return."""
        fn, out = self.fn, self.out
        given, is_complete = Variable(fn.const(PTR, 0)), Variable(fn.const(I1, False))
        with fn.when(out.ne(self.none)):
            type = python.type_of(out)
            given.value, is_complete.value = python.tuple_items(out), type.eq(known(fn, "tuple"))
            count = Variable(fn.const(I64, 1))
            with fn.when(type.eq(self.ndarray), likely=False):
                given.value = fn.alloca(8)
                given.value.store(out)
            with fn.when(type.ne(self.ndarray), likely=True):
                with fn.when(~is_complete.value, likely=False):
                    self._require(type.eq(known(fn, "list")))
                    given.value = python.list_items(out)
                count.value = python.length(out)
            self._require(count.value.eq(self.results))

            buffer = Variable(self.count)
            with fn.loop(0, self.results) as k:
                value, slot = given.value.offset(PTR, k).load(PTR), self.slots.after(self.count + k)
                echo = slot["echo"]
                with fn.when(echo >= 0):
                    is_complete.value &= value.eq(self._input(echo))
                with fn.when(echo < 0):
                    is_complete.value &= value.ne(self.none)
                    with fn.when(value.ne(self.none), likely=True):
                        self._require(python.type_of(value).eq(self.ndarray))
                        self._accept_array(value, slot, buffer.value)
                    buffer.value += 1
        return given.value, is_complete.value

    def _gather_results(self, given: Reg) -> Reg:
        """A new tuple of the echoes, the given arrays, and new arrays for the rest."""
        fn = self.fn
        results = fn.call("PyTuple_New", PTR, [self.results])
        return_if(results.eq(0), results)
        buffer = Variable(self.count)
        with fn.loop(0, self.results) as k:
            slot, value = self.slots.after(self.count + k), Variable(self.none)
            echo = slot["echo"]
            with fn.when(given.ne(0)):
                value.value = given.offset(PTR, k).load(PTR)
            with fn.when(echo >= 0):
                value.value = self._input(echo)
            is_missing = value.value.eq(self.none)
            with fn.when(~is_missing):
                python.retain(value.value)
            with fn.when(is_missing):
                value.value = fn.call(_NEW_ARRAY, PTR, [slot.pointer, self.sizes, self.traffic])
                self._abandon_if(value.value.eq(0), results)
                self.buffers.offset(PTR, buffer.value).store(Record(Array, value.value)["data"])
            python.tuple_items(results).offset(PTR, k).store(value.value)
            buffer.value += (echo < 0).convert("zext", I64)
        return results


def _emit_measure(fn: Function) -> None:
    table, sizes = Record(Table, fn.parameters[0]), fn.parameters[1]
    invalid = fn.const(I1, False)
    with fn.loop(0, table["symbols"]) as k:
        least = Record(Binding, table["bindings"]).after(k)["least"]
        return_if(sizes.offset(I64, k).load(I64) < least, invalid)
    with fn.when(table["measure"].ne(0)):
        fn.call(table["measure"], VOID, [sizes])
    with fn.loop(0, table["conditions"]) as k:
        return_if(decode(table["nonnegative"].offset(I64, k).load(I64), sizes) < 0, invalid)
    fn.ret(fn.const(I1, True))


def _take(size: Reg, failure: Reg) -> Reg:
    fn = size.fn
    data = fn.call(memory.TAKE, PTR, [size])
    with fn.when(data.eq(0), likely=False):
        fn.call("PyErr_NoMemory", PTR, [])
        fn.ret(failure)
    return data


def _emit_execute(fn: Function) -> None:
    kernel, buffers, sizes, launch, traffic = fn.parameters
    table, null, failure = table_of(kernel), fn.const(PTR, 0), fn.const(I1, False)
    scratch, thread, size = Variable(null), Variable(null), decode(table["scratch"], sizes)
    with fn.when(size.ne(0)):
        scratch.value = _take(size, failure)
    buffers.offset(PTR, table["buffers"]).store(scratch.value)

    with fn.when(traffic >= table["releases_from"]):
        thread.value = fn.call("PyEval_SaveThread", PTR, [])
    status = fn.call(table["run"], I32, [buffers, sizes, launch])
    with fn.when(thread.value.ne(0)):
        fn.call("PyEval_RestoreThread", VOID, [thread.value])

    with fn.when(scratch.value.ne(0)):
        fn.call(memory.GIVE, VOID, [scratch.value])
    with fn.when(status.ne(0), likely=False):
        number = fn.call("PyLong_FromLong", PTR, [status.convert("sext", I64)])
        return_if(number.eq(0), failure)
        python.call_method(kernel, "raise_failure", number)
        python.release(number)
        fn.ret(failure)
    fn.ret(fn.const(I1, True))


def _emit_new_array(fn: Function) -> None:
    """An array that owns a block of our allocator, and gives it back when its last view dies."""
    slot, (sizes, traffic) = Record(Slot, fn.parameters[0]), fn.parameters[1:]
    null, shape = fn.const(PTR, 0), stack_words(slot["rank"].convert("zext", I64))
    size = bytes_of(slot, sizes, shape)
    data = _take(size, null)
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
