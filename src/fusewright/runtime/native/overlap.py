"""Finds out whether an array that a call writes shares memory with any other of its arrays."""

from __future__ import annotations

import ctypes
from ctypes import c_int64

from fusewright.llvm.builder import I1, I64, PTR, Module, Reg, Variable
from fusewright.runtime.native.records import Record, return_if

OVERLAPS = "overlaps"  # bool (Span *spans, int64 count)


class Span(ctypes.Structure):
    _fields_ = (("start", c_int64), ("end", c_int64), ("is_written", c_int64))


def emit(module: Module) -> None:
    fn = module.function(OVERLAPS, I1, [PTR, I64])
    spans, count = Record(Span, fn.parameters[0]), fn.parameters[1]
    _sort(spans, count)
    reach, written_reach = Variable(count.like(0)), Variable(count.like(0))
    with fn.loop(0, count) as k:
        span = spans.after(k)
        end, is_written = span["end"], span["is_written"].ne(0)
        limit = is_written.select(reach.value, written_reach.value)
        return_if(span["start"] < limit, fn.const(I1, True))
        reach.value = reach.value.intrinsic("smax", end)
        written_reach.value = is_written.select(end, written_reach.value)
    fn.ret(fn.const(I1, False))


def _sort(spans: Record, count: Reg) -> None:
    """Shell's sort by start. For a few spans it is a plain insertion sort."""
    fn, names = count.fn, [field[0] for field in Span._fields_]
    gap = Variable(count)
    with fn.repeat() as coarse:
        gap.value = (gap.value * 3) >> 3 | 1
        gap.value = (count < 12).select(1, gap.value)
        with fn.loop(gap.value, count) as k:
            moved, hole = {name: spans.after(k)[name] for name in names}, Variable(k)
            with fn.repeat() as again:
                before = spans.after(hole.value - gap.value)
                again.value = before["start"] > moved["start"]
                with fn.when(again.value):
                    for name in names:
                        spans.after(hole.value)[name] = before[name]
                    hole.value -= gap.value
                    again.value = hole.value >= gap.value
            for name in names:
                spans.after(hole.value)[name] = moved[name]
        coarse.value = gap.value > 1
