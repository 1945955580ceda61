"""Reads one region for the values that flow into it, and writes the plan that runs it."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from fusewright.errors import GraphError
from fusewright.frontends.numpy.errstate import guard_error_state
from fusewright.frontends.numpy.graph_breaks import GraphBreak, NothingToCompile, ReadAgain
from fusewright.frontends.numpy.launch import Launch
from fusewright.frontends.numpy.lazy import Arraylike
from fusewright.frontends.numpy.patches import patched_name
from fusewright.frontends.numpy.profile import Profile
from fusewright.frontends.numpy.python import hooks
from fusewright.frontends.numpy.python.calls import is_readable
from fusewright.frontends.numpy.python.cfg import ControlFlowGraph
from fusewright.frontends.numpy.python.interpreter import Interpreter, Options, Reached
from fusewright.frontends.numpy.python.values import (
    DEAD,
    KEPT,
    NULL,
    Bound,
    Cell,
    External,
    Frame,
    Function,
)
from fusewright.frontends.numpy.reconstruction import Reconstructor
from fusewright.frontends.numpy.rules.ufuncs import register_scipy
from fusewright.frontends.numpy.scalars import current
from fusewright.frontends.numpy.trace import ARRAY_OPERATION, Trace
from fusewright.frontends.numpy.trees import map_leaves
from fusewright.frontends.numpy.wrapper import WrapperCode
from fusewright.graph.index import Symbol
from fusewright.system.signals import is_from_signal_handler


@dataclass
class Region:
    """What one reading has found. Without a `result`, Python has to do all of the work."""

    reader: Interpreter
    graph_break: GraphBreak | None = None  # why it does not reach the function's end
    result: str | None = None  # what its plan returns
    reconstructor: Reconstructor | None = None
    value: Any = None
    hands_over: bool = False  # it ends before a call, and gives the callee hooks

    @property
    def trace(self) -> Trace:
        return self.reader.trace

    def launch(self) -> Launch | None:
        """None unless a kernel would pay."""
        if self.reconstructor is None or self.result is None:
            return None
        launch = Launch(self.trace, list(self.reconstructor.outputs.values()))
        pays = self.trace.work >= ARRAY_OPERATION or self.reader.options.strict or self.hands_over
        return launch if launch.graph.roots and pays else None

    def write_plan(self, launch: Launch | None, failure: str) -> None:
        """`failure` is what the plan returns if one of the kernel's checks fails."""
        wrapper, reconstructor = self.trace.wrapper, self.reconstructor
        assert reconstructor is not None
        if launch is None:
            self._guard_arrays()
        else:
            wrapper.effects[:0] = launch.lines(
                list(reconstructor.outputs), failure, self.reader.options.strict
            )
        wrapper.effects.append(f"return {self.result}")
        self._guard_sizes()

    def write_refusal(self, result: str) -> None:
        """A plan for the values that give the same reading, with which Python does the work."""
        self._guard_arrays()
        self._guard_sizes()
        self.trace.wrapper.effects[:] = [f"return {result}"]

    def release(self) -> None:
        """A reading is full of cycles, which must not keep the user's objects alive."""
        self.reader.heap.release()
        for storage in self.trace.inputs.borrowed:
            vars(storage).clear()
        self.trace.inputs.feeds.clear()

    def _guard_arrays(self) -> None:
        for storage in self.trace.inputs.borrowed:
            self.trace.inputs.guard(storage)
            if storage.port is not None:
                self.trace.wrapper.require(f"{storage.memory_source}.flags.c_contiguous")
                for size in storage.anchor.shape:
                    if isinstance(size, Symbol):
                        self.trace.wrapper.require(
                            f"{self.trace.sizes.spell(size)} >= {size.least}"
                        )

    def _guard_sizes(self) -> None:
        sizes = self.trace.sizes
        for condition in sizes.conditions:
            self.trace.wrapper.require(f"{sizes.spell(condition)} >= 0")


