"""Runs a function once under a trace."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from fusewright.compiler.debugging.programs import reproducible_call
from fusewright.errors import InternalError, UnsupportedError
from fusewright.frontends.numpy.history import History
from fusewright.frontends.numpy.lazy import for_program
from fusewright.frontends.numpy.libraries import home_of
from fusewright.frontends.numpy.mirror import Mirror
from fusewright.frontends.numpy.replay import Planner
from fusewright.frontends.numpy.results import Results, replace_everywhere
from fusewright.frontends.numpy.rules.ufuncs import register_scipy
from fusewright.frontends.numpy.scalars import Varying
from fusewright.frontends.numpy.script import Replay
from fusewright.frontends.numpy.segment import readable_type
from fusewright.frontends.numpy.trace import Restart, StrictError, Trace
from fusewright.frontends.numpy.trees import is_tuple, leaves, like_tuple
from fusewright.frontends.numpy.world import Reach, World

_thread = threading.local()


def is_tracing() -> bool:
    return getattr(_thread, "is_tracing", False)


class Run:
    """After `result`, `plan` can repeat the call, or else `not_replayable` says why not."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        history: History,
        strict: bool,
        freeze: bool,
    ) -> None:
        register_scipy()
        self.plan: Replay | None = None
        self.constant_bytes = 0
        self.is_plain = False  # NumPy has run it all, or had better from now on
        self._call = function, args, kwargs
        self.trace = trace = Trace(history, strict, is_repeatable=False)
        code = getattr(function, "__code__", None)
        trace.origin = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)
        self.world, self._traced_call = self._mirror(freeze, lets_numbers_vary=True)
        if self.world.numbers and self.world.verdict.reach is Reach.VOLATILE:
            # They would only serve a replay, and libraries take nothing but real numbers.
            self.world, self._traced_call = self._mirror(freeze, lets_numbers_vary=False)
        self._subclassed = self.world.subclassed
        self.reach, reason = self.world.verdict
        self.not_replayable: str | None = reason or None
        trace.is_repeatable = self.reach is Reach.CLOSED
        self.is_mirrored = self.reach < Reach.OPEN
        if not self.is_mirrored:
            self.world, self._traced_call = World(), None
            trace.forget()
        self.values = [x._array for x in self.world.arrays.values()]
        self.values += [*self.world.numbers.values(), *(h.original for h in self.world.holders)]
        self.results = Results(trace, self.world)

    def _mirror(self, freeze: bool, lets_numbers_vary: bool) -> tuple[World, Any]:
        self.trace.forget()
        mirror = Mirror(self.trace, home_of(self._call[0]), freeze, lets_numbers_vary)
        return mirror.world, mirror.call(*self._call)

    def result(self, finish: Callable[[Any], Any] | None = None) -> Any:
        """`finish` takes what a mirrored function has returned, while its work is still pending.

        The default runs that work, and gives real values.
        """
        trace, (function, args, kwargs) = self.trace, self._call
        for array in self._subclassed:
            trace.note(f"{type(array).__name__} is a subclass of ndarray")
            trace.expose(array)
        if self.reach > (Reach.RISKY if trace.strict else Reach.OPEN):
            trace.note(self.not_replayable)
            self.is_plain = True
            return function(*args, **kwargs)
        _thread.is_tracing = True
        try:
            return self._mirrored(finish or self._finish) if self.is_mirrored else self._open()
        except Restart:
            self.not_replayable = (
                self.not_replayable or "a check fails, or it is a long loop of small steps"
            )
        finally:
            _thread.is_tracing, trace.is_over = False, True
        return function(*args, **kwargs)

    def _mirrored(self, finish: Callable[[Any], Any]) -> Any:
        trace, (function, args, kwargs) = self.trace, self._traced_call
        self._place_arguments()
        try:
            value = function(*args, **kwargs)
        except (StrictError, InternalError):
            raise
        except Exception as error:
            if trace.is_repeatable:
                # Its text is left alone, since printing a lazy array would flush the trace.
                self.not_replayable = f"it raises {type(error).__name__}"
                raise Restart from None  # the plain run gives the error, with the user's own frames
            error.args = self._finish(error.args)
            raise
        if trace.is_repeatable and any(
            isinstance(x, FunctionType | Iterator) for x in leaves(value)
        ):
            self.not_replayable, self.is_plain = "it hands out code that is yet to run", True
            raise Restart
        with reproducible_call(*self._call):
            value = finish(value)
        if self.results.may_hide_arrays:
            self._traced_call = function = args = kwargs = None
            value = self._recall_stand_ins(value)
        return value

    def _place_arguments(self) -> None:
        """All of them, and at once, so that history sees a change of shape as a whole."""
        trace, usable = self.trace, {}
        for k, (name, x) in enumerate(self.world.arrays.items()):
            assert x._array is not None
            try:
                usable[name] = x._array, (k, readable_type(x._array), x.ndim)
            except UnsupportedError:
                self.not_replayable = "no kernel takes one of its arrays"
        trace.history.note_arguments(
            ((site, axis), size) for a, site in usable.values() for axis, size in enumerate(a.shape)
        )
        for name, (_, site) in usable.items():
            trace.place(self.world.arrays[name], site).storage.source = name

    def _finish(self, value: Any) -> Any:
        trace, results, script = self.trace, self.results, self.trace.script
        planner, launch = Planner(script, self.world), trace.pending()
        if trace.is_repeatable and self.not_replayable is None:
            results.places = {id(x): x._place for x in trace.live()}
            planner.run(trace.segment, launch)
        else:
            self.not_replayable = results.not_replayable = (
                self.not_replayable or "a part of it runs in NumPy"
            )
        trace.flush(launch)
        trace.is_over = True
        value, expression = results.deliver(value)
        results.store()
        self.not_replayable = self.not_replayable or results.not_replayable
        if self.not_replayable:
            return value
        planner.guard_identities(results.has_stored or self.world.compares_identity)
        script.effects += [*results.lines, f"return {expression}"]
        self.plan = script.function(self.world.variables, "MISS")
        arrays = (c for c in script.constants.values() if type(c) is np.ndarray)
        self.constant_bytes = sum(array.nbytes for array in arrays)
        return value

    def _open(self) -> Any:
        """Only the arguments are lazy, and code that is not traced may know their memory."""
        function, args, kwargs = self._call
        try:
            value = function(*self._lazy(args), **{k: self._lazy(v) for k, v in kwargs.items()})
        finally:
            self.trace.flush()
            self.trace.is_over = True
        value = self.results.deliver(value)[0]
        self.results = Results(self.trace, self.world)
        return self._recall_stand_ins(value)

    def _lazy(self, value: Any) -> Any:
        if is_tuple(value):
            return like_tuple(value, map(self._lazy, value))
        if type(value) is not np.ndarray:
            return value
        same = (x for x in self.trace.live() if x._array is value)
        found = next(same, None)
        return for_program(self.trace.wrap(value, exposed=True) if found is None else found)

    def _recall_stand_ins(self, value: Any) -> Any:
        """The function may have left some in objects. That is slow to mend, so it is done once."""
        known = list(self.world.originals.values())
        self.world.originals.clear()
        left: list[Any] = self.trace.live()
        reals = [self.trace.real(x) for x in left]
        left += [stand_in for real, _, stand_in in known if stand_in is not real]
        reals += [real for real, _, stand_in in known if stand_in is not real]
        if self.world.numbers:
            numbers = [x for x in gc.get_referrers(self.trace.script) if type(x) is Varying]
            left, reals = left + numbers, reals + [x.value for x in numbers]
        if left:
            replace_everywhere(left, reals)
            self.is_plain = True
        return value
