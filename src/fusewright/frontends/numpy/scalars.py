"""Python and NumPy numbers that change between calls. A plan repeats what is done to them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.frontends.numpy.profile import Record
from fusewright.frontends.numpy.trees import map_leaves
from fusewright.frontends.numpy.wrapper import WrapperCode
from fusewright.graph.index import Size

NUMBER_TYPES: frozenset[type] = frozenset(
    {int, float, complex, *(np.dtype(c).type for c in "bhilqBHILQefdFD")}
)
BOOL_TYPES: frozenset[type] = frozenset({bool, np.bool_})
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
# The operator that each augmented assignment falls back on.
OUT_OF_PLACE = {
    getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__")
    for name in (*ARITHMETIC, "matmul")
}
_INFIX = {
    getattr(operator, f"__{name}__"): sign for name, sign in (ARITHMETIC | COMPARISONS).items()
}


class Traced:
    """An operand that lives in the graph, and takes varying numbers as they are."""

    __slots__ = ()


class Varying:
    """Stands for `value`, which a plan finds in the expression `source`.

    An integer knows what it came from, so that it can become a size: the `record` of a number that
    enters the region, the `formula` that made it, or the `size` itself.
    """

    __slots__ = ("formula", "record", "size", "source", "value", "wrapper")

    def __init__(self, value: Any, source: str, wrapper: WrapperCode) -> None:
        self.value, self.source, self.wrapper = value, source, wrapper
        self.record: Record | None = None
        self.formula: tuple[Any, ...] = ()
        self.size: Size | None = None

    def pin(self) -> Any:
        """The value, for code that is going to depend on it."""
        self.wrapper.require_equal(self.source, self.value)
        self.wrapper.has_decided = True
        return self.value

    def __bool__(self) -> bool:
        return bool(compute(bool, self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.pin(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Traced) for x in (*inputs, *kwargs.get("out", ()))):
            return NotImplemented
        if method == "__call__" and not kwargs:
            return compute(ufunc, *inputs)
        return getattr(ufunc, method)(*pinned(inputs), **pinned(kwargs))


def pinned(tree: Any) -> Any:
    return map_leaves(lambda x: x.pin() if type(x) is Varying else x, tree)


def current(x: Any) -> Any:
    """The value, for code that depends only on its type."""
    return x.value if type(x) is Varying else x


def is_host_number(x: Any) -> bool:
    """Whether it is a number that is known before the kernel runs."""
    return type(x) is Varying or type(x) in NUMBER_TYPES or type(x) in BOOL_TYPES


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """Calls a pure function. A number that comes of varying ones varies; a truth is guarded."""
    wrapper = next((x.wrapper for x in operands if type(x) is Varying), None)
    if wrapper is None or not all(map(is_host_number, operands)):
        return function(*pinned(operands))
    try:
        value = function(*map(current, operands))
    except Exception:
        pinned(operands)  # other values may well compile
        raise
    names = [x.source if type(x) is Varying else wrapper.constant(x) for x in operands]
    infix = _INFIX.get(function)
    name = wrapper.assign(f" {infix} ".join(names) if infix else wrapper.call(function, *names))
    if type(value) is tuple:
        whole = Varying(value, name, wrapper)
        return tuple(_named(item, f"{name}[{k}]", whole.wrapper) for k, item in enumerate(value))
    result = _named(value, name, wrapper, is_type_settled=infix not in (None, "**"))
    if type(result) is Varying:
        result.formula = function, *operands
    return result


def _named(value: Any, name: str, wrapper: WrapperCode, is_type_settled: bool = False) -> Any:
    if type(value) not in NUMBER_TYPES:
        wrapper.require_equal(name, value)
        wrapper.has_decided = True
        return value
    if not is_type_settled:
        wrapper.require_type(name, value)
    return Varying(value, name, wrapper)


def _binary(name: str, is_reflected: bool) -> Callable[[Varying, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Varying, other: Any) -> Any:
        if isinstance(other, Traced):
            return NotImplemented
        return compute(function, *((other, self) if is_reflected else (self, other)))

    return method


def _define_operators() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Varying, f"__{name}__", method)

    for name in ARITHMETIC | COMPARISONS:
        define(name, _binary(name, False))
    for name in ARITHMETIC:
        define(f"r{name}", _binary(name, True))
    function: Any
    for function in (operator.neg, operator.pos, operator.invert, abs):
        define(function.__name__, lambda *operands, f=function: compute(f, *operands))
    for function in (operator.index, int, float, hash):
        define(function.__name__, lambda self, f=function: f(self.pin()))


_define_operators()