def _read(
    profile: Profile, options: Options, body: Callable[[Region], None], last: int | None = None
) -> Region:
    register_scipy()
    while True:
        region = Region(Interpreter(Trace(profile, options.strict), options, last))
        try:
            _guard_surroundings(region.trace.wrapper, options.strict)
            with np.errstate(all="ignore"):
                body(region)
        except ReadAgain:
            region.release()
            continue
        except (GraphBreak, GraphError, RecursionError) as graph_break:
            region.graph_break, region.result = (
                graph_break.detached()
                if isinstance(graph_break, GraphBreak)
                else GraphBreak(str(graph_break)),
                None,
            )
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            region.graph_break, region.result = (
                GraphBreak("it is not compiled for these arguments"),
                None,
            )
        return region


def _guard_surroundings(wrapper: WrapperCode, strict: bool) -> None:
    if patch := patched_name():
        namespace, name = patch
        wrapper.require_same(f"{wrapper.constant(namespace)}[{name!r}]", namespace[name])
        raise NothingToCompile(f"{namespace['__name__']}.{name} has been replaced")
    guard_error_state(wrapper, strict)


def _finish(region: Region, spell: Callable[[Reconstructor], str]) -> None:
    reconstructor = region.reconstructor = Reconstructor(region.reader)
    region.result = spell(reconstructor)
    region.reader.heap.guard_identities()
    for statement, values in region.reader.heap.effects:
        line = statement.format(*map(reconstructor.spell, values))
        region.trace.wrapper.effects.append(line)


def read_call(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    profile: Profile,
    options: Options,
    has_plan: bool = True,
) -> Region:
    """A whole call. Its plan takes `*args` and `**kwargs`."""

    def body(region: Region) -> None:
        heap, wrapper = region.reader.heap, region.trace.wrapper
        names = [f"a{k}" for k in range(len(args))]
        wrapper.guards.append(f"[{', '.join(names)}] = args")
        wrapper.require(
            f"[*kwargs] == {wrapper.constant(list(kwargs))}" if kwargs else "not kwargs"
        )
        given = [heap.load(x, name, name, False) for x, name in zip(args, names, strict=True)]
        named = {
            name: heap.load(x, f"kwargs[{wrapper.constant(name)}]", name, False)
            for name, x in kwargs.items()
        }
        callee = heap.load(function, wrapper.constant(function), "")
        region.value = region.reader.call(callee, given, named)
        if has_plan:
            _finish(region, lambda reconstructor: reconstructor.spell(region.value))

    profile.begin_call()
    return _read(profile, options, body)


