"""A function that compiles itself as it is called."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from types import MethodType
from typing import Any

import numpy as np

from fusewright.compiler.debugging.programs import reproducible_call
from fusewright.errors import UnsupportedError
from fusewright.frontends.numpy.history import History
from fusewright.frontends.numpy.replay import Gate
from fusewright.frontends.numpy.run import Run, is_tracing
from fusewright.frontends.numpy.script import MISS
from fusewright.frontends.numpy.trees import leaves
from fusewright.frontends.numpy.world import Wrapper

_MOST_GATES = 64
_MOST_KINDS = 1024
_MOST_TRACES = 128  # of one kind of call, after which NumPy serves those that no plan fits
_MOST_LEAVES = 16  # of a container, which suffice to tell small calls from large ones

# A function works on copies of the objects that it changes, so two at once would lose a change.
_storing = threading.RLock()
os.register_at_fork(after_in_child=_storing._at_fork_reinit)  # type: ignore[attr-defined]


class Jitted(Wrapper):
    """Call it as you would the function itself, which is its `__wrapped__`."""

    # As a slot, `__call__` can be the gate that served the last call, with nothing in between.
    __slots__ = ("__call__",)

    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], strict: bool, freeze: bool) -> None:
        if not callable(function):
            raise UnsupportedError(f"jit takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.strict, self.freeze = strict, freeze
        self.history = History()
        self._gates: list[Gate] = []
        self._traces: Counter[Hashable] = Counter()  # that cost more than they saved
        self._may_store = True
        self.__call__ = self._dispatch

    def __repr__(self) -> str:
        return f"<fusewright.jit of {self.__wrapped__!r}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name if the name means this object anywhere, else as the function that it wraps."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            if self.__module__ != "__main__":
                return name
            # Other machines lack the script, so cloudpickle must get at the function's code.
            # Plain pickle finds the function under this name.
            self.__wrapped__.__qualname__ = f"{name}.__wrapped__"
        return Jitted, (self.__wrapped__, self.strict, self.freeze)

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self.__wrapped__(*args, **kwargs)
        for gate in self._gates:
            result = MISS if gate.front is self.__call__ else gate.attempt(args, kwargs)
            if result is not MISS:
                self.__call__ = gate.front
                return result
        kind = _kind(args, kwargs)
        if self._traces[kind] >= _MOST_TRACES:
            return self.__wrapped__(*args, **kwargs)
        # Only a plain `with` lets go of the lock wherever Ctrl-C falls.
        with _storing if self._may_store else nullcontext():
            with reproducible_call(self.__wrapped__, args, kwargs):
                run = Run(self.__wrapped__, args, kwargs, self.history, self.strict, self.freeze)
            result = run.result() if run.is_mirrored else None
        if not run.is_mirrored:  # it may wait for threads that need the lock
            result = run.result()
        self._may_store = run.results.has_stored
        with reproducible_call(self.__wrapped__, args, kwargs):
            self._learn(run, kind)
        return result

    def _learn(self, run: Run, kind: Hashable) -> None:
        if run.plan is not None:
            gate = next((gate for gate in self._gates if gate.guards_like(run.world)), None)
            if gate is None:
                gate = Gate(run.world, self._dispatch)
                self._gates = [gate, *self._gates[: _MOST_GATES - 1]]
            gate.add(run.plan, run.values, run.constant_bytes)
            self.__call__ = gate.front
        if len(self._traces) >= _MOST_KINDS:
            self._traces.clear()
        if not self.strict and (run.is_plain or not run.trace.pace.has_paid):
            self._traces[kind] += 1 if run.plan else _MOST_TRACES


def unbound(function: Any, args: tuple[Any, ...]) -> tuple[Jitted, tuple[Any, ...]]:
    """The same call, of a compiled function that is no bound method."""
    if isinstance(function, MethodType):
        function, args = function.__func__, (function.__self__, *args)
    return function if isinstance(function, Jitted) else Jitted(function, False, False), args


def _kind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    return tuple(map(_kind_of, (*args, *kwargs.values())))


def _kind_of(value: Any) -> Hashable:
    """Lengths count to within a factor of 2, or else each new shape would be traced in vain."""
    if type(value) is np.ndarray:
        return value.dtype, value.flags.c_contiguous, *map(int.bit_length, value.shape)
    if type(value) in (tuple, list, dict):
        return *map(_kind_of, itertools.islice(leaves(value), _MOST_LEAVES)), None
    return id(type(value))
