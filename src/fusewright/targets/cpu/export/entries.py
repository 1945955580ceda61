"""The functions that an exported library shows. `header` declares and explains them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_void_p

from fusewright.graph.index import Atom, Size, volume
from fusewright.graph.signature import Port, Signature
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
from fusewright.llvm.indices import emit_index
from fusewright.llvm.objects import compile_module
from fusewright.llvm.processor import LINE
from fusewright.runtime.abi import MEASURE, RUN
from fusewright.runtime.binary import Binary
from fusewright.runtime.native.records import Record, c_string, return_if
from fusewright.runtime.native.table import WORTH_WAKING_NS
from fusewright.targets.cpu.export import threads
from fusewright.targets.cpu.export.features import can_run, plainest
from fusewright.targets.cpu.export.interface import Interface
from fusewright.targets.cpu.export.loading import emit_loader, mapped_weights
from fusewright.targets.cpu.export.statuses import Status
from fusewright.targets.manifest import identifier

_STACK_BYTES = 16 << 10  # no more scratch lies on the stack, which `Binary.stack` has room for
_MOST_BYTES = 1 << 56  # more than any address space


class _Host(ctypes.Structure):
    """What MindSpore gives its kernels."""

    _fields_ = (("launch", c_void_p), ("malloc", c_void_p), ("free", c_void_p))


def entries_object(interface: Interface) -> bytes:
    """It runs on any processor, so that it can turn away one that the kernel does not run on."""
    processor, name = plainest(interface.binary.processor), interface.function
    module = Module(processor.features)
    if weights := interface.weights:
        emit_loader(module, name("load"), name("unload"), interface.signature.name, weights)
    _emit_call(module.function(name("call"), I32, [PTR, PTR, PTR], "protected"), interface)
    _emit_shape(module.function(name("shape"), I32, [I32, PTR, PTR], ""), interface)
    if interface.serves_mindspore:
        mindspore = module.function(name("kernel"), VOID, [PTR], "")
        _emit_mindspore(mindspore, interface.binary, name("call"))
    return compile_module(module, processor)


def _bind(given: Reg, binary: Binary) -> tuple[dict[Atom, Reg], Reg]:
    """The symbols, and the kernel's `sizes`. Returns from the function unless it may run."""
    fn, valid = given.fn, given.fn.const(I1, True)
    return_if(~can_run(fn, binary.processor), fn.const(I32, Status.BAD_PROCESSOR))
    bound: dict[Atom, Reg] = {}
    for k, symbol in enumerate(binary.symbols):
        bound[symbol] = value = given.offset(I64, k).load(I64)
        valid &= (value >= symbol.least) & (value < _MOST_BYTES)
    sizes = [size for port in binary.ports for size in port.shape if not isinstance(size, int)]
    for size in (*sizes, *(requirement.size for requirement in binary.signature.requirements)):
        valid &= emit_index(fn, size, bound) >= 0
    measured = _words(fn, list(bound.values()), spare=len(binary.measured))
    if binary.symbols:
        valid &= fn.call(MEASURE, I1, [measured])
    if valid.literal is None:
        return_if(~valid, fn.const(I32, Status.BAD_SIZES))
    return bound, measured


def _emit_shape(fn: Function, interface: Interface) -> None:
    array, given, shape = fn.parameters
    bound, _ = _bind(given, interface.binary)
    for k, port in enumerate(interface.ports):
        with fn.when(array.eq(k)):
            for axis, size in enumerate(port.shape):
                shape.offset(I64, axis).store(emit_index(fn, size, bound))
            fn.ret(array.like(len(port.shape)))
    fn.ret(array.like(Status.BAD_SIZES))


def _emit_call(fn: Function, interface: Interface) -> None:
    (arrays, given, host), binary = fn.parameters, interface.binary
    (bound, sizes), inputs = _bind(given, binary), len(interface.signature.inputs)
    pointers = [arrays.offset(PTR, k).load(PTR) for k in range(len(interface.ports))]
    if interface.weights:
        stored = mapped_weights(fn, interface.function("load"))
        pointers[inputs:inputs] = [stored.offset(I8, at) for at in interface.weights.offsets]
    buffers = _words(fn, pointers, spare=1)
    scratch = buffers.offset(PTR, len(pointers))
    needed = fn.const(I64, 0)
    if is_small := isinstance(binary.scratch, int) and binary.scratch <= _STACK_BYTES:
        scratch.store(fn.alloca(int(binary.scratch), LINE))
    else:
        needed = emit_index(fn, binary.scratch, bound)
        return_if(needed.compare("ugt", _MOST_BYTES), fn.const(I32, Status.NO_MEMORY))
    launch = _service(host, "launch", threads.LAUNCH)
    if is_small and not binary.signature.written:
        fn.ret(fn.call(RUN, I32, [buffers, sizes, launch]))
        return

    lengths = _copy_lengths(buffers, interface.signature, bound)
    total, block = Variable(needed), Variable(fn.const(PTR, 0))
    with fn.loop(0, inputs) as k:
        total.value = _whole_lines(total.value) + lengths.offset(I64, k).load(I64)
    with fn.when(total.value.ne(0)):
        block.value = fn.call(_service(host, "malloc", "malloc"), PTR, [total.value + LINE])
        return_if(block.value.eq(0), fn.const(I32, Status.NO_MEMORY))
    start = _whole_lines(block.value.convert("ptrtoint", I64)).convert("inttoptr", PTR)
    if not is_small:
        scratch.store(start)
    used = Variable(needed)
    with fn.loop(0, inputs) as k:
        slot, length = buffers.offset(PTR, k), lengths.offset(I64, k).load(I64)
        with fn.when(length.ne(0), likely=False):
            copy = start.offset(I8, _whole_lines(used.value))
            slot.store(fn.call("memcpy", PTR, [copy, slot.load(PTR), length]))
            used.value = _whole_lines(used.value) + length
    status = fn.call(RUN, I32, [buffers, sizes, launch])
    with fn.when(block.value.ne(0)):
        fn.call(_service(host, "free", "free"), VOID, [block.value])
    fn.ret(status)


