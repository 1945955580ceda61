"""The allocator of results and scratch. It keeps freed blocks, so that their pages stay mapped.

    void *fusewright_take(int64 bytes)      aligned to 64 bytes; null if there is no memory
    void *fusewright_borrow(int64 bytes)    the same, for a block that is soon given back
    void fusewright_give(void *data)
    void fusewright_trim(void)              hands all idle blocks back

Any thread may call these. `HANDLER` names the same allocator in the form that NumPy takes.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int64, c_void_p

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
from fusewright.runtime.native.records import Record, return_if
from fusewright.runtime.native.system import spin_lock, system_of

TAKE, GIVE, TRIM = "fusewright_take", "fusewright_give", "fusewright_trim"
BORROW = "fusewright_borrow"
HANDLER = tuple(f"fusewright_{name}" for name in ("malloc", "calloc", "realloc", "free"))

_HUGE_PAGE = 2 << 20
_LARGEST_BITS = 48  # no address space is larger
_CLASSES = 8 * _LARGEST_BITS  # eight sizes for each doubling
# Blocks on huge pages start at staggered offsets, or they would all share the same cache sets.
_STAGGER, _STAGGERS = 4096 + 256, 16


class Heap(ctypes.Structure):
    _fields_ = (
        ("locked", c_int64),
        ("cap", c_int64),  # on `idle`
        ("idle", c_int64),  # bytes
        ("made", c_int64),  # blocks so far
        ("lists", c_void_p * _CLASSES),  # the latest idle block of each size class
    )


class _Header(ctypes.Structure):
    """It lies in the cache line before a block's data."""

    _fields_ = (
        ("allocation", c_void_p),
        ("capacity", c_int64),
        ("list", c_void_p),
        ("next", c_void_p),
    )


def emit(module: Module) -> None:
    _emit_take(module.function(TAKE, PTR, [I64], "protected"))
    _emit_borrow(module.function(BORROW, PTR, [I64], "protected"))
    _emit_give(module.function(GIVE, VOID, [PTR], "protected"))
    _emit_trim(module.function(TRIM, VOID, [], "protected"))
    _emit_handler(module)


def _header(data: Reg) -> Record:
    return Record(_Header, data.offset(I8, -LINE))


@contextmanager
def _locked(fn: Function) -> Iterator[Record]:
    heap = Record.single(Heap, fn)
    with spin_lock(heap, "locked"):
        yield heap


def _size_class(size: Reg) -> tuple[Reg, Reg]:
    """Its number and its capacity: the cache lines, rounded up to four significant bits."""
    fn, lines = size.fn, (size.intrinsic("smax", 1) - 1) >> 6
    shift = 60 - fn.call("llvm.ctlz.i64", I64, [lines | 15, fn.const(I1, True)])
    return shift * 8 + (lines >> shift), ((lines >> shift) + 1) << (shift + 6)


def _emit_borrow(fn: Function) -> None:
    """Any larger idle block serves, so the kernels of a model all share one for their scratch."""
    (size,) = fn.parameters
    found = Variable(size)
    with fn.when((size >= _HUGE_PAGE) & (size <= 1 << _LARGEST_BITS)):
        found.value = size.like(0)
        with _locked(fn) as heap, fn.loop(_size_class(size)[0], _CLASSES) as k:
            block = heap.at("lists").offset(PTR, k).load(PTR)
            with fn.when(block.ne(0) & found.value.eq(0)):
                found.value = _header(block)["capacity"]
        with fn.when(found.value.eq(0), likely=False):
            fn.call(TRIM, VOID, [])  # the new block replaces the smaller ones
            found.value = size
    fn.ret(fn.call(TAKE, PTR, [found.value]))


