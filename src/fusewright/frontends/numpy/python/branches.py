"""A branch on data. Both ways are read, and what they leave is merged by an `If`."""

from __future__ import annotations

import copy
import enum
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fusewright.frontends.numpy.graph_breaks import NotUniform
from fusewright.frontends.numpy.lazy import Lazy
from fusewright.frontends.numpy.python import merging
from fusewright.frontends.numpy.python.cfg import TOTAL
from fusewright.frontends.numpy.python.values import DEAD, LOST, Cursor, Frame
from fusewright.frontends.numpy.scopes import Scope
from fusewright.frontends.numpy.storage import Storage
from fusewright.graph.control import branch
from fusewright.graph.nodes import Node

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

EXIT = ".exit"  # the variable that says how a round has ended: with 0, or with a jump to that step


class Outcome(enum.Enum):
    JOINED = enum.auto()  # at the step where it was to stop
    RETURNED = enum.auto()  # the stack holds the result
    YIELDED = enum.auto()
    ENDED_ROUND = enum.auto()


@dataclass
class _Way:
    scope: Scope
    state: Frame
    outcome: Outcome = Outcome.JOINED


def snapshot(frame: Frame) -> Frame:
    state = copy.copy(frame)
    state.variables, state.rounds = dict(frame.variables), dict(frame.rounds)
    state.stack = [copy.copy(x) if type(x) is Cursor else x for x in frame.stack]
    return state


def restore(frame: Frame, state: Frame) -> None:
    """Cells refer to the frame itself, so it keeps its identity."""
    vars(frame).update(vars(snapshot(state)))


def is_outer(scope: Scope | None, storage: Storage) -> bool:
    while scope is not None and scope is not storage.scope:
        scope = scope.parent
    return scope is not None


def fork(
    reader: Interpreter,
    frame: Frame,
    condition: Lazy,
    then: Callable[[], Outcome],
    otherwise: Callable[[], Outcome],
    join: int | None,
) -> Outcome:
    """Each callable runs its way as far as `join`."""
    trace, start = reader.trace, snapshot(frame)
    outer, test = trace.scope, trace.read(condition)
    ways = [_Way(Scope(outer, condition._facts[k]), start) for k in (1, 0)]

    def within(way: _Way, action: Callable[[], Any]) -> Any:
        trace.scope = way.scope
        restore(frame, way.state)
        try:
            return action()
        finally:
            way.state, trace.scope = snapshot(frame), outer

    for way, run in zip(ways, (then, otherwise), strict=True):
        way.outcome = within(way, run)
    for way, other in (ways, ways[::-1]):
        if way.outcome is Outcome.JOINED and other.outcome is not Outcome.JOINED:
            way.outcome = within(way, lambda: reader.run(frame, None))
    first, second = (way.state for way in ways)
    if len(first.stack) != len(second.stack):
        raise NotUniform("a branch on data leaves a loop that is unrolled")

    def prepared(way: _Way) -> tuple[dict[Any, Any], Counter[Any]]:
        for name in {**first.variables, **second.variables}:
            if merging.is_same(
                *(reader.variable(x, name, resolves=False) for x in (first, second))
            ):
                continue
            is_dead = way.outcome is Outcome.JOINED and not frame.cfg.is_live(name, frame.at)
            is_dead |= way.outcome is Outcome.RETURNED and name not in (*frame.cfg.cells, TOTAL)
            frame.variables[name] = DEAD if is_dead else reader.variable(frame, name)
            changed.append(name)
        values: dict[Any, Any] = {name: frame.variables[name] for name in changed}
        return values | dict(enumerate(frame.stack)), reader.references(way.outcome)

    changed: list[str] = []
    held = [within(way, lambda way=way: prepared(way)) for way in ways]  # type: ignore[misc]
    merged: dict[Any, merging.MergedType] = {}
    for slot, value in held[0][0].items():
        if merging.is_same(value, held[1][0][slot]):
            continue
        own = [
            within(way, lambda x=values[slot], n=counts: merging.type_of(trace, x, n))  # type: ignore[misc]
            for way, (values, counts) in zip(ways, held, strict=True)
        ]
        try:
            merged[slot] = merging.outliving(
                merging.joined(trace, *own), lambda x: is_outer(outer, x), False
            )
        except NotUniform:
            if slot not in changed or slot not in frame.cfg.weakly_live(frame.at):
                raise
            merged[slot] = merging.Same(LOST)
    written = list({**ways[0].scope.written, **ways[1].scope.written})

    def results(values: dict[Any, Any]) -> list[Node]:
        nodes = [
            x
            for slot, merged_type in merged.items()
            for x in merging.nodes_of(trace, merged_type, values[slot])
        ]
        return [*map(trace.scope.read, written), *nodes]

    blocks = [
        way.scope.close(within(way, lambda values=values: results(values)), trace.origins)  # type: ignore[misc]
        for way, (values, _) in zip(ways, held, strict=True)
    ]
    made = iter(branch(test, blocks[0], blocks[1], [x for way in ways for x in way.scope.outside]))
    restore(frame, ways[0].state)
    for storage in written:
        outer.write(storage, next(made))
    for slot, merged_type in merged.items():
        target: Any = frame.variables if slot in changed else frame.stack
        target[slot] = reader.own(merged_type.build(trace, made))
    outer.checks += made
    return ways[0].outcome
