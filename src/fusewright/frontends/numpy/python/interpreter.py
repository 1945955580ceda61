"""Reads a function's operations, with stand-ins for its values, until one is not understood.

It runs none of the user's code and changes none of the user's objects, so it can stop anywhere.
"""

from __future__ import annotations

import operator
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, CellType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusewright.errors import FusewrightError
from fusewright.frontends.numpy.graph_breaks import GraphBreak, NothingToCompile, NotUniform
from fusewright.frontends.numpy.lazy import Arraylike, is_lazy
from fusewright.frontends.numpy.python import (
    calls,
    containers,
    flags,
    iteration,
    loops,
    objects,
    operators,
)
from fusewright.frontends.numpy.python.branches import Outcome, fork
from fusewright.frontends.numpy.python.cfg import TOTAL, Step
from fusewright.frontends.numpy.python.heap import Heap, has_type
from fusewright.frontends.numpy.python.instructions import IS_NULL_FIRST
from fusewright.frontends.numpy.python.references import count_references
from fusewright.frontends.numpy.python.values import (
    DEAD,
    KEPT,
    NULL,
    Absent,
    Bound,
    Cell,
    Cursor,
    External,
    Frame,
    Function,
    Generator,
    Quiet,
    Super,
    Unread,
)
from fusewright.frontends.numpy.scopes import Scope
from fusewright.frontends.numpy.trace import Trace, name_of
from fusewright.frontends.numpy.trees import leaves
from fusewright.system.signals import is_from_signal_handler

# Compile time grows with the length of straight-line code. A strict function waits for longer.
_MOST_OPERATIONS = {False: 1_500, True: 25_000}
_FREE_STEPS, _STEPS_FOR_AN_OPERATION = 1_500, 40  # that may be read
_FUNCTION_PARTS = {
    1: "defaults",
    2: "keyword_defaults",
    4: "annotations",
    8: "closure",
    16: "annotations",
}
_TAKE_ARRAYS = (
    "apply",
    "test",
    "store_item",
    "load_slice",
    "store_slice",
    "call",
    "call_unpacking",
    "load_attribute",
    "load_method",
)
_CANNOT_LEAVE = (Cursor, Generator, Quiet, Super)
_ONLY_SHOW = (print, str, repr, format, iter)


class Options(NamedTuple):
    """`home` is the package of the compiled function, whose code is the user's wherever it lies."""

    strict: bool = False
    freeze: bool = False
    home: str = ""
    unrolls: bool = False  # every loop of a fixed count


class Reached(BaseException):
    """The checkpoint at which the region is to end."""


