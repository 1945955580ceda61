"""`abi.POLL`, by which a long call lets Python's signal handlers run.

Only the main thread runs handlers, so only its calls are watched. While a thread works for a
watched call, its own word points to the `_Call`. On all threads but the caller it is one more.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int32, c_int64, c_void_p

from fusewright.llvm.builder import I32, I64, PTR, VOID, Function, Module, Reg, Variable
from fusewright.llvm.processor import LINE
from fusewright.runtime.abi import POLL
from fusewright.runtime.native.records import Record, return_if
from fusewright.runtime.native.system import system_of

_LAUNCH, _TASK = "watched_launch", "watched_task"
_PERIOD_NS = 20_000_000
# A busy Python thread keeps the GIL for 5 ms. Checks then come seldom enough to cost 2%.
_PERIOD_OVER_WAIT, _LONGEST_PERIOD_NS = 50, 250_000_000


class Signals(ctypes.Structure):
    _fields_ = (
        ("key", c_int32),  # of each thread's own word
        ("main_thread", c_int32),  # the low bits of its identifier, which is all that Windows has
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("thread_state", c_void_p),
        ("launch", c_void_p),
        ("due", c_int64),  # the time of the next check; 0 until the first poll
        ("interrupted", c_int32),
    )


class _Job(ctypes.Structure):
    _fields_ = (("task", c_void_p), ("closure", c_void_p), ("call", c_int64))


def emit(module: Module) -> None:
    _emit_poll(module.function(POLL, I32, [], "protected"))
    _emit_launch(module.function(_LAUNCH, I32, [PTR, PTR, I32]))
    _emit_task(module.function(_TASK, I32, [I32, I32, PTR]))


@contextmanager
def watching(wanted: Reg, thread_state: Reg, launch: Reg) -> Iterator[tuple[Reg, Record]]:
    """Goes around a kernel that runs without the GIL. Gives its launch, and the `_Call`."""
    fn, chosen = wanted.fn, Variable(launch)
    call = Record(_Call, fn.alloca(LINE, LINE))
    call["interrupted"] = 0
    with fn.when(wanted, likely=False):
        thread = fn.call("PyThread_get_thread_ident", I32, [])
        with fn.when(thread.eq(Record.single(Signals, fn)["main_thread"])):
            call["thread_state"], call["launch"], call["due"] = thread_state, launch, 0
            _set_word(call.pointer.convert("ptrtoint", I64))
            chosen.value = fn.symbol(_LAUNCH)
    yield chosen.value, call
    with fn.when(chosen.value.ne(launch), likely=False):
        _set_word(fn.const(I64, 0))


def _word(fn: Function) -> Reg:
    return system_of(fn).thread_value(Record.single(Signals, fn)["key"])


def _set_word(word: Reg) -> None:
    system_of(word.fn).set_thread_value(Record.single(Signals, word.fn)["key"], word)


def _call_at(word: Reg) -> Record:
    return Record(_Call, (word & ~1).convert("inttoptr", PTR))


def _emit_poll(fn: Function) -> None:
    word = _word(fn)
    return_if(word.eq(0), fn.const(I32, 0))
    call = _call_at(word)
    interrupted = call.observe("interrupted")
    return_if(interrupted.ne(0) | (word & 1).ne(0), interrupted)
    now = system_of(fn).nanoseconds(fn)
    with fn.when(call["due"].eq(0), likely=False):
        call["due"] = now + _PERIOD_NS
    return_if(now < call["due"], interrupted)

    _set_word(word.like(0))  # a handler may call kernels of its own
    fn.call("PyEval_RestoreThread", VOID, [call["thread_state"]])
    waited = system_of(fn).nanoseconds(fn) - now
    has_raised = fn.call("PyErr_CheckSignals", I32, []).ne(0).convert("zext", I32)
    fn.call("PyEval_SaveThread", PTR, [])
    _set_word(word)
    period = (waited * _PERIOD_OVER_WAIT).intrinsic("smin", _LONGEST_PERIOD_NS)
    call["due"] = system_of(fn).nanoseconds(fn) + period.intrinsic("smax", _PERIOD_NS)
    call.update("interrupted", "xchg", has_raised)
    fn.ret(has_raised)


def _emit_launch(fn: Function) -> None:
    task, closure, wanted = fn.parameters
    job, word = Record(_Job, fn.alloca(LINE, LINE)), _word(fn)
    job["task"], job["closure"], job["call"] = task, closure, word | 1
    fn.ret(fn.call(_call_at(word)["launch"], I32, [fn.symbol(_TASK), job.pointer, wanted]))


def _emit_task(fn: Function) -> None:
    k, count, job = *fn.parameters[:2], Record(_Job, fn.parameters[2])
    own = _word(fn)
    _set_word(own.ne(0).select(own, job["call"]))
    status = fn.call(job["task"], I32, [k, count, job["closure"]])
    _set_word(own)
    fn.ret(status)
