"""Python and NumPy numbers that change between calls. A replay repeats what is done to them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.frontends.numpy.script import Script
from fusewright.frontends.numpy.trees import map_leaves

NUMBER_TYPES = frozenset({int, float, *(np.dtype(code).type for code in "bhilqBHILQefd")})
ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lshift": "<<",
    "rshift": ">>",
}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class TracedArray:
    """An operand that takes varying numbers as they are."""

    __slots__ = ()


class Varying:
    """Stands for `value`, which a replay has in the variable `source`.

    It is no subclass of float or int, since C code would then read it unnoticed.
    """

    __slots__ = ("script", "source", "value")

    def __init__(self, value: Any, source: str, script: Script) -> None:
        self.value, self.source, self.script = value, source, script

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def pin(self) -> Any:
        """The value, for code that is going to depend on it."""
        self.script.require_equal(self.source, self.value)
        return self.value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        getattr(self.value, name)
        return getattr(self.pin(), name)

    def __bool__(self) -> bool:
        return bool(compute(bool, self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.pin(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(map(_is_traced_array, (*inputs, *kwargs.get("out", ())))):
            return NotImplemented
        if method == "__call__" and not kwargs:
            return compute(ufunc, *inputs)
        return getattr(ufunc, method)(*pinned(inputs), **pinned(kwargs))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return function(*pinned(args), **pinned(kwargs))


def pinned(tree: Any) -> Any:
    return map_leaves(lambda x: x.pin() if type(x) is Varying else x, tree)


def current(x: Any) -> Any:
    """The value, for code that depends only on its type."""
    return x.value if type(x) is Varying else x


def compute(function: Callable[..., Any], *operands: Any, infix: str | None = None) -> Any:
    """Calls a pure function. A number that comes of varying ones varies; a truth is guarded."""
    script = next((x.script for x in operands if type(x) is Varying), None)
    if script is None or not all(type(current(x)) in (*NUMBER_TYPES, bool) for x in operands):
        return function(*pinned(operands))
    try:
        value = function(*map(current, operands))
    except Exception:
        pinned(operands)  # the program may catch this
        raise
    names = [x.source if type(x) is Varying else script.constant(x) for x in operands]
    name = script.assign(f" {infix} ".join(names) if infix else script.call(function, *names))
    if type(value) not in NUMBER_TYPES:
        script.require_equal(name, value)
        return value
    if infix in (None, "**"):  # otherwise the operands' types settle the result's
        script.require_type(name, value)
    return Varying(value, name, script)


def _is_traced_array(x: object) -> bool:
    return issubclass(type(x), TracedArray)


def _binary(name: str, infix: str, is_reflected: bool) -> Callable[[Varying, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Varying, other: Any) -> Any:
        if _is_traced_array(other):
            return NotImplemented
        return compute(function, *((other, self) if is_reflected else (self, other)), infix=infix)

    return method


def _define_operators() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Varying, f"__{name}__", method)

    for name, infix in (ARITHMETIC | COMPARISONS).items():
        define(name, _binary(name, infix, False))
    for name, infix in ARITHMETIC.items():
        define(f"r{name}", _binary(name, infix, True))
    function: Any
    for function in (operator.neg, operator.pos, operator.invert, abs, round, divmod):
        define(function.__name__, lambda *operands, f=function: compute(f, *operands))
    define("rdivmod", lambda self, other: compute(divmod, other, self))
    for function in (operator.index, int, float, complex, hash, str, repr, format):
        define(function.__name__, lambda self, *rest, f=function: f(self.pin(), *rest))


_define_operators()
