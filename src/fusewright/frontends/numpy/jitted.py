"""A function that compiles itself as it is called."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from fusewright.errors import UnsupportedError
from fusewright.frontends.numpy.dispatch import CallSite, Session, can_read_bytecode
from fusewright.frontends.numpy.python.instructions import IS_KNOWN_VERSION
from fusewright.frontends.numpy.python.interpreter import Options
from fusewright.frontends.numpy.python.values import JitFunction

_READ_FRAMES = {"_getframe", "currentframe", "extract_stack", "format_stack", "print_stack"}


class Jitted(JitFunction):
    """Call it as you would the function itself, which is its `__wrapped__`."""

    # As a slot, `__call__` can be the plan that served the last call, with nothing in between.
    __slots__ = ("__call__",)

    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], strict: bool, freeze: bool) -> None:
        if not callable(function):
            raise UnsupportedError(f"jit takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.strict, self.freeze = strict, freeze
        self.binds = hasattr(type(function), "__get__") and not isinstance(
            function, MethodType | functools.partial
        )
        session = Session(Options(strict, freeze, home_of(function)))
        # The site must not keep this object alive, since its hooks are let go when this one dies.
        self.site = CallSite(session, function, functools.partial(_install, weakref.ref(self)))
        self.__call__ = self.site.serve if can_read_bytecode(strict) else function
        if not strict and IS_KNOWN_VERSION and _looks_at_callers(function):
            self.__call__ = session.with_hooks(function)  # which puts no frame of ours in between
        weakref.finalize(self, _close, weakref.ref(session))

    def __repr__(self) -> str:
        return f"<fusewright.jit of {self.__wrapped__!r}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return MethodType(self, instance) if instance is not None and self.binds else self

    def __getattr__(self, name: str) -> Any:
        """Such as the `cache_info` of a cached function, and what `inspect` looks for."""
        if name in ("__wrapped__", "__deepcopy__", "__copy__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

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


def _looks_at_callers(function: Any) -> bool:
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    if type(code) is not CodeType:
        return False
    names = set(code.co_names)
    has_level = any(type(x) is tuple and "stacklevel" in x for x in code.co_consts)
    return has_level or bool(names & _READ_FRAMES) or names >= {"inspect", "stack"}


def _install(reference: weakref.ref[Jitted], front: Callable[..., Any]) -> None:
    if (jitted := reference()) is not None:
        jitted.__call__ = front


def _close(reference: weakref.ref[Session]) -> None:
    if (session := reference()) is not None:
        session.close()


def home_of(function: Any) -> str:
    """The package of a compiled function, which is the user's wherever it is installed."""
    package = str(getattr(inspect.unwrap(function), "__module__", "")).partition(".")[0]
    return "" if package == "numpy" else package


def unbound(function: Any, args: tuple[Any, ...]) -> tuple[Jitted, tuple[Any, ...]]:
    """The same call, of a compiled function that is no bound method."""
    if isinstance(function, MethodType):
        function, args = function.__func__, (function.__self__, *args)
    return function if isinstance(function, Jitted) else Jitted(function, False, False), args
