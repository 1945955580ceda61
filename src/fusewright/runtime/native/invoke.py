"""Checks a call's arrays against a kernel's table, makes its results and runs it.

    PyObject *invoke(PyObject *kernel, PyObject **inputs, int64 count, PyObject *out)

It returns the results, or None if the arguments do not fit as they are, or null with an exception.
"""

from __future__ import annotations

import ctypes

from fusewright.llvm.builder import (
    I1,
    I8,
    I32,
    I64,
    PTR,
    Function,
    Module,
    Reg,
    Variable,
)
from fusewright.runtime.native import overlap, pool, python, steps
from fusewright.runtime.native.python import Array, known
from fusewright.runtime.native.records import Record, return_if
from fusewright.runtime.native.table import Binding, Slot, decode

INVOKE = "invoke"


def emit(module: Module) -> None:
    _Invocation(module.function(INVOKE, PTR, [PTR, PTR, I64, PTR])).emit()
    overlap.emit(module)


class _Invocation:
    def __init__(self, fn: Function) -> None:
        self.fn = fn
        self.kernel, self.inputs, self.count, self.out = fn.parameters
        self.none, self.ndarray = known(fn, "none"), known(fn, "ndarray")
        self.table = table = steps.table_of(self.kernel)
        self.slots, self.results = Record(Slot, table["slots"]), table["results"]
        self.buffers = steps.stack_words(table["words"])
        self.sizes = steps.sizes_in(self.buffers, table)
        span_words = ctypes.sizeof(overlap.Span) // 8
        self.spans = Record(overlap.Span, steps.stack_words(table["buffers"] * span_words))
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
        ran = fn.call(steps.EXECUTE, I1, [self.kernel, self.buffers, launch, traffic])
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
        self._require(self.fn.call(steps.MEASURE, I1, [self.table.pointer, self.sizes]))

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
                value.value = fn.call(
                    steps.NEW_ARRAY, PTR, [slot.pointer, self.sizes, self.traffic]
                )
                self._abandon_if(value.value.eq(0), results)
                self.buffers.offset(PTR, buffer.value).store(Record(Array, value.value)["data"])
            python.tuple_items(results).offset(PTR, k).store(value.value)
            buffer.value += (echo < 0).convert("zext", I64)
        return results
