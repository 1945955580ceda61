"""Emits loops, branches and bindings.

A whole nest is one function, with its small kernels inlined and its small buffers on the stack.
LLVM's function passes then keep those in registers, which is why the function is `optimised`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fusewright.fuse.memory import ALIGNMENT
from fusewright.graph.index import Bounded, Size, leaves_of
from fusewright.kernel.ir import BindStep, Buffer, IfStep, LoopStep, Nest
from fusewright.llvm.builder import I1, I8, I32, I64, Reg, Variable
from fusewright.runtime.abi import POLL
from fusewright.targets.cpu.codegen.scopes import Scope
from fusewright.targets.cpu.codegen.steps import Share, buffers_of
from fusewright.targets.cpu.schedule.scheduled import NestSchedule, ScheduledProgram

_POLL_NS = 500_000
_FIRST_POINTER = 3  # among the parameters of a step's function


def enter_nest(scope: Scope, schedule: NestSchedule, buffers: Sequence[Buffer]) -> Scope:
    """Starts the function of a nest, whose parameters hold `buffers`."""
    fn = scope.fn
    if not schedule.is_ours:  # the scheduler's own nests carry no scalars, and mostly make calls
        fn.module.optimised.add(fn.name)
    fn.attributes += ' "no-builtins"'  # or LLVM would turn loops into calls of the C library
    for k, buffer in enumerate(buffers, _FIRST_POINTER):
        is_sized = isinstance(buffer.nbytes, int) and buffer.nbytes > 0
        fn.parameter_attributes[k] = "noalias" + f" dereferenceable({buffer.nbytes})" * is_sized
    fn.parameter_attributes[_FIRST_POINTER - 1] = "noalias"
    budget = fn.alloca(8)
    budget.store(fn.const(I64, _POLL_NS))
    return replace(scope, budget=budget)


def emit_nest(
    scope: Scope,
    nest: Nest,
    schedule: NestSchedule,
    share: Share,
    emit_body: Callable[[Scope, ScheduledProgram], None],
    polls: bool,
) -> None:
    """`share` is the range of a shared loop's blocks to run. None is all of them."""
    fn, frame = scope.fn, scope.pointer(schedule.scratch)
    if schedule.is_shared:
        scope = replace(scope, launch=None)
    if share:
        frame = frame.offset(I8, share[0] * scope.index(schedule.frame))

    def run(number: int, values: dict[Bounded, Reg]) -> None:
        inner = replace(scope, counters={**scope.counters, **values})
        emit_body(_with_buffers(inner, nest, schedule, number, frame), schedule.bodies[number])

    if isinstance(nest, LoopStep):
        with _rounds(scope, nest, schedule, share) as counter:
            run(0, {nest.counter: counter})
            if polls and schedule.is_long:
                counted = replace(scope, counters={**scope.counters, nest.counter: counter})
                _poll(counted, schedule.round_work)
    elif isinstance(nest, IfStep):
        holds = _truth(scope, nest.condition)
        fn.branch(holds, lambda: run(0, {}), lambda: run(1, {}))
    else:
        assert isinstance(nest, BindStep)
        run(0, {symbol: _size(scope, symbol, value) for symbol, value in nest.sizes.items()})


def _with_buffers(
    scope: Scope, nest: Nest, schedule: NestSchedule, number: int, frame: Reg
) -> Scope:
    body, offsets = nest.bodies[number], schedule.arenas[number].offsets
    first = sum(len(earlier.checks) for earlier in nest.bodies[:number])
    flags = dict(zip(body.checks, map(scope.pointer, nest.checks[first:]), strict=False))
    pointers = dict(scope.pointers)
    for step in body.steps:
        # The checks of inner nests are only ever set, so they can be the top level's own.
        pointers |= {check: flags[check] for check in step.checks} if isinstance(step, Nest) else {}
        for buffer in buffers_of(step):
            if buffer in pointers:
                continue
            if buffer in offsets:
                pointers[buffer] = frame.offset(I8, scope.index(offsets[buffer]))
            else:
                assert isinstance(buffer.nbytes, int)
                alignment = ALIGNMENT if buffer.nbytes > 8 else 8
                pointers[buffer] = scope.fn.alloca(buffer.nbytes, alignment)
    return replace(scope, pointers=pointers, flags=flags)


def _truth(scope: Scope, condition: Buffer | Size) -> Reg:
    if isinstance(condition, Buffer):
        return scope.pointer(condition).load(I8).ne(0)
    return scope.index(condition) > 0


def _size(scope: Scope, symbol: Bounded, value: Buffer | Size) -> Reg:
    if not isinstance(value, Buffer):
        return scope.index(value)
    size = scope.pointer(value).load(I64)
    size = size if symbol.most is None else size.intrinsic("smin", scope.index(symbol.most))
    return size.intrinsic("smax", symbol.least)


@contextmanager
def _rounds(scope: Scope, loop: LoopStep, schedule: NestSchedule, share: Share) -> Iterator[Reg]:
    fn, most = scope.fn, loop.counter.most
    count = None if most is None else scope.index(most + 1)
    if loop.condition is not None:
        with _while(scope, loop.condition, count) as counter:
            yield counter
        return
    assert count is not None
    if share is None:
        with fn.loop(0, count) as counter:
            yield counter
        return
    blocks = scope.index(schedule.blocks).intrinsic("smax", 1)
    count = count.intrinsic("smax", 0)
    with fn.loop(*((end * count).binary("udiv", blocks) for end in share)) as turn:
        if loop.counter in leaves_of(schedule.round_work) and not schedule.is_ours:
            # Rounds that grow or shrink are taken from both ends, which evens out the shares.
            yield (turn & 1).eq(0).select(turn >> 1, count - 1 - (turn >> 1))
        else:
            yield turn


@contextmanager
def _while(scope: Scope, condition: Buffer, count: Reg | None) -> Iterator[Reg]:
    fn = scope.fn
    counter = Variable(fn.const(I64, 0))

    def goes_on() -> Reg:
        is_left = fn.const(I1, True) if count is None else counter.value < count
        return is_left & _truth(scope, condition)

    with fn.when(goes_on()), fn.repeat() as again:
        position = counter.value
        yield position
        counter.value = position.binary("add nsw", 1)
        again.value = goes_on()
    fn.variables.remove(counter)


def _poll(scope: Scope, work: Size) -> None:
    fn, budget = scope.fn, scope.budget
    assert budget is not None
    left = budget.load(I64) - scope.index(work).intrinsic("smax", 1)
    budget.store(left)
    with fn.when(left < 0, likely=False):
        budget.store(fn.const(I64, _POLL_NS))
        with fn.when(fn.call(POLL, I32, []).ne(0), likely=False):
            fn.ret()