class Interpreter:
    """A checkpoint is a step of the real frame at which Python could take over."""

    def __init__(self, trace: Trace, options: Options, last_checkpoint: int | None = None) -> None:
        self.trace, self.options = trace, options
        self.heap = Heap(trace, options.freeze)
        self.frames: list[Frame] = []
        self.start, self.has_branched = 0, False
        self.own_cells: dict[int, tuple[Cell, str]] = {}  # the real frame's, by their ids
        self.lines: dict[str, None] = {}
        self.changes = 0  # to the region's own containers
        self.attempt: tuple[Any, list[Any], dict[str, Any]] | None = None  # the latest NumPy call
        self.unrolling = GraphBreak(
            "a loop is too long to unroll"
        )  # why the latest is being unrolled
        self._held: list[Any] = []
        self._scopes: dict[int, tuple[Scope, Any]] = {}
        self._last_checkpoint, self._steps = last_checkpoint, 0

    call, call_library = calls.call, calls.call_library
    operate, truth = operators.operate, operators.truth

    def enter(self, frame: Frame) -> Outcome:
        origin = self.trace.origin
        self.frames.append(frame)
        frame.reads, frame.flags = self.heap.reads, self.heap.flags
        try:
            outcome = self.run(frame, None)
        finally:
            self.frames.pop()
        self.trace.origin = origin
        return outcome

    def run(self, frame: Frame, until: int | None, starts_round: bool = False) -> Outcome:
        cfg = frame.cfg
        while True:
            at, native = frame.at, frame.loop
            if (
                native
                and not starts_round
                and (
                    at == native.header
                    or not (at in cfg.loops[native.header] or cfg.must_raise(at))
                )
            ):
                return loops.end_round(frame)
            if at == until:
                return Outcome.JOINED
            if frame.real_cells is not None and self.trace.scope is self.trace.root:
                self._pass_checkpoint(frame)
            self.trace.origin, operands = cfg.origin(at), list[Any]()
            try:
                outcome = (
                    loops.arrive(self, frame) if at in cfg.loops and not starts_round else None
                )
                if outcome is None:
                    outcome = self._step(frame, cfg.steps[at], operands)
            except Exception as error:
                raise self._located(error, frame, at, operands) from error.__cause__
            if outcome not in (None, Outcome.JOINED):
                return outcome
            starts_round = False

    def _step(self, frame: Frame, step: Step, operands: list[Any]) -> Outcome | None:
        kind, argument, pops, pushes = step.operation
        self.spend_step()
        self.lines[self.trace.origin], self.attempt = None, None
        if pops > len(frame.stack):
            raise NothingToCompile("")  # the rest of the expression has begun before the region
        operands += frame.stack[len(frame.stack) - pops :]
        del frame.stack[len(frame.stack) - pops :]
        frame.previous, frame.at = frame.at, frame.at + 1
        self.has_branched |= kind in ("branch", "next")
        if kind in ("branch", "next", "jump", "return", "yield"):
            return getattr(self, f"_{kind}")(frame, step, *operands)  # type: ignore[no-any-return]
        if kind == "shuffle":
            frame.stack += [operands[k] for k in pushes]  # type: ignore[index]
            return None
        with self.holding(operands if kind == "grow" else ()):
            result = getattr(self, f"_{kind}")(frame, argument, *operands)
        frame.stack += (
            result if len(pushes) > 1 or kind in ("unpack", "grow") else [result][: len(pushes)]
        )
        return None

    def spend_step(self) -> None:
        self._steps += 1
        most = _MOST_OPERATIONS[self.options.strict and not self.options.unrolls]
        if self.trace.operations > most or self._steps > most * _STEPS_FOR_AN_OPERATION:
            raise NothingToCompile("it is too long for one kernel")
        allowed = _FREE_STEPS + self.trace.operations_read * _STEPS_FOR_AN_OPERATION
        if self._steps > allowed and not self.options.strict:
            raise NothingToCompile("it does much in Python and little with arrays")

    def _pass_checkpoint(self, frame: Frame) -> None:
        cfg = frame.cfg
        is_unrolling = any(
            n and frame.at in cfg.loops[header] for header, n in frame.rounds.items()
        )
        if (
            frame.at not in cfg.exit_set
            or is_unrolling
            or any(x is KEPT or x is DEAD for x in frame.stack)
        ):
            return
        if not any(type(x) in _CANNOT_LEAVE for x in (*frame.stack, *frame.variables.values())):
            self.trace.checkpoint += 1
            if self.trace.checkpoint == self._last_checkpoint:
                raise Reached

    def _located(self, error: Exception, frame: Frame, at: int, operands: list[Any]) -> Exception:
        """The error as a reason to stop, unless a signal's handler has raised it meanwhile."""
        if not isinstance(error, GraphBreak) and is_from_signal_handler(error):
            return error
        graph_break = error if isinstance(error, GraphBreak) else GraphBreak(self._reason(error))
        graph_break.__cause__ = graph_break.__cause__ if graph_break is error else error
        if not graph_break.origin:
            kind = frame.cfg.steps[at].operation.kind
            graph_break.origin, graph_break.attempt = frame.cfg.origin(at), self.attempt
            is_expected = isinstance(graph_break, NothingToCompile) or frame.cfg.must_raise(at)
            graph_break.is_array_work = (
                kind in _TAKE_ARRAYS and not is_expected and _has_array_work(frame, at, operands)
            )
        graph_break.origins.append(frame.cfg.origin(at))
        return graph_break

    def _reason(self, error: Exception) -> str:
        is_ours = isinstance(error, FusewrightError)
        if self.attempt is None:
            return str(error) if is_ours else "this case is an error, or is not compiled"
        name = name_of(self.attempt[0])
        return f"{name}: {error}" if is_ours else f"{name} is not compiled for these arguments"

    # The region's own mutable objects

    def own(self, value: Any) -> Any:
        """Notes where a new container was made, since only that scope may change it."""
        self._scopes.setdefault(id(value), (self.trace.scope, value))
        return value

    def require_own(self, value: Any) -> None:
        self.changes += 1
        if self._scopes.get(id(value), (self.trace.root,))[0] is not self.trace.scope:
            raise NotUniform("a loop or a branch on data changes a list, a dict or an object")

    @contextmanager
    def holding(self, values: Any) -> Iterator[None]:
        """For values that no frame holds while other code is read."""
        self._held.append(values)
        try:
            yield
        finally:
            self._held.pop()

    def references(self, outcome: Outcome = Outcome.JOINED) -> Counter[Any]:
        others = [self._held, [values for _, values in self.heap.effects]]
        return count_references(self.frames, outcome is Outcome.JOINED, others)

    # Variables

    def variable(self, frame: Frame, name: str, resolves: bool = True) -> Any:
        value = frame.variables.get(name, NULL if frame.real_cells is None else KEPT)
        return self.heap.resolved(value) if resolves else value

    def bound_variable(self, frame: Frame, name: str) -> Any:
        value = self.variable(frame, name)
        if type(value) is Absent:
            raise NotUniform(f"{name} may be unbound, or its type depends on a loop or on data")
        return value

    def _cell(self, frame: Frame, name: str) -> Any:
        if name not in frame.closure:
            return Cell(frame, name)
        return self.heap.resolved(frame.closure[name])

    def cell_contents(self, cell: Any) -> Any:
        cell = self.heap.resolved(cell)
        if type(cell) is External:
            return self.heap.part(cell, "cell_contents")
        if (
            cell.frame.real_cells is not None
            and type(cell.frame.variables.get(cell.name)) is Unread
        ):
            self.heap.note_read(cell.frame.variables[cell.name].value)
        return self.bound_variable(cell.frame, cell.name)

    def _load(self, frame: Frame, name: str) -> Any:
        return (
            self._cell(frame, name) if name in frame.cfg.cells else self.bound_variable(frame, name)
        )

    def _load_cell(self, frame: Frame, name: str) -> Any:
        return self.cell_contents(self._cell(frame, name))

    def _store(self, frame: Frame, name: str, value: Any) -> None:
        if name in frame.cfg.cells:
            raise GraphBreak(f"{name} is a comprehension's variable, and another function reads it")
        if value is None:
            self._require_no_finaliser(frame, name)
        frame.variables[name], frame.reads, frame.flags = value, self.heap.reads, self.heap.flags

    def _store_cell(self, frame: Frame, name: str, value: Any) -> None:
        cell = self._cell(frame, name)
        if type(cell) is External:
            assert type(cell.value) is CellType
            self.heap.change(cell, ".cell_contents = {}", value)
            cell.changes["cell_contents"] = value
        elif cell.frame is frame or cell.frame.scope is self.trace.scope:
            self.changes += cell.frame is not frame
            cell.frame.variables[cell.name] = value
        else:
            raise NotUniform("a loop or a branch on data assigns to a nonlocal variable")

    def _put_aside(self, frame: Frame, name: str) -> Any:
        value = self.variable(frame, name, resolves=False)
        self._store(frame, name, NULL)
        return value

    def _delete(self, frame: Frame, name: str) -> None:
        self._require_no_finaliser(frame, name)
        self.bound_variable(frame, name)
        frame.variables[name] = NULL

    def _require_no_finaliser(self, frame: Frame, name: str) -> None:
        """A program that drops an object may count on its `__del__` running just then."""
        held = self.variable(frame, name, resolves=False)
        is_bound = frame.real_cells is not None and name in frame.cfg.states[self.start][1]
        if is_bound and (
            held is KEPT or (type(held) is Unread and type(held.value) is not np.ndarray)
        ):
            raise NothingToCompile("it drops an object")

    def _make_cell(self, frame: Frame, name: str) -> None:
        """A cell is a name for one of the frame's variables."""

    def _load_global(self, frame: Frame, argument: tuple[bool, str]) -> Any:
        (is_called, name), heap = argument, self.heap
        is_global = name in frame.globals.value or name in frame.globals.changes
        if not is_global:
            heap.wrapper.require(f"{heap.wrapper.constant(name)} not in {frame.globals.source}")
        value = heap.item(frame.globals if is_global else frame.builtins, name)
        return _callable(value) if is_called else value

    def _store_global(self, frame: Frame, name: str, value: Any) -> None:
        containers.store(self, frame.globals, name, value)

    # Expressions

    def _constant(self, frame: Frame, value: Any) -> Any:
        return value

    def _null(self, frame: Frame, _: None) -> Any:
        return NULL

    def _apply(self, frame: Frame, function: Any, *operands: Any) -> Any:
        if function in (iter, bool, tuple):
            return self.call(function, list(operands), {})
        return self.operate(function, list(operands))

    def _test(self, frame: Frame, function: Any, *operands: Any) -> Any:
        return self.truth(self.operate(function, list(operands)))

    def _load_attribute(self, frame: Frame, name: str, owner: Any) -> Any:
        return objects.load(self, owner, name)

    def _load_method(self, frame: Frame, name: str, owner: Any) -> Any:
        return _callable(objects.load(self, owner, name))

    def _load_super(self, frame: Frame, argument: Any, function: Any, *args: Any) -> Any:
        value = objects.load(self, self.call(function, list(args), {}), argument[2])
        return _callable(value) if argument[0] else value

    def _store_attribute(self, frame: Frame, name: str, value: Any, owner: Any) -> None:
        objects.store(self, owner, name, value)

    def _store_item(self, frame: Frame, _: None, value: Any, owner: Any, key: Any) -> None:
        containers.store(self, owner, key, value)

    def _load_slice(self, frame: Frame, _: None, owner: Any, start: Any, stop: Any) -> Any:
        return containers.load(self, owner, slice(start, stop))

    def _store_slice(
        self, frame: Frame, _: None, value: Any, owner: Any, start: Any, stop: Any
    ) -> None:
        containers.store(self, owner, slice(start, stop), value)

    def _build(self, frame: Frame, kind: str, *items: Any) -> Any:
        if kind in ("TUPLE", "SLICE"):
            return items if kind == "TUPLE" else slice(*items)
        if kind == "STRING":
            return "".join(map(self.heap.opened, items))
        if kind == "LIST":
            return self.own(list(items))
        keys, values = (items[::2], items[1::2]) if kind == "MAP" else (items[-1], items[:-1])
        return self.own(dict(zip(map(self.heap.key, keys), values, strict=True)))

    def _grow(self, frame: Frame, argument: tuple[str, int], *operands: Any) -> Any:
        method, count = argument
        container, items = operands[0], list(operands[-count:])
        if method == "__setitem__":
            containers.store(self, container, *items)
        else:
            containers.call_method(self, container, method, items, {})
        return operands[:-count]

    def _unpack(self, frame: Frame, counts: tuple[int, int | None], x: Any) -> Any:
        return operators.unpack(self, x, *counts)[::-1]

    def _call(self, frame: Frame, keywords: Any, first: Any, second: Any, *rest: Any) -> Any:
        if keywords is None:
            keywords, rest = rest[-1], rest[:-1]
        function, *args = (*(x for x in (first, second) if x is not NULL), *rest)
        count = len(args) - len(keywords)
        return self.call(function, args[:count], dict(zip(keywords, args[count:], strict=True)))

    def _call_unpacking(self, frame: Frame, _: None, *operands: Any) -> Any:
        function, args, *named = (x for x in operands if x is not NULL)
        kwargs = dict(pair for x in named for pair in containers.pairs(self, x))
        return self.call(function, iteration.listed(self, args), kwargs)

    def _make_function(self, frame: Frame, flags: int, *parts: Any) -> Function:
        function = Function(parts[-1], frame.globals, frame.builtins)
        for flag, part in zip((k for k in _FUNCTION_PARTS if flags & k), parts, strict=False):
            self._complete_function(frame, flag, part, function)
        return function

    def _complete_function(
        self, frame: Frame, flag: int, part: Any, function: Function
    ) -> Function:
        setattr(function, _FUNCTION_PARTS[flag], part)
        return function

    def _format(self, frame: Frame, _: None, *operands: Any) -> Any:
        return self.call(format, list(operands), {})

    def _import(self, frame: Frame, name: str, level: int, names: Any) -> Any:
        """Of a module that has been imported before."""
        heap, modules = self.heap, self.heap.fixed(sys.modules)
        is_plain = type(heap.item(frame.builtins, "__import__")) is BuiltinFunctionType
        if level or not is_plain or not heap.has(modules, name):
            raise GraphBreak("this import is not compiled")
        module = heap.item(modules, name)
        if type(module) is not ModuleType:
            raise GraphBreak("this import is not compiled")
        for member in names or ():
            objects.load(self, module, member)
        return module if names else heap.item(modules, name.partition(".")[0])

    def _import_from(self, frame: Frame, name: str, module: Any) -> Any:
        return [module, objects.load(self, module, name)]

    def _enter_with(self, frame: Frame, _: None, manager: Any) -> Any:
        if manager is not Quiet.MANAGER:
            raise GraphBreak("a `with` statement is not compiled")
        return [Quiet.METHOD, None]

    def _load_special(self, frame: Frame, _: None, manager: Any) -> Any:
        return _callable(self._enter_with(frame, None, manager)[0])

    def _unknown(self, frame: Frame, name: str) -> None:
        raise GraphBreak("this construct is not compiled")

    def _raise(self, frame: Frame, _: None) -> None:
        raise GraphBreak("it raises an exception")

    # Control flow

    def _jump(self, frame: Frame, step: Step) -> None:
        assert step.target is not None
        frame.at = step.target

    def _return(self, frame: Frame, step: Step, *value: Any) -> Outcome:
        frame.stack = list(value) or [step.operation.argument]
        return Outcome.RETURNED

    def _yield(self, frame: Frame, step: Step, value: Any) -> Outcome | None:
        if frame.real_cells is not None or frame.cfg.try_around(frame.previous) is not None:
            raise GraphBreak("it yields")
        if frame.combine:
            frame.variables[TOTAL] = frame.combine(frame.variables[TOTAL], value)
            frame.stack.append(None)
            return None
        if frame.scope is not self.trace.scope:
            raise GraphBreak("it yields in a branch on data")
        frame.stack.append(value)
        return Outcome.YIELDED

    def _next(self, frame: Frame, step: Step, iterator: Any) -> None:
        frame.stack.append(iterator)
        item = iteration.advance(self, iterator, is_own=True)
        if item is iteration.EXHAUSTED:
            frame.stack.pop()
            self._jump(frame, step)
        else:
            frame.stack.append(item)

    def _branch(self, frame: Frame, step: Step, value: Any) -> Outcome | None:
        (when, keeps), cfg, at = step.operation.argument, frame.cfg, frame.previous
        holds: Any = value is None if when.endswith("NONE") else self.truth(value)
        jumps_if = when in ("TRUE", "NONE")
        targets = {jumps_if: step.target or 0, not jumps_if: at + 1}

        def go(truth: bool) -> None:
            frame.at = targets[truth]
            if keeps and truth is jumps_if:
                frame.stack.append(value)

        if not is_lazy(holds):
            flags.require_none(self, frame, targets[not holds])
            go(holds)
            return None
        flags.note_test(self, frame, holds, targets.values())
        for truth, target in targets.items():
            if cfg.must_raise(target):
                self.trace.refuse_if(
                    self.trace.read(holds if truth else operators.negation(self, holds))
                )
                go(not truth)
                return None
        join = cfg.join(at)

        def way(truth: bool) -> Outcome:
            go(truth)
            return self.run(frame, join)

        return fork(self, frame, holds, lambda: way(True), lambda: way(False), join)


def _callable(function: Any) -> list[Any]:
    return [NULL, function] if IS_NULL_FIRST else [function, NULL]


def _has_array_work(frame: Frame, at: int, operands: list[Any]) -> bool:
    kind, function = frame.cfg.steps[at].operation[:2]
    if kind.startswith("call"):
        function = next(x for x in operands if x is not NULL)
        if type(function) is Bound and type(function.function) is str:
            operands = (
                [function.owner]
                if not isinstance(function.owner, Arraylike)
                else [function.owner, *operands]
            )
            operands = [x for x in operands if type(x) not in (list, dict)]
    if any(function is x for x in (*_ONLY_SHOW, operator.is_, operator.is_not)):
        return False
    return any(
        (isinstance(x, Arraylike) and not x._is_python)
        or (type(x) is External and has_type(x.value, np.ndarray))
        for x in leaves(
            operands[1:]
            if kind.startswith("store") and not isinstance(operands[1], Arraylike)
            else operands
        )
    )
