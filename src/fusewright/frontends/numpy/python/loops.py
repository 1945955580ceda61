"""Turns a Python loop into a `Loop`, or else decides to unroll it.

The body is read with parameters for the variables that it assigns. If a round leaves one of them
with a wider type than it had, as when a sum starts as the int 0, the body is read again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusewright.frontends.numpy.graph_breaks import GraphBreak, NothingToCompile, NotUniform
from fusewright.frontends.numpy.lazy import Arraylike, is_lazy
from fusewright.frontends.numpy.python import flags, merging
from fusewright.frontends.numpy.python.branches import (
    EXIT,
    Outcome,
    fork,
    is_outer,
    restore,
    snapshot,
)
from fusewright.frontends.numpy.python.values import (
    DEAD,
    KEPT,
    LOST,
    NULL,
    Cursor,
    Frame,
    NativeLoop,
)
from fusewright.frontends.numpy.scopes import Scope
from fusewright.frontends.numpy.sizes import moves
from fusewright.graph.control import Block, counter, loop, substituted
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Bounded, Size, estimate
from fusewright.graph.nodes import Input, Node, constant, parameter
from fusewright.operators.arithmetic import equal

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

_ALWAYS_UNROLLED = 4  # rounds of an innermost loop, as over colours or coordinates
_MOST_UNROLLED = 32
_MOST_READINGS = 8
_LONGEST_ROTATION = 4
_TYPICAL_ROUNDS = 64


def arrive(reader: Interpreter, frame: Frame) -> Outcome | None:
    """At the first step of a loop. None says to read the next round as straight-line code."""
    header, cfg = frame.at, frame.cfg
    body, is_for = cfg.loops[header], cfg.steps[header].operation.kind == "next"
    if frame.previous not in body:
        frame.rounds[header] = 0
    elif header not in frame.rounds:
        raise NothingToCompile("the loop is Python's")  # the region has started inside it
    cursor = frame.stack[-1] if is_for and frame.stack else None
    count = cursor.length() - cursor.position if type(cursor) is Cursor else None
    is_uniform = not is_for or (
        type(cursor) is Cursor and cursor.is_uniform and not cursor.is_unrolled
    )
    done = frame.rounds[header]
    if is_uniform and done < 2 and not _is_unrolled(reader, frame, count):
        state, scope = snapshot(frame), reader.trace.scope
        try:
            _require_interruptible(reader, frame)
            finish = _Reading(reader, frame, cursor, count).compile()
        except GraphBreak as graph_break:
            restore(frame, state)
            reader.trace.scope = scope
            if frame.real_cells is not None and frame.previous < 0 and not is_for:
                del frame.rounds[header]
                graph_break.detached()
                return None  # the region starts with this round, so it can do that one
            if not isinstance(graph_break, NotUniform) or (count is not None and moves(count)):
                raise
            if done and not _may_unroll(reader, count, done):
                raise
            reader.unrolling = graph_break.detached()
        else:
            return finish()
    elif is_uniform and done >= 2 and not _may_unroll(reader, count, done):
        raise reader.unrolling
    frame.rounds[header] += 1
    return None


def _is_unrolled(reader: Interpreter, frame: Frame, count: Size | None) -> bool:
    cfg = frame.cfg
    body = cfg.loops[frame.at]
    if not frame.combine and any(cfg.steps[at].operation.kind == "yield" for at in body):
        return True
    if count is None or reader.options.unrolls:
        return count is not None and isinstance(count, int)
    is_innermost = not any(header in body for header in cfg.loops if header != frame.at)
    if isinstance(count, int):
        return count <= (_ALWAYS_UNROLLED if is_innermost else 1)
    return reader.trace.sizes.decide(1, count) is False


def _may_unroll(reader: Interpreter, count: Size | None, done: int) -> bool:
    if reader.options.strict:
        return True
    return (count is None or isinstance(count, int)) and done + (count or 0) <= _MOST_UNROLLED


def _require_interruptible(reader: Interpreter, frame: Frame) -> None:
    """Ctrl-C ends a kernel with no results, so nothing may be waiting to see them."""
    for caller in reader.frames:
        cfg = caller.cfg
        handler = cfg.try_around(frame.at if caller is frame else caller.previous)
        if caller.real_cells is None:
            is_seen = handler is not None
        else:
            enclosing = sum(caller.at in body for body in cfg.loops.values())
            is_outermost = handler is not None and caller is frame and enclosing == 1
            is_seen = is_outermost or handler != cfg.try_around(reader.start)
        if is_seen:
            raise NothingToCompile("a `try` statement may need the variables of an unfinished loop")
    if reader.heap.effects:
        raise NothingToCompile("an object is changed before the loop")


def end_round(frame: Frame) -> Outcome:
    native, cfg = frame.loop, frame.cfg
    assert native is not None
    iterators = frame.stack[native.depth :]
    if len(frame.stack) < native.depth or not all(
        type(x) is Cursor or x is DEAD for x in iterators
    ):
        raise GraphBreak("a loop ends in the middle of an expression")
    del frame.stack[native.depth :]
    for name in cfg.assigned_in(native.header):
        if not cfg.is_live(name, frame.at):
            frame.variables[name] = DEAD
    frame.variables[EXIT] = 0 if frame.at == native.header else frame.at
    if frame.at != native.header:
        native.exits[frame.at] = len(iterators)
    return Outcome.ENDED_ROUND


class _Reading:
    """`period` rounds of the program make one of the loop, if they swap their arrays."""

    def __init__(self, reader: Interpreter, frame: Frame, cursor: Any, count: Size | None) -> None:
        self.reader, self.trace, self.frame = reader, reader.trace, frame
        self.cursor, self.count, self.period = cursor, count, 1
        self.header, self.outer, cfg = frame.at, reader.trace.scope, frame.cfg
        self.surely_runs = count is None or bool(self.trace.sizes.decide(1, count))
        self.initial = {
            name: reader.variable(frame, name) if cfg.is_live(name, frame.at) else DEAD
            for name in cfg.assigned_in(frame.at)
        } | {EXIT: DEAD}
        frame.variables |= self.initial
        self.start, references = snapshot(frame), reader.references()
        self.entering = {
            name: merging.Same(DEAD) if self._is_unbound(name) else self._type_of(value, references)
            for name, value in self.initial.items()
        }
        # An array is first assumed to stay the same one, as it does under `+=`.
        self.types: dict[str, merging.MergedType] = {
            name: merged_type
            for name, merged_type in self.entering.items()
            if type(merged_type) is merging.Scalar
        }
        self.leaving: dict[str, merging.MergedType] = {}

    def _is_unbound(self, name: str) -> bool:
        value = self.initial[name]
        return value is DEAD or (self.surely_runs and (value is NULL or value is KEPT))

    def _type_of(self, value: Any, references: Any) -> merging.MergedType:
        merged_type = merging.type_of(self.trace, value, references)
        return merging.outliving(merged_type, lambda storage: is_outer(self.outer, storage), True)

    def compile(self) -> Callable[[], Outcome]:
        """Adds the loop to the graph, and returns a function that reads on from its exits."""
        trace = self.trace
        for _ in range(_MOST_READINGS):
            work = trace.work, trace.operations
            symbol, parameters, native = self._read_body()
            if self._is_settled():
                flags.require_none_in_body(self.reader, native, trace.scope)
                self._close(symbol, parameters)
                return lambda: self._leave(native.exits)
            trace.work, trace.operations = work
        raise NotUniform("a variable's type keeps changing within a loop")

    def _read_body(self) -> tuple[Bounded, list[Input], NativeLoop]:
        trace, frame, reader = self.trace, self.frame, self.reader
        count = None if self.count is None else self.count // self.period
        symbol = counter(next(trace.symbol_numbers), count)
        rounds = _TYPICAL_ROUNDS if count is None else max(estimate(count), 1)
        facts = [count - 1] if count is not None and moves(count) else []
        trace.scope = Scope(self.outer, facts, rounds)
        restore(frame, self.start)
        native = frame.loop = NativeLoop(self.header, len(frame.stack), reader.heap.flags)
        parameters: list[Input] = []
        for name, merged_type in self.types.items():
            if not self._is_unbound(name) or merged_type == merging.Same(LOST):
                own = [parameter(*slot) for slot in merged_type.slots()]
                frame.variables[name] = self.reader.own(merged_type.build(trace, iter(own)))
                parameters += own
        for offset in range(self.period):
            frame.at = self.header
            if self.cursor is not None:
                position = self.cursor.position + symbol * self.period + offset
                frame.stack.append(self.cursor.item(position))
                frame.at += 1
            reader.run(frame, None, starts_round=self.cursor is None)
        return symbol, parameters, native

    def _is_settled(self) -> bool:
        frame, known, references = (
            self.frame,
            dict(self.types),
            self.reader.references(Outcome.ENDED_ROUND),
        )
        ending = frame.variables[EXIT]
        if not is_lazy(ending) and (ending or self.count is None):
            raise NotUniform("the loop ends in its first round, or never")
        changed = [
            name
            for name, value in self.initial.items()
            if (name in known or not merging.is_same(value, frame.variables[name]))
            and (name != EXIT or is_lazy(ending))
        ]
        if not is_lazy(ending) and self._finds_rotation([x for x in changed if x not in known]):
            return False
        for name in changed:
            self.leaving[name] = self._type_of(frame.variables[name], references)
            try:
                merged_type = known.get(name, self.entering[name])
                self.types[name] = merging.joined(self.trace, merged_type, self.leaving[name])
            except NotUniform:
                if name not in frame.cfg.weakly_live(self.header):
                    raise
                self.types[name] = merging.Same(LOST)
        # A variable that no round finds bound has no parameter in the body.
        return all(
            self.types[name] == known.get(name)
            or (self._is_unbound(name) and self.types[name] != merging.Same(LOST))
            for name in changed
        )

    def _finds_rotation(self, changed: list[str]) -> bool:
        """As in `old, new = new, old`, where each array is back in its variable after a while."""
        arrays = [name for name in changed if isinstance(self.initial[name], Arraylike)]
        names = {id(self.initial[name]): name for name in arrays}
        source = {name: names.get(id(self.frame.variables[name])) for name in arrays}
        if self.period > 1 or not arrays or set(source.values()) != set(arrays):
            return False
        places: Any = arrays
        for period in range(1, _LONGEST_ROTATION + 1):
            places = [source[name] for name in places]
            if places == arrays and self.count is not None and not moves(self.count):
                if not self.trace.sizes.at_most(period, self.count):
                    raise NotUniform("the loop is short")
                self.period = period
                return True
        return False

    def _close(self, symbol: Bounded, parameters: list[Input]) -> None:
        trace, frame, scope, outer = self.trace, self.frame, self.trace.scope, self.outer
        given, carried = iter(parameters), list[Input]()
        for name, merged_type in self.types.items():
            slots = merged_type.slots()
            if self._is_unbound(name):
                carried += [parameter(*slot) for slot in slots]
            else:
                carried += itertools.islice(given, len(slots))
        following = [
            x
            for name, merged_type in self.types.items()
            for x in merging.nodes_of(trace, merged_type, frame.variables[name])
        ]
        is_conditional = EXIT in self.types
        if is_conditional:
            carried.insert(0, parameter((), DType.bool))
            following.insert(0, equal(trace.read(frame.variables[EXIT]), 0))
        written = list(scope.written)
        block = scope.close([*following, *map(scope.read, written)], trace.origins)
        trace.scope = outer
        initial = [constant(True, DType.bool)] if is_conditional else []
        for name, merged_type in self.types.items():
            initial += merging.nodes_of(
                trace, merged_type, DEAD if self._is_unbound(name) else self.initial[name]
            )
        carried += [scope.parameters[storage] for storage in written]
        initial += map(outer.read, written)
        unchanged: dict[Node, Node] = {
            node: outer.read(storage)
            for storage, node in scope.parameters.items()
            if storage not in scope.written
        }
        outside = [*scope.outside, *unchanged.values()]
        new = {node: node for node in scope.outside} | unchanged
        results, checks = substituted(block.results, new), substituted(block.checks, new)
        trace.origins |= {
            new[x]: origin for x, origin in trace.origins.items() if x in new and x not in unchanged
        }
        made = iter(
            loop(
                symbol,
                carried,
                initial,
                Block(results, checks, trace.origins),
                outside,
                is_conditional,
            )
        )
        if is_conditional:
            next(made)
        restore(frame, self.start)
        for name, merged_type in self.types.items():
            last = (
                merging.with_originals_of(merged_type, self.leaving[name])
                if self.surely_runs
                else merged_type
            )
            frame.variables[name] = self.reader.own(last.build(trace, made))
        for storage in written:
            outer.write(storage, next(made))
        outer.checks += made

    def _leave(self, exits: dict[int, int]) -> Outcome:
        frame, cfg = self.frame, self.frame.cfg
        ending = frame.variables.pop(EXIT)
        frame.rounds.pop(self.header)
        if self.period > 1:  # the rounds that are left over
            assert self.count is not None
            frame.stack[-1].position += self.count // self.period * self.period
            frame.stack[-1].is_unrolled = True
            return Outcome.JOINED
        join: int | None = self.header
        while join is not None and join in cfg.loops[self.header]:
            join = cfg.join(join)

        def go_to(ways: list[int | None]) -> Outcome:
            if len(ways) > 1:
                taken = self.trace.scalar(equal(self.trace.read(ending), ways[0] or 0), bool)
                return fork(
                    self.reader,
                    frame,
                    taken,
                    lambda: go_on(ways[:1]),
                    lambda: go_on(ways[1:]),
                    join,
                )
            target = ways[0] or cfg.steps[self.header].target
            if ways[0] is None:
                frame.stack.pop()
            else:
                frame.stack += [DEAD] * exits[ways[0]]
            assert target is not None
            frame.previous, frame.at = self.header, target
            return Outcome.JOINED

        def go_on(ways: list[int | None]) -> Outcome:
            outcome = go_to(ways)
            return self.reader.run(frame, join) if outcome is Outcome.JOINED else outcome

        return go_to([*exits, *([] if self.cursor is None else [None])])
