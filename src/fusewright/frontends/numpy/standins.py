"""What a mirrored function gets in place of a library's functions and objects."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.frontends.numpy import scalars
from fusewright.frontends.numpy.lazy import is_lazy
from fusewright.frontends.numpy.libraries import Nature, module_name, nature
from fusewright.frontends.numpy.rules.making import MAKERS
from fusewright.frontends.numpy.trace import Trace

_GENERATORS = (np.random.Generator, np.random.RandomState)


def pure_stand_in(function: Any, trace: Trace) -> Any:
    """Most reach the trace through NumPy's protocols, and need none."""
    if any(function is maker for maker in MAKERS):
        return lambda *args, **kwargs: MAKERS[function](trace, *args, **kwargs)
    if module_name(function) != math.__name__:
        return function

    def on_numbers(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if kwargs else scalars.compute(function, *args)

    return on_numbers


def type_stand_in(value: Any, *rest: Any) -> Any:
    return type(value, *rest) if rest else value.__class__


def barrier(function: Callable[..., Any], trace: Trace, is_harmless: bool) -> Callable[..., Any]:
    """Gives the function real arrays and numbers."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(enumerate(args)) | kwargs
        lazy = {key: x for key, x in given.items() if is_lazy(x)}
        given |= {key: x.pin() for key, x in given.items() if type(x) is scalars.Varying}

        def with_arrays(*arrays: Any) -> Any:
            real: dict[Any, Any] = given | dict(zip(lazy, arrays, strict=True))
            return function(*[real[k] for k in range(len(args))], **{k: real[k] for k in kwargs})

        if is_harmless and not lazy:
            result = with_arrays()
        else:
            name = getattr(function, "__name__", type(function).__name__)
            reason = f"{name} is not compiled" if lazy and function is not print else None
            result = trace.escape(with_arrays, tuple(lazy.values()), {}, reason)
        return harmless_stand_in(result, trace)

    return call


def harmless_stand_in(value: Any, trace: Trace) -> Any:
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
        return barrier(found, self._trace, is_harmless=True) if is_method else found


def without_stand_in(value: Any) -> Any:
    return value.generator if type(value) is _Generator else value
