"""The places at which regions start. Each keeps the plans that it has made, and makes new ones."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from fusewright.compiler.debugging.programs import reproducible_call
from fusewright.errors import FusewrightError, InternalError
from fusewright.frontends.numpy.graph_breaks import GraphBreak, StrictError
from fusewright.frontends.numpy.launch import Launch
from fusewright.frontends.numpy.profile import Profile
from fusewright.frontends.numpy.python import hooks
from fusewright.frontends.numpy.python.cfg import cfg_of
from fusewright.frontends.numpy.python.instructions import IS_KNOWN_VERSION
from fusewright.frontends.numpy.python.interpreter import Options
from fusewright.frontends.numpy.region import Entry, Region, numpy_raises, read_call
from fusewright.frontends.numpy.trace import ARRAY_OPERATION
from fusewright.frontends.numpy.wrapper import MISS, WrapperCode
from fusewright.runtime.system import can_run_code
from fusewright.system.frames import with_room_for_frames
from fusewright.system.signals import handler_errors_kept, is_from_signal_handler

_MOST_PLANS = 32  # of a site, after which Python serves the values that none of them fits
# A hook that has found nothing to compile is switched off after this many readings, or visits.
_MOST_IDLE_READINGS, _MOST_IDLE_VISITS = 3, 16
_MOST_UNCHECKED_CALLS = 256


class Plan(NamedTuple):
    """`front` passes values that it does not fit to its site, and `attempt` returns `MISS`."""

    front: Callable[..., Any]
    attempt: Callable[..., Any]
    is_compiled: bool
    graph_break: str | None  # why the region does not reach the function's end


class Event(NamedTuple):
    """What became of one reading, for a report."""

    launch: Launch | None
    lines: list[str]
    graph_break: GraphBreak | None


class Session:
    """All that belongs to one compiled function: its options, and the code that it has hooked."""

    def __init__(self, options: Options, events: list[Event] | None = None) -> None:
        self.options, self.events = options, events
        self.sites: list[HookSite] = []
        self._programs: dict[tuple[int, int], Program] = {}

    def program(self, code: CodeType, function: FunctionType) -> Program:
        key = id(code), id(function.__globals__)
        if key not in self._programs:
            self._programs[key] = Program(self, code, function)
        return self._programs[key]

    def has_hooks(self, function: FunctionType) -> bool:
        return bool(self.program(function.__code__, function).active)

    def with_hooks(self, function: Any) -> Any:
        """The same function, with the same globals and cells, whose regions are compiled."""
        if type(function) is MethodType:
            twin = self.with_hooks(function.__func__)
            return function if twin is function.__func__ else MethodType(twin, function.__self__)
        if type(function) is not FunctionType:
            return function
        program = self.program(function.__code__, function)
        if not program.active:
            return function
        parts = function.__name__, function.__defaults__, function.__closure__
        twin = FunctionType(program.code(), function.__globals__, *parts)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    def report(self, error: Exception) -> None:
        """A fault of the compiler must not stop the program."""
        if self.options.strict:
            raise error
        if not isinstance(error.__cause__ or error, RecursionError):  # the program's stack is deep
            warnings.warn(f"{error}\nPython runs this part of the function.", stacklevel=1)

    def close(self) -> None:
        """The collector does not see through code objects, so their hooks let go of the rest."""
        for site in self.sites:
            site.hook.is_on, site.hook.__getitem__ = None, lambda _: None


class Program:
    """A code object with hooks. `active` has the sites in it that are switched on."""

    def __init__(self, session: Session, code: CodeType, function: FunctionType) -> None:
        self.active: set[HookSite] = set()
        self._original, self._session = code, session
        self._namespaces = function.__globals__, function.__builtins__
        self._sites: dict[tuple[int, int], HookSite] = {}
        self._full = self._built() if type(function.__globals__) is dict else code
        self._code, self._present, self._calls = self._full, set(self.active), 0

    def code(self) -> CodeType:
        """Even a hook that is off slows its statement, so from time to time those are removed."""
        self._calls += 1
        if not self.active <= self._present:
            self._code, self._present, self._calls = self._full, set(self._sites.values()), 1
        elif self._calls.bit_count() == 1 and self.active != self._present:
            self._present = set(self.active)
            self._code = self._built()
        return self._code

    def _built(self) -> CodeType:
        try:
            with handler_errors_kept(), faults_as_internal_errors():
                return self._hooked(self._original)
        except InternalError as error:
            self._session.report(error)
            self.active.clear()
            return self._original

    def _hooked(self, code: CodeType) -> CodeType:
        session, cfg, present = self._session, cfg_of(code), {}
        if not hooks.can_hook(cfg):
            return code
        for at in cfg.entries:
            if (id(code), at) not in self._sites:
                entry = Entry(cfg, at, *self._namespaces, session.with_hooks, session.has_hooks)
                self._sites[id(code), at] = HookSite(session, entry, self.active)
            if (site := self._sites[id(code), at]) in self.active:
                present[at] = site.hook
        return hooks.hooked(cfg, present, self._hooked)


class Site:
    parameters: tuple[str, ...]

    def __init__(self, session: Session) -> None:
        self.session, self.profile = session, Profile()
        self.plans: list[Plan] = []
        self.readings = 0

    def serve(self, /, *args: Any, **kwargs: Any) -> Any:
        """For values that the latest plan does not fit."""
        for plan in self.plans:
            if (result := plan.attempt(*args, **kwargs)) is not MISS:
                if plan.is_compiled:
                    self.install(plan.front)
                return result
        if self.session.options.strict or self.may_read(*args, **kwargs):
            self.readings += 1
            try:
                with handler_errors_kept():
                    plan = with_room_for_frames(lambda: self.learn(*args, **kwargs))
            except (InternalError, RecursionError) as error:
                self.session.report(error)
            else:
                plans = sorted([plan, *self.plans], key=lambda x: not x.is_compiled)
                self.plans = plans[:_MOST_PLANS]
                self.install(self.plans[0].front)
                if (result := plan.attempt(*args, **kwargs)) is not MISS:
                    return result
        return self.leave_to_python(*args, **kwargs)

    @property
    def has_kernel(self) -> bool:
        return bool(self.plans) and self.plans[0].is_compiled

    def may_read(self, /, *args: Any, **kwargs: Any) -> bool:
        return self.readings < _MOST_PLANS

    def install(self, front: Callable[..., Any]) -> None:
        raise NotImplementedError

    def learn(self, /, *args: Any, **kwargs: Any) -> Plan:
        raise NotImplementedError

    def leave_to_python(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def plan(self, first: Region, region: Region, failure: str, refusal: str, **names: Any) -> Plan:
        """`first` is the reading that has gone furthest, and `region` the one to compile."""
        try:
            return self._plan(first, region, failure, refusal, names)
        finally:
            if self.session.events is None:
                first.release()
                region.release()

    def _plan(
        self, first: Region, region: Region, failure: str, refusal: str, names: dict[str, Any]
    ) -> Plan:
        session, graph_break = self.session, first.graph_break
        if graph_break:
            graph_break.origin = graph_break.origin or self.origin()
        if (
            graph_break
            and session.options.strict
            and graph_break.is_array_work
            and not numpy_raises(graph_break)
        ):
            raise StrictError(f"{graph_break.origin}: cannot compile: {graph_break}") from None
        launch, is_compiled = None, False
        try:
            launch = region.launch() if can_run_code(session.options.strict) else None
            needs_no_kernel = region.hands_over and not region.trace.operations
            if launch is not None or (
                needs_no_kernel and region.reconstructor and not region.reconstructor.outputs
            ):
                region.write_plan(launch, failure)
                is_compiled = True
        except (FusewrightError, InternalError) as error:
            if isinstance(error, InternalError) or session.options.strict:
                self.session.report(error)
            graph_break = GraphBreak(str(error))
        if session.events is not None:
            lines = list(region.reader.lines) if is_compiled and launch else []
            session.events.append(Event(launch if is_compiled else None, lines, graph_break))
        if not is_compiled:
            first.write_refusal(refusal)
        wrapper, arguments = (
            (region if is_compiled else first).trace.wrapper,
            ", ".join(self.parameters),
        )
        front = wrapper.function(self.parameters, f"serve({arguments})", serve=self.serve, **names)
        return Plan(
            front,
            wrapper.function(self.parameters, "MISS", **names),
            is_compiled and launch is not None,
            None if graph_break is None else str(graph_break),
        )

    def origin(self) -> str:
        raise NotImplementedError


class CallSite(Site):
    """Compiles whole calls. A call that is not one region runs the function with hooks."""

    parameters = ("*args", "**kwargs")

    def __init__(self, session: Session, function: Any, install: Callable[[Any], None]) -> None:
        super().__init__(session)
        self.function, self._install = function, install
        self._idle_calls, self._readings_by_types = 0, Counter[tuple[int, ...]]()
        self._is_trivial = False

    def install(self, front: Callable[..., Any]) -> None:
        self._install(front)

    def origin(self) -> str:
        code = getattr(self.function, "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(self.function)

    def may_read(self, /, *args: Any, **kwargs: Any) -> bool:
        if self.readings >= _MOST_PLANS:
            return False
        types = tuple(id(type(x)) for x in (*args, *kwargs.values()))
        self._readings_by_types[types] += 1
        return self.has_kernel or self._readings_by_types[types] <= 2 * _MOST_IDLE_READINGS

    def learn(self, /, *args: Any, **kwargs: Any) -> Plan:
        for site in self.session.sites:  # other arguments may bring them other values
            site.switch_on()
        with reproducible_call(self.function, args, kwargs):
            region = read_call(self.function, args, kwargs, self.profile, self.session.options)
            # Straight-line code that gets only arrays, and uses single elements, will never pay.
            self._is_trivial = (
                not (self.plans or region.graph_break or region.reader.has_branched or kwargs)
                and {type(x) for x in args} == {np.ndarray}
                and region.trace.work < ARRAY_OPERATION
            )
            refusal = f"python(args, {region.graph_break is not None})(*args, **kwargs)"
            names = {"function": self.function, "python": self._in_python}
            return self.plan(region, region, "function(*args, **kwargs)", refusal, **names)

    def leave_to_python(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._in_python(args, True)(*args, **kwargs)

    def _in_python(self, args: tuple[Any, ...], needs_hooks: bool) -> Any:
        """The function that runs a call for which there is no kernel."""
        target = self.session.with_hooks(self.function) if needs_hooks else self.function
        self._idle_calls += 1
        is_idle = self._idle_calls >= _MOST_IDLE_VISITS and not self.has_kernel
        if is_idle and not self.session.options.strict:
            self.install(target if self._is_trivial else self._shortcut(target, args))
        return target

    def _shortcut(self, target: Any, args: tuple[Any, ...]) -> Any:
        """Passes the next calls to `target` without the guards, which may cost more than they."""
        wrapper, count = WrapperCode(), min(self._idle_calls, _MOST_UNCHECKED_CALLS)
        self._idle_calls += count
        wrapper.require(
            wrapper.call(next, wrapper.constant(itertools.repeat(True, count)), "False")
        )
        for k, x in enumerate(args):
            wrapper.require_type(f"args[{k}]", x)
        if target is not self.function:  # it is a copy
            plain = getattr(self.function, "__func__", self.function)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                wrapper.require_same(f"{wrapper.constant(plain)}.{name}", getattr(plain, name))
        wrapper.effects.append(f"return {wrapper.call(target, '*args', '**kwargs')}")
        return wrapper.function(self.parameters, "serve(*args, **kwargs)", serve=self.serve)


class HookSite(Site):
    parameters = ("values",)

    def __init__(self, session: Session, entry: Entry, active: set[HookSite]) -> None:
        super().__init__(session)
        self.entry, self.hook, self._active = entry, hooks.Hook(), active
        self.hook.__getitem__ = self.serve
        self.switch_on()
        session.sites.append(self)

    def switch_on(self) -> None:
        self.hook.is_on, self._idle_visits, self._earlier_readings = True, 0, self.readings
        self._active.add(self)

    def install(self, front: Callable[..., Any]) -> None:
        self.hook.__getitem__ = front

    def origin(self) -> str:
        return self.entry.cfg.origin(self.entry.at)

    def learn(self, values: Any, /) -> Plan:
        with faults_as_internal_errors():
            first, region = self.entry.read(values, self.profile, self.session.options)
            return self.plan(first, region, "None", "decline()", decline=self.leave_to_python)

    def leave_to_python(self, /, *args: Any, **kwargs: Any) -> None:
        if not self.has_kernel or self.readings >= _MOST_PLANS:
            self._idle_visits += 1
            readings = self.readings - self._earlier_readings
            if self._idle_visits >= _MOST_IDLE_VISITS or readings >= _MOST_IDLE_READINGS:
                self.hook.is_on = None
                self._active.discard(self)


@contextmanager
def faults_as_internal_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, FusewrightError | InternalError) or is_from_signal_handler(error):
            raise
        raise InternalError(f"internal error: {type(error).__name__}: {error}") from error


def can_read_bytecode(strict: bool) -> bool:
    if not IS_KNOWN_VERSION:
        reason = "fw.jit reads only the bytecode of CPython 3.11 to 3.14"
        if strict:
            raise StrictError(f"cannot compile: {reason}")
        warnings.warn(f"{reason}, so functions run uncompiled", stacklevel=1)  # shown once
    return IS_KNOWN_VERSION
