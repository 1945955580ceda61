"""The functions through which Python calls a kernel. `Kernel` says what each does."""

from __future__ import annotations

from fusewright.llvm.builder import I1, I32, I64, PTR, Function, Module, Variable
from fusewright.runtime.native import invoke, python, steps
from fusewright.runtime.native.python import known
from fusewright.runtime.native.records import Record, return_if
from fusewright.runtime.native.table import Slot

# The type's tp_call, since `kernel(*inputs, out=out)` has built a dict already.
CALL = "kernel_call"
METHODS = ("attempt", "attempt_into", "run_addresses")  # METH_FASTCALL


def emit(module: Module) -> None:
    steps.emit(module)
    invoke.emit(module)
    _emit_call(module.function(CALL, PTR, [PTR, PTR, PTR], ""))
    emitters = _emit_attempt, _emit_attempt_into, _emit_run_addresses
    for name, emitter in zip(METHODS, emitters, strict=True):
        emitter(module.function(name, PTR, [PTR, PTR, I64], ""))


def _emit_call(fn: Function) -> None:
    kernel, arguments, keywords = fn.parameters
    none = known(fn, "none")
    out, is_plain = Variable(none), Variable(fn.const(I1, True))
    with fn.when(keywords.ne(0)):
        position, key, value = fn.alloca(8), fn.alloca(8), fn.alloca(8)
        position.store(fn.const(I64, 0))
        with fn.when(fn.call("PyDict_Next", I32, [keywords, position, key, value]).ne(0)):
            out.value = value.load(PTR)
            is_alone = fn.call("PyDict_Size", I64, [keywords]).eq(1)
            is_plain.value = key.load(PTR).eq(known(fn, "out")) & is_alone
    with fn.when(is_plain.value, likely=True):
        inputs, count = python.tuple_items(arguments), python.length(arguments)
        results = fn.call(invoke.INVOKE, PTR, [kernel, inputs, count, out.value])
        with fn.when(results.ne(none), likely=True):
            fn.ret(results)
        python.release(results)
    method = fn.call("PyObject_GetAttr", PTR, [kernel, known(fn, "call_carefully")])
    return_if(method.eq(0), method)
    results = fn.call("PyObject_Call", PTR, [method, arguments, keywords])
    python.release(method)
    fn.ret(results)


def _emit_attempt(fn: Function) -> None:
    fn.ret(fn.call(invoke.INVOKE, PTR, [*fn.parameters, known(fn, "none")]))


def _emit_attempt_into(fn: Function) -> None:
    kernel, arguments, count = fn.parameters
    with fn.when(count.eq(0), likely=False):
        fn.ret(python.retain(known(fn, "none")))
    inputs, out = arguments.offset(PTR, 1), arguments.load(PTR)
    fn.ret(fn.call(invoke.INVOKE, PTR, [kernel, inputs, count - 1, out]))


def _emit_run_addresses(fn: Function) -> None:
    kernel, arguments, count = fn.parameters
    table, null = steps.table_of(kernel), fn.const(PTR, 0)
    buffers, symbols = table["buffers"], table["symbols"]

    def answer(value: bool) -> None:
        fn.ret(fn.call("PyBool_FromLong", PTR, [fn.const(I64, value)]))

    with fn.when(count.ne(1 + buffers + symbols), likely=False):
        answer(False)
    words = steps.stack_words(1 + table["words"])  # the launch, then the frame
    frame = words.offset(I64, 1)
    sizes = steps.sizes_in(frame, table)
    with fn.loop(0, count) as k:
        number = fn.call("PyLong_AsLongLong", I64, [arguments.offset(PTR, k).load(PTR)])
        with fn.when(number.eq(-1), likely=False):
            return_if(fn.call("PyErr_Occurred", PTR, []).ne(0), null)
        is_past_scratch = (k > buffers).convert("zext", I64)
        words.offset(I64, k + is_past_scratch).store(number)
    with fn.when(~fn.call(steps.MEASURE, I1, [table.pointer, sizes]), likely=False):
        answer(False)

    traffic = Variable(fn.const(I64, 0))
    with fn.loop(0, table["inputs"] + table["results"]) as k:
        traffic.value += steps.bytes_of(Record(Slot, table["slots"]).after(k), sizes)
    run = [kernel, frame, words.load(PTR), traffic.value]
    return_if(~fn.call(steps.EXECUTE, I1, run), null)
    answer(True)