def _emit_take(fn: Function) -> None:
    (size,) = fn.parameters
    null = fn.const(PTR, 0)
    return_if(size.compare("ugt", 1 << _LARGEST_BITS), null)
    number, capacity = _size_class(size)
    with _locked(fn) as heap:
        head = heap.at("lists").offset(PTR, number)
        reused = head.load(PTR)
        with fn.when(reused.ne(0), likely=True):
            head.store(_header(reused)["next"])
            heap["idle"] -= capacity + LINE
    with fn.when(reused.ne(0), likely=True):
        fn.ret(reused)

    is_huge = capacity >= _HUGE_PAGE
    stagger = (heap.update("made", "add", 1) & _STAGGERS - 1) * _STAGGER
    offset = is_huge.select(stagger, 0) + LINE
    system, request = (
        system_of(fn),
        (offset + capacity, is_huge.select(size.like(_HUGE_PAGE), LINE)),
    )
    found = Variable(system.allocate(*request))
    with fn.when(found.value.eq(0), likely=False):
        fn.call(TRIM, VOID, [])
        found.value = system.allocate(*request)
        return_if(found.value.eq(0), null)
    allocation = found.value
    with fn.when(is_huge):
        system.prefer_huge_pages(allocation, offset + capacity)
    data = allocation.offset(I8, offset)
    header = _header(data)
    header["allocation"], header["capacity"], header["list"] = allocation, capacity, head
    fn.ret(data)


def _emit_give(fn: Function) -> None:
    (data,) = fn.parameters
    header, heap = _header(data), Record.single(Heap, fn)
    size = header["capacity"] + LINE
    with fn.when(size > heap["cap"], likely=False):
        system_of(fn).free(header["allocation"])
        fn.ret()
    # Starting afresh at the cap drops the sizes that the program has stopped using.
    with fn.when(heap.observe("idle") + size > heap["cap"], likely=False):
        fn.call(TRIM, VOID, [])
    with _locked(fn):
        header["next"] = header["list"].load(PTR)
        header["list"].store(data)
        heap["idle"] += size


def _emit_trim(fn: Function) -> None:
    with _locked(fn) as heap:
        with fn.loop(0, _CLASSES) as k:
            head = heap.at("lists").offset(PTR, k)
            block = Variable(head.load(PTR))
            head.store(fn.const(PTR, 0))
            with fn.when(block.value.ne(0)), fn.repeat() as again:
                header = _header(block.value)
                block.value = header["next"]
                system_of(fn).free(header["allocation"])
                again.value = block.value.ne(0)
        heap["idle"] = 0


def _emit_handler(module: Module) -> None:
    """The functions of a PyDataMemAllocator. Each takes a context first."""
    malloc, calloc, realloc, free = HANDLER

    fn = module.function(malloc, PTR, [PTR, I64], "")
    fn.ret(fn.call(TAKE, PTR, fn.parameters[1:]))

    fn = module.function(calloc, PTR, [PTR, I64, I64], "")
    size = saturating_product(*fn.parameters[1:])
    data = fn.call(TAKE, PTR, [size])
    return_if(data.eq(0), data)
    fn.ret(fn.call("memset", PTR, [data, fn.const(I32, 0), size]))

    fn = module.function(realloc, PTR, [PTR, PTR, I64], "")
    _, old, size = fn.parameters
    data = fn.call(TAKE, PTR, [size])
    with fn.when(data.ne(0) & old.ne(0)):
        fn.call("memcpy", PTR, [data, old, size.intrinsic("smin", _header(old)["capacity"])])
        fn.call(GIVE, VOID, [old])
    fn.ret(data)

    fn = module.function(free, VOID, [PTR, PTR, I64], "")
    with fn.when(fn.parameters[1].ne(0), likely=True):
        fn.call(GIVE, VOID, [fn.parameters[1]])


def saturating_product(a: Reg, b: Reg) -> Reg:
    """Of unsigned numbers. What overflows is more than `fusewright_take` accepts."""
    return a.fn.call("llvm.umul.fix.sat.i64", I64, [a, b, a.fn.const(I32, 0)], pure=True)
