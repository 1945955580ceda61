"""Compiles NumPy functions. The front end is imported when it is first needed."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@overload
def jit(
    function: Callable[_Parameters, _Result], /, *, strict: bool = False, freeze: bool = False
) -> Callable[_Parameters, _Result]: ...


@overload
def jit(
    *, strict: bool = False, freeze: bool = False
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]: ...


def jit(function: Any = None, /, *, strict: bool = False, freeze: bool = False) -> Any:
    """Makes a NumPy function run as fused kernels, with the same results and the same effects.

    With `strict`, a call that would have to run in NumPy raises instead. `freeze` is your word that
    the arrays in the function's globals, closure and objects will not change.
    """
    if function is None:
        return functools.partial(jit, strict=strict, freeze=freeze)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(jit(function.__func__, strict=strict, freeze=freeze))
    if "fusewright.frontends.numpy.jitted" not in sys.modules and not strict:
        from fusewright.frontends.numpy.patches import patched_name

        if callable(function) and patched_name():  # the compiler's tables would keep the patch
            return function
    from fusewright.frontends.numpy.jitted import Jitted

    return Jitted(function, strict, freeze)
