"""The code with which an exported library maps its weights file.

A library takes one file only. It carries that file's header and offsets in its own code, so
nothing that it reads from a file can steer it.
"""

from __future__ import annotations

import ctypes

from fusewright.llvm.builder import I8, I32, I64, PTR, VOID, Function, Module, Reg, Variable
from fusewright.runtime.native.records import Record, c_bytes, c_string, return_if
from fusewright.targets.cpu.export.statuses import Status
from fusewright.targets.weights import HEADER, IDENTIFYING_BYTES, MAGIC, SUFFIX, Weights

# Linux's values, which are the same on both architectures.
_READ_ONLY = 0o2000000 | 0o4000  # O_CLOEXEC, and O_NONBLOCK so that a pipe cannot make it wait
_SEEK_END, _PROT_READ, _MAP_PRIVATE, _PATH_MAX = 2, 1, 2, 4096


class _Mapping(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p),)


def emit_loader(module: Module, load: str, unload: str, name: str, weights: Weights) -> None:
    _emit_check(module.function("weights.check", I32, [I32]), weights)
    _emit_load(module.function(load, I32, [PTR], "protected"), name + SUFFIX, weights)
    fn = module.function(unload, VOID, [], "")
    start = Record.single(_Mapping, fn).update("start", "xchg", 0)
    with fn.when(start.ne(0)):
        _unmap(start, weights)


def mapped_weights(fn: Function, load: str) -> Reg:
    """The start of the file, which the first call loads. Returns from the function if it cannot."""
    mapping = Record.single(_Mapping, fn)
    with fn.when(mapping.observe("start").eq(0), likely=False):
        status = fn.call(load, I32, [fn.const(PTR, 0)])
        return_if(status.ne(0), status)
    return mapping.observe("start")


def _emit_load(fn: Function, file_name: str, weights: Weights) -> None:
    path = Variable(fn.parameters[0])
    with fn.when(path.value.eq(0)):
        path.value = _beside_library(fn, file_name)
    file = fn.call("open", I32, [path.value, fn.const(I32, _READ_ONLY)])
    return_if(file < 0, fn.const(I32, Status.NO_WEIGHTS))
    status, start = fn.call("weights.check", I32, [file]), Variable(fn.const(PTR, 0))
    with fn.when(status.eq(0)):
        where = fn.const(PTR, 0), fn.const(I64, len(weights.content))
        how = fn.const(I32, _PROT_READ), fn.const(I32, _MAP_PRIVATE)
        start.value = fn.call("mmap", PTR, [*where, *how, file, fn.const(I64, 0)])
    fn.call("close", I32, [file])
    return_if(status.ne(0), status)
    return_if(start.value.convert("ptrtoint", I64).eq(-1), fn.const(I32, Status.NO_MEMORY))
    with fn.when(~_is_intact(start.value, weights), likely=False):
        _unmap(start.value, weights)
        fn.ret(fn.const(I32, Status.BAD_WEIGHTS))
    # Threads that load at once map the same bytes, and all but the first give theirs up.
    slot = Record.single(_Mapping, fn).at("start")
    pair = fn.emit(VOID, f"cmpxchg {slot}, ptr null, {start.value} seq_cst seq_cst")
    with fn.when(fn.emit(PTR, f"extractvalue {{ptr, i1}} {pair.ref}, 0").ne(0)):
        _unmap(start.value, weights)
    fn.ret(fn.const(I32, Status.OK))


def _emit_check(fn: Function, weights: Weights) -> None:
    """Gives the status for an open file's header and length."""
    (file,), found = fn.parameters, fn.alloca(HEADER.size)
    expected, damaged = c_bytes(fn, "weights.header", weights.header), Status.BAD_WEIGHTS
    count = fn.call("read", I64, [file, found, fn.const(I64, HEADER.size)])
    return_if(count.ne(HEADER.size), fn.const(I32, damaged))
    prefixes = {len(MAGIC): damaged, IDENTIFYING_BYTES: Status.OTHER_WEIGHTS, HEADER.size: damaged}
    for length, status in prefixes.items():
        order = fn.call("memcmp", I32, [found, expected, fn.const(I64, length)])
        return_if(order.ne(0), fn.const(I32, status))
    end = fn.call("lseek", I64, [file, fn.const(I64, 0), fn.const(I32, _SEEK_END)])
    fn.ret(end.eq(len(weights.content)).select(fn.const(I32, Status.OK), damaged))


def _is_intact(start: Reg, weights: Weights) -> Reg:
    fn = start.fn
    plain, running = Variable(fn.const(I64, 0)), Variable(fn.const(I64, 0))
    with fn.loop(HEADER.size, len(weights.content), 8) as at:
        plain.value += start.offset(I8, at).load(I64)
        running.value += plain.value
    return plain.value.eq(weights.sums[0]) & running.value.eq(weights.sums[1])


def _beside_library(fn: Function, file_name: str) -> Reg:
    """The path of a file in the folder from which this library was loaded."""
    name, length = c_string(fn, "weights.name", file_name), len(file_name.encode()) + 1
    info, path = fn.alloca(32), fn.alloca(_PATH_MAX + length)  # a Dl_info starts with the path
    return_if(fn.call("dladdr", I32, [name, info]).eq(0), fn.const(I32, Status.NO_WEIGHTS))
    library = info.load(PTR)
    slash = fn.call("strrchr", PTR, [library, fn.const(I32, ord("/"))])
    past_slash = slash.convert("ptrtoint", I64) - library.convert("ptrtoint", I64) + 1
    folder = slash.eq(0).select(0, past_slash.intrinsic("umin", _PATH_MAX))
    fn.call("memcpy", PTR, [path, library, folder])
    fn.call("memcpy", PTR, [path.offset(I8, folder), name, fn.const(I64, length)])
    return path


def _unmap(start: Reg, weights: Weights) -> None:
    start.fn.call("munmap", I32, [start, start.fn.const(I64, len(weights.content))])
