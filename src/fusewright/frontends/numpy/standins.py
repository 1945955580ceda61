"""What a mirrored function gets in place of a library's functions and objects."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.frontends.numpy import scalars
from fusewright.frontends.numpy.fallback import escape
from fusewright.frontends.numpy.lazy import is_lazy
from fusewright.frontends.numpy.libraries import (
    Nature,
    is_plain_function,
    module_name,
    name_of,
    nature,
)
from fusewright.frontends.numpy.rules.making import MAKERS
from fusewright.frontends.numpy.trace import Trace
from fusewright.frontends.numpy.trees import is_tuple, leaves, like_tuple
from fusewright.frontends.numpy.world import Reach, World

_GENERATORS = (np.random.Generator, np.random.RandomState)
_SEE_THROUGH = (id, eval, exec, globals, locals, vars, dir, __import__)


def for_library(value: Any, is_copied: bool, world: World, trace: Trace) -> Any:
    """Also tells `world` what it means for a function to reach the value."""
    kind, reason = nature(value), f"it uses {name_of(value)}"
    is_function = callable(value) and not isinstance(value, type)
    if value is type:
        world.demote(Reach.UNTRACEABLE, reason, only_unmirrored=is_copied)
        return lambda of, *rest: type(of, *rest) if rest else of.__class__
    if any(value is function for function in _SEE_THROUGH):
        world.demote(Reach.UNTRACEABLE, reason)
    elif kind is Nature.PURE:
        return _pure(value, trace)
    elif kind is Nature.HARMLESS:
        world.demote(Reach.VOLATILE, reason)
        return _barrier(value, trace, True) if is_function else _harmless(value, trace)
    elif is_copied and is_function and kind is Nature.UNKNOWN and is_plain_function(value):
        world.demote(Reach.VOLATILE, reason)
        world.demote(Reach.RISKY, reason, only_unmirrored=True)
        return _barrier(value, trace, is_harmless=False)
    else:
        world.demote(Reach.OPEN if kind is Nature.PASSIVE else Reach.RISKY, reason)
    return value


def _pure(function: Any, trace: Trace) -> Any:
    """Most reach the trace through NumPy's protocols, and need no stand-in."""
    if any(function is maker for maker in MAKERS):
        return lambda *args, **kwargs: MAKERS[function](trace, *args, **kwargs)
    if module_name(function) != math.__name__:
        return function

    def on_numbers(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if kwargs else scalars.compute(function, *args)

    return on_numbers


def _barrier(function: Callable[..., Any], trace: Trace, is_harmless: bool) -> Callable[..., Any]:
    """Gives the function real arrays."""

    def call(*args: Any, **kwargs: Any) -> Any:
        lazy = tuple(filter(is_lazy, leaves((args, kwargs))))

        def with_arrays(*_: Any) -> Any:
            return function(*_made_real(args, trace), **_made_real(kwargs, trace))

        if is_harmless and not lazy:
            result = with_arrays()
        else:
            is_expected = function is print or not lazy
            reason = None if is_expected else f"{name_of(function)} is not compiled"
            result = escape(trace, with_arrays, lazy, {}, reason, is_pure=False)
        return _harmless(result, trace)

    return call


def _made_real(value: Any, trace: Trace) -> Any:
    """Lists and dicts are changed in place, since the function may go on to change them."""
    if type(value) is list:
        value[:] = [_made_real(item, trace) for item in value]
    elif type(value) is dict:
        value.update({key: _made_real(item, trace) for key, item in value.items()})
    elif is_tuple(value) and any(map(is_lazy, leaves(value))):
        return like_tuple(value, (_made_real(item, trace) for item in value))
    return trace.real(value) if is_lazy(value) else value


def _harmless(value: Any, trace: Trace) -> Any:
    return _Generator(value, trace) if isinstance(value, _GENERATORS) else value


class _Generator:
    """A random generator, some of whose methods fill or shuffle arrays."""

    def __init__(self, generator: Any, trace: Trace) -> None:
        self.generator, self._trace = generator, trace

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.generator)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.generator, name)
        is_method = callable(found) and nature(found) is Nature.HARMLESS
        return _barrier(found, self._trace, is_harmless=True) if is_method else found


def without_stand_in(value: Any) -> Any:
    return value.generator if type(value) is _Generator else value