@dataclass
class Entry:
    """A step of a function at which a region may start."""

    cfg: ControlFlowGraph
    at: int
    globals: dict[str, Any]
    builtins: dict[str, Any]
    with_hooks: Callable[[Any], Any]  # gives the version of a function that has hooks
    has_hooks: Callable[[Any], bool]

    def read(
        self, values: tuple[Any, ...], profile: Profile, options: Options
    ) -> tuple[Region, Region]:
        """The reading that goes as far as it can, and the one that ends where Python can go on."""
        profile.begin_call()
        first = region = _read(profile, options, lambda x: self._run(x, values))
        last = region.trace.checkpoint + 1
        while region.result is None and region.graph_break is not None:
            last = min(last - 1, region.trace.checkpoint, region.graph_break.checkpoint or last)
            if last <= 1:
                break
            if region is not first:
                region.release()
            region = _read(profile, options, lambda x: self._run(x, values), last)
        return first, region

    def _run(self, region: Region, values: tuple[Any, ...]) -> None:
        reader, cfg = region.reader, self.cfg
        frame = self._frame(reader, values)
        given, reader.start = dict(frame.variables), self.at
        try:
            reader.enter(frame)
            at = hooks.RETURN
        except Reached:
            at = frame.at
        changed = {
            k: x for k, x in frame.variables.items() if x is not given.get(k, KEPT) and k[0] != "."
        }

        def spell(reconstructor: Reconstructor) -> str:
            variables = {}
            for name, value in changed.items():
                if name in cfg.cells:
                    assert frame.real_cells is not None
                    reader.heap.effects.append(
                        (f"{frame.real_cells[name]}.cell_contents = {{}}", (value,))
                    )
                elif at != hooks.RETURN:
                    is_void = value is DEAD or (value is NULL and not cfg.is_live(name, at))
                    variables[name] = "None" if is_void else reconstructor.spell(value)
            stack = [None if x is NULL else reconstructor.spell(x) for x in frame.stack]
            if at != hooks.RETURN:
                self._hand_over(region, frame, stack)
            return hooks.spell_exit(cfg, at, variables, stack)

        _finish(region, spell)

    def _frame(self, reader: Interpreter, values: tuple[Any, ...]) -> Frame:
        heap, cfg = reader.heap, self.cfg
        count, names = cfg.loose_values(self.at), cfg.parameters_at(self.at)
        sources = [f"a{k}" for k in range(len(values))]
        heap.wrapper.guards.append(f"[{', '.join(sources)}] = values")
        given = [heap.unread(x, source, source) for x, source in zip(values, sources, strict=True)]
        variables: dict[str, Any] = dict(zip(names, given[count:], strict=True))
        closure = {name: variables.pop(name) for name in cfg.code.co_freevars}
        namespaces = heap.fixed(self.globals), heap.fixed(self.builtins)
        frame = Frame(cfg, *namespaces, reader.trace.root, variables, closure, at=self.at)
        frame.stack, frame.real_cells = [heap.resolved(x) for x in given[:count]], {}
        for name in cfg.code.co_cellvars:
            cell = variables.pop(name)
            frame.real_cells[name] = cell.source
            reader.own_cells[id(cell.value)] = Cell(frame, name), cell.source
            with suppress(ValueError):  # it is empty
                variables[name] = heap.unread(
                    cell.value.cell_contents, f"{cell.source}.cell_contents", name
                )
        return frame

    def _hand_over(self, region: Region, frame: Frame, stack: list[str | None]) -> None:
        """A helper function that does not compile whole is called with hooks of its own."""
        kind, _, pops, _ = self.cfg.steps[frame.at].operation
        if not kind.startswith("call") or pops > len(stack):
            return
        slot = next(k for k in range(len(stack) - pops, len(stack)) if stack[k])
        callee, wrapper = frame.stack[slot], region.trace.wrapper
        inner = callee.function if type(callee) is Bound else callee
        if type(inner) is External and type(inner.value) is FunctionType:
            if not is_readable(inner.value, region.reader.options.home):
                return
            is_active = self.has_hooks(inner.value)
            wrapper.require_same(wrapper.call(self.has_hooks, inner.source), is_active)
            if not is_active:
                return
        elif type(inner) is not Function or re.fullmatch(r"<\w+(comp|expr)>", inner.code.co_name):
            return
        stack[slot], region.hands_over = wrapper.call(self.with_hooks, str(stack[slot])), True


def numpy_raises(graph_break: GraphBreak) -> bool:
    """Whether the call that stopped a region is an error, which NumPy is then left to raise."""
    if graph_break.attempt is None:
        return False
    function, args, kwargs = graph_break.attempt

    def sample(x: Any) -> Any:
        if not isinstance(x, Arraylike):
            return current(x)
        if x._kind:
            return x._kind(0)
        return np.zeros(x._trace.sizes.shape(x._shape), x.dtype)

    try:
        args, kwargs = map_leaves(sample, (args, kwargs))
    except (GraphBreak, NothingToCompile):
        return False
    if isinstance(function, str):
        function = getattr(type(args[0]), function) if function not in ("tofile", "dump") else id
    try:
        with warnings.catch_warnings(action="ignore"):
            function(*args, **kwargs)
    except (ValueError, IndexError, TypeError, OverflowError):
        return function is not id and not isinstance(sys.exception(), np.linalg.LinAlgError)
    return False
