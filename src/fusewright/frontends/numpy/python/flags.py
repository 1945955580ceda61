"""Leaves to Python a loop that another thread, or a signal's handler, may be meant to end.

A kernel reads objects once, before it starts, and so would never see such a flag being set.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from fusewright.frontends.numpy.graph_breaks import NothingToCompile
from fusewright.frontends.numpy.lazy import Lazy
from fusewright.frontends.numpy.python.values import Frame, NativeLoop
from fusewright.frontends.numpy.scopes import Scope
from fusewright.frontends.numpy.sizes import moves
from fusewright.frontends.numpy.storage import Borrowed
from fusewright.graph.nodes import Compound, Input, Iota, Node, View, topological

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

_REASON = "the loop may be ended by a variable that other code sets"


def require_none(reader: Interpreter, frame: Frame, skipped: int) -> None:
    """At a branch whose outcome is known, and which does not go to the step `skipped`."""
    cfg, heap = frame.cfg, reader.heap
    has_read, has_read_flag = frame.reads != heap.reads, frame.flags != heap.flags
    frame.reads, frame.flags = heap.reads, heap.flags
    if cfg.must_raise(skipped):
        tests_none = cfg.steps[frame.previous].operation.argument[0].endswith("NONE")
        is_in_loop = any(caller.loop for caller in reader.frames)
        if (is_in_loop and has_read_flag) or (frame.loop and has_read and tests_none):
            raise NothingToCompile(_REASON)
    elif (native := frame.loop) and (has_read or heap.flags != native.flags):
        is_exit = skipped not in cfg.loops[native.header]
        if is_exit:
            raise NothingToCompile(_REASON)


def note_test(reader: Interpreter, frame: Frame, condition: Lazy, targets: Iterable[int]) -> None:
    """At a branch on data."""
    native, cfg = frame.loop, frame.cfg
    if native and not cfg.loops[native.header].issuperset(targets):
        native.tests.append(reader.trace.read(condition))
        before = (step.operation for step in cfg.steps[frame.previous - 1 :: -1])
        tested = next(x for x in before if x.kind != "shuffle" and x.argument is not bool)
        native.tests_variable |= tested.kind == "load"


def require_none_in_body(reader: Interpreter, native: NativeLoop, scope: Scope) -> None:
    """A flag may reach the test through a variable, or lie in an array that no round writes."""
    unwritten = {
        node
        for storage, node in scope.parameters.items()
        if isinstance(storage, Borrowed) and storage not in scope.written
    }
    has_flag = native.tests_variable and reader.heap.flags != native.flags
    if has_flag or any(_reads_only(test, unwritten) for test in native.tests):
        raise NothingToCompile(_REASON)


def _reads_only(test: Node, arrays: set[Input]) -> bool:
    """Whether it is the same in each round unless other code writes to the arrays."""
    nodes = topological([test])
    for x in nodes:
        position = x.position if isinstance(x, View) else [x.index] if isinstance(x, Iota) else []
        if isinstance(x, Compound) or any(map(moves, [*position, *x.shape])):
            return False
    inputs = {x for x in nodes if isinstance(x, Input)}
    return bool(inputs) and inputs <= arrays