def _copy_lengths(buffers: Reg, signature: Signature, bound: dict[Atom, Reg]) -> Reg:
    """For each input its bytes, if it is only read and overlaps one that is written; else 0.

    A caller may pass one parameter twice: to be read, and to be assigned to.
    """
    fn, inputs, written = buffers.fn, signature.inputs, signature.written
    sizes = _words(fn, [emit_index(fn, _bytes(port), bound) for port in inputs])
    targets = _words(fn, [fn.const(I64, k) for k in written])
    lengths = _words(fn, [], spare=len(inputs))

    def span(k: Reg) -> tuple[Reg, Reg]:
        start = buffers.offset(I64, k).load(I64)
        return start, start + sizes.offset(I64, k).load(I64)

    with fn.loop(0, len(inputs)) as k:
        start, end = span(k)
        overlaps, is_written = Variable(fn.const(I1, False)), Variable(fn.const(I1, False))
        with fn.loop(0, len(written)) as j:
            target = targets.offset(I64, j).load(I64)
            other_start, other_end = span(target)
            overlaps.value |= start.compare("ult", other_end) & other_start.compare("ult", end)
            is_written.value |= target.eq(k)
        lengths.offset(I64, k).store((overlaps.value & ~is_written.value).select(end - start, 0))
    return lengths


def _emit_mindspore(fn: Function, binary: Binary, call: str) -> None:
    """MindSpore has a slot for each result, and no way to hear of an error."""
    (slots,), signature = fn.parameters, binary.signature
    ports = enumerate((*signature.inputs, *signature.results), 1)
    arrays = [slots.offset(PTR, k).load(PTR) for k, port in ports if isinstance(port, Port)]
    host = slots.load(PTR)
    if binary.work < WORTH_WAKING_NS:  # its launch wakes every thread, however few are wanted
        host = _without_threads(Record(_Host, host))
    status = fn.call(call, I32, [_words(fn, arrays), fn.const(PTR, 0), host])
    causes: dict[int, str] = {
        Status.NO_MEMORY: "out of memory",
        Status.BAD_PROCESSOR: "it was built for another processor",
    }
    causes |= {k: failure.message for k, failure in enumerate(signature.failures, 1)}
    for k, (code, cause) in enumerate(causes.items()):
        with fn.when(status.eq(code), likely=False):
            message = f"fusewright: kernel {identifier(signature.name)}: {cause}\n"
            text, length = c_string(fn, f"cause.{k}", message), len(message.encode())
            fn.call("write", I64, [fn.const(I32, 2), text, fn.const(I64, length)])
            fn.call("abort", VOID, [])


def _without_threads(host: Record) -> Reg:
    fn = host.pointer.fn
    alone = fn.module.function("launch.alone", I32, [PTR, PTR, I32])
    task, closure, _ = alone.parameters
    alone.ret(alone.call(task, I32, [alone.const(I32, 0), alone.const(I32, 1), closure]))
    return _words(fn, [fn.symbol(alone.name), host["malloc"], host["free"]])


def _service(host: Reg, field: str, default: str) -> Reg:
    """The host's function, if there is a host and it has one."""
    fn = host.fn
    own = Variable(fn.const(PTR, 0))
    with fn.when(host.ne(0)):
        own.value = Record(_Host, host)[field]
    fn.module.declarations[default] = f"declare void @{default}()"
    return own.value.ne(0).select(own.value, fn.symbol(default))


def _words(fn: Function, values: Sequence[Reg], spare: int = 0) -> Reg:
    words = fn.alloca(8 * (len(values) + spare))
    for k, value in enumerate(values):
        words.offset(I64, k).store(value)
    return words


def _bytes(port: Port) -> Size:
    return volume(port.shape) * port.dtype.itemsize


def _whole_lines(number: Reg) -> Reg:
    return number + (LINE - 1) & -LINE
