"""Writes a finished block to memory without reading its lines into the cache."""

from __future__ import annotations

from fusewright.backends.llvm.builder import I1, I8, I32, I64, PTR, VOID, Function, Module, Reg
from fusewright.schedule.machine import LINE

_FLUSH = "stream_out"


def stream_out(target: Reg, source: Reg, size: Reg) -> None:
    """Copies `size` bytes. The parts of lines at both ends go through the cache."""
    module = target.fn.module
    if _FLUSH not in module.functions:
        _define(module.function(_FLUSH, VOID, [PTR, PTR, I64]))
    target.fn.call(_FLUSH, VOID, [target, source, size])


def fence(fn: Function) -> None:
    """Streamed stores are not ordered with the one that tells other threads that we are done."""
    fn.call("llvm.x86.sse.sfence", VOID, [])


def _define(fn: Function) -> None:
    target, source, size = fn.parameters
    head = (-target.convert("ptrtoint", I64) & LINE - 1).intrinsic("smin", size)
    end = head + (size - head & -LINE)
    with fn.loop(head, end, LINE) as at:
        line = source.offset(I8, at).load(I32.times(LINE // 4), align=1)
        fn.do(f"store {line}, {target.offset(I8, at)}, align {LINE}, {Module.STREAMING}")
    for start, stop in ((fn.const(I64, 0), head), (end, size)):
        with fn.when(start < stop):
            arguments = [target.offset(I8, start), source.offset(I8, start), stop - start]
            fn.call("llvm.memcpy.p0.p0.i64", VOID, [*arguments, fn.const(I1, False)])
