"""What Python's built-in functions mean. Each takes the interpreter, and then its own arguments."""

from __future__ import annotations

import cmath
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.frontends.numpy import complexes
from fusewright.frontends.numpy.graph_breaks import GraphBreak
from fusewright.frontends.numpy.lazy import Arraylike, is_lazy
from fusewright.frontends.numpy.python import containers, iteration, merging, numbers, objects
from fusewright.frontends.numpy.python.iteration import NOTHING
from fusewright.frontends.numpy.python.operators import OPERATORS, is_constant
from fusewright.frontends.numpy.python.values import (
    Bound,
    Choice,
    Cursor,
    External,
    Function,
    Generator,
    Quiet,
    Range,
    Super,
)
from fusewright.frontends.numpy.scalars import (
    OUT_OF_PLACE,
    compute,
    current,
    is_host_number,
    pinned,
)
from fusewright.frontends.numpy.trace import name_of
from fusewright.frontends.numpy.trees import is_named_tuple, leaves
from fusewright.operators.arithmetic import isfinite, not_equal

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

# The types of the items for which `sum` keeps the rounding error.
_COMPENSATED = [
    kind for kind, since in ((float, (3, 12)), (int, (3, 14))) if sys.version_info >= since
]
_FLOATS = (np.float32, np.float64)
BUILTINS: dict[Any, Callable[..., Any]] = {
    len: containers.length,
    iter: iteration.iterate,
    zip: iteration.zipped,
    map: iteration.mapped,
    enumerate: iteration.enumerated,
    itertools.product: iteration.product,
    itertools.pairwise: iteration.pairwise,
    itertools.chain: iteration.chain,
    itertools.combinations: iteration.combinations,
    np.ndindex: iteration.coordinates,
    np.ndenumerate: iteration.elements,
    reversed: iteration.backwards,
    bool: lambda reader, x=False, /: reader.truth(x),
    list: lambda reader, x=(), /: reader.own(iteration.listed(reader, x)),
    tuple: lambda reader, x=(), /: tuple(iteration.listed(reader, x)),
    slice: lambda reader, *parts: slice(*parts),
    pow: lambda reader, a, b, /: reader.operate(operator.pow, [a, b]),
    setattr: lambda reader, x, name, value, /: objects.store(
        reader, x, reader.heap.key(name), value
    ),
    object.__init__: lambda reader, x, /: None,
    object.__setattr__: lambda reader, x, name, value, /: objects.store(
        reader, x, reader.heap.key(name), value, is_raw=True
    ),
    **{
        function: lambda reader, *operands, function=function: reader.operate(
            function, list(operands)
        )
        for function in (*OPERATORS, *OUT_OF_PLACE, operator.getitem, operator.not_)
    },
}


def builtin(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A function that is listed with others takes itself as a first argument."""

    def register(meaning: Callable[..., Any]) -> Callable[..., Any]:
        for function in functions:
            BUILTINS[function] = (
                functools.partial(meaning, function) if len(functions) > 1 else meaning
            )
        return meaning

    return register


@builtin(range)
def _range(reader: Interpreter, *bounds: Any) -> Range:
    parts = [x.value if type(x) is Choice else x for x in bounds]
    for x in parts:
        if np.dtype(numbers.kind_of(x) or float).kind not in "iu":
            raise GraphBreak("a range needs integers")
    start, stop, step = (0, *parts, 1) if len(parts) == 1 else (*parts, 1)[: max(len(parts), 3)]
    if not is_lazy(step) and step == 0:
        raise GraphBreak("a range has a step of 0")
    return Range(start, stop, step)


@builtin(np.errstate)
def _error_state(reader: Interpreter, **modes: Any) -> Quiet:
    is_known = modes.keys() <= {"all", *np.geterr()}
    if not is_known or any(reader.heap.opened(x) != "ignore" for x in modes.values()):
        raise GraphBreak("numpy.errstate asks for floating-point errors")
    return Quiet.MANAGER


@builtin(str, format)
def _text(function: Any, reader: Interpreter, *args: Any) -> Any:
    return function(*containers.printable(reader, args))


@builtin(dict)
def _dict(reader: Interpreter, *args: Any, **kwargs: Any) -> Any:
    made = reader.own({})
    containers.call_method(reader, made, "update", list(args), kwargs)
    return made


@builtin(tuple.__new__)
def _new_tuple(reader: Interpreter, kind: Any, items: Any, /) -> Any:
    if not is_named_tuple(kind) or objects.lookup(kind, "__del__") is not objects.MISSING:
        raise GraphBreak(f"it makes a {kind.__name__}")
    return tuple.__new__(kind, iteration.listed(reader, items))


@builtin(next)
def _next(reader: Interpreter, iterator: Any, default: Any = NOTHING, /) -> Any:
    item = iteration.advance(reader, iterator)
    if item is iteration.EXHAUSTED and default is NOTHING:
        raise GraphBreak("an iterator is exhausted")
    return default if item is iteration.EXHAUSTED else item


@builtin(sum)
def _sum(reader: Interpreter, iterable: Any, /, start: Any = 0) -> Any:
    """Since 3.12, Python also sums the rounding errors of its own floats, and adds them last."""

    def plus(a: Any, b: Any) -> Any:
        return reader.operate(operator.add, [a, b])

    def minus(a: Any, b: Any) -> Any:
        return reader.operate(operator.sub, [a, b])

    def add(state: tuple[Any, Any], item: Any) -> tuple[Any, Any]:
        (before, error), total = state, plus(state[0], item)
        if numbers.kind_of(item) in _COMPENSATED and _kinds_of(total) == {float}:
            part = minus(total, before)
            error = plus(error, plus(minus(before, minus(total, part)), minus(item, part)))
        return total, error

    total, error = iteration.fold(reader, add, iterable, (start, 0.0))
    if not is_lazy(error):
        return total if type(error) is float and not error else plus(total, compute(_finite, error))
    node = reader.trace.read(error)
    return merging.select(
        reader.trace, isfinite(node) & not_equal(node, 0), plus(total, error), total
    )


def _finite(error: float) -> float:
    return error if error and math.isfinite(error) else -0.0


def _kinds_of(x: Any) -> set[Any]:
    return set(x.kinds) if type(x) is Choice else {numbers.kind_of(x)}


@builtin(math.prod)
def _product(reader: Interpreter, iterable: Any, /, *, start: Any = 1) -> Any:
    return iteration.fold(
        reader, lambda *pair: reader.operate(operator.mul, list(pair)), iterable, start
    )


@builtin(functools.reduce)
def _reduce(reader: Interpreter, function: Any, iterable: Any, initial: Any = NOTHING, /) -> Any:
    return iteration.fold(
        reader, lambda *pair: reader.call(function, list(pair), {}), iterable, initial
    )


@builtin(min, max)
def _extreme(function: Any, reader: Interpreter, *args: Any) -> Any:
    def better(best: Any, item: Any) -> Any:
        if is_host_number(best) and type(current(best)) is type(current(item)):
            return compute(function, best, item)
        if (size := numbers.lesser_or_greater(reader.trace, function, best, item)) is not None:
            return size
        wins = reader.truth(
            reader.operate(operator.lt if function is min else operator.gt, [item, best])
        )
        if not is_lazy(wins):
            return item if wins else best
        if not all(type(x) is Choice or numbers.kind_of(x) for x in (best, item)):
            raise GraphBreak(f"{function.__name__} chooses between arrays")
        return merging.select(reader.trace, reader.trace.read(wins), item, best)

    return iteration.fold(reader, better, args[0] if len(args) == 1 else args, NOTHING)


@builtin(any, all)
def _any_or_all(function: Any, reader: Interpreter, iterable: Any, /) -> Any:
    if is_lazy(iterable) and iterable.ndim == 1:
        return reader.truth(getattr(np, function.__name__)(iterable))
    result: Any = function is all
    combine, state = operator.and_ if function is all else operator.or_, None
    for item in iteration.each(reader, iterable):
        if state not in (None, (reader.trace.writes, reader.changes)):
            raise GraphBreak(f"{function.__name__} may stop before an item that changes something")
        holds = reader.truth(item)
        if holds is (function is any):
            return holds
        result = reader.operate(combine, [result, holds])
        state = (reader.trace.writes, reader.changes) if is_lazy(result) else None
    return result


@builtin(sorted)
def _sorted(reader: Interpreter, iterable: Any, /, *, reverse: Any = False) -> Any:
    items = reader.heap.key(tuple(iteration.listed(reader, iterable)))
    return reader.own(sorted(items, reverse=reader.heap.key(reverse)))


@builtin(divmod)
def _divmod(reader: Interpreter, a: Any, b: Any, /) -> Any:
    if not all(numbers.kind_of(x) for x in (a, b)):
        return reader.call_library(divmod, [a, b], {})
    return tuple(reader.operate(function, [a, b]) for function in (operator.floordiv, operator.mod))


_PURE_MATH = [
    f for name, f in vars(math).items() if callable(f) and name not in ("prod", "__loader__")
]


@builtin(float, complex, operator.index, *numbers.ROUNDINGS, *_PURE_MATH)
def _on_numbers(function: Any, reader: Interpreter, *args: Any) -> Any:
    trace = reader.trace
    if any(type(x) is Choice for x in args):
        return merging.for_each_kind(reader, functools.partial(_on_numbers, function, reader), args)
    operands = reader.heap.plain(list(args))
    if all(map(is_constant, leaves(operands))):
        return compute(function, *operands)
    if not all(is_host_number(x) or (isinstance(x, Arraylike) and not x.ndim) for x in operands):
        raise GraphBreak(f"{name_of(function)} needs numbers")
    if function is complex:
        return complexes.python_number(trace, *operands)
    if not any(map(complexes.is_complex, operands)):
        if function in numbers.FLOAT_FUNCTIONS:
            return numbers.math_function(trace, function, operands)
        if len(operands) == 1 and function is float:
            return numbers.to_float(trace, operands[0])
        if len(operands) == 1 and function in numbers.ROUNDINGS:
            if function is int or operands[0]._kind in (int, float, np.float64):
                return numbers.to_integer(trace, numbers.ROUNDINGS[function], operands[0])
            if function is not math.trunc and operands[0]._kind in (np.float32, np.int32):
                return numbers.to_integer(trace, numbers.ROUNDINGS[function], operands[0])
        if function is round and len(operands) == 2 and numbers.kind_of(operands[0]) in _FLOATS:
            return np.round(*operands)
        if function is math.gcd and len(operands) == 2:
            return numbers.common_divisor(trace, *operands)
        if function is operator.index and operands[0].dtype.kind in "iu":
            return numbers.to_integer(trace, "trunc", operands[0])
    raise GraphBreak(f"{name_of(function)} is not compiled")


@builtin(cmath.exp, cmath.sqrt)
def _on_complex(function: Any, reader: Interpreter, x: Any, /) -> Any:
    if is_host_number(x):
        return compute(function, x)
    trace, z = reader.trace, _on_numbers(complex, reader, x)
    result = getattr(np, function.__name__)(z)
    trace.refuse_if(trace.read(~np.isfinite(result)))  # Python may raise an error
    return complexes.python_number(trace, result)


@builtin(type)
def type_of(reader: Interpreter, x: Any, /) -> type:
    if isinstance(x, Arraylike):
        return x._kind or x._class
    known = {Range: range, Function: FunctionType}.get(type(x)) or objects.class_of(x)
    if known is None and type(x) in (Choice, Cursor, Generator, Bound, Quiet, Super):
        raise GraphBreak("it asks for a type that is not known")
    return known or type(current(x))


@builtin(isinstance)
def _is_instance(reader: Interpreter, x: Any, classes: Any, /) -> Any:
    if type(x) is Choice:
        return merging.for_each_kind(reader, lambda one: _is_instance(reader, one, classes), [x])
    if objects.lookup(type_of(reader, x), "__class__") is not objects.lookup(object, "__class__"):
        raise GraphBreak("an object has a `__class__` of its own")
    return _is_subclass(reader, type_of(reader, x), classes)


@builtin(issubclass)
def _is_subclass(reader: Interpreter, kind: Any, classes: Any, /) -> bool:
    classes, wrapper = reader.heap.plain(classes), reader.heap.wrapper
    for x in leaves(classes):
        if type(x) is not type and type(x).__module__ not in ("abc", "enum", "types"):
            raise GraphBreak("a class makes its own tests of instances")
    holds = issubclass(kind, classes)
    if any(type(x) is not type for x in leaves(classes)):  # classes can be registered later
        wrapper.require_same(
            wrapper.call(issubclass, *map(wrapper.constant, (kind, classes))), holds
        )
    return holds


@builtin(np.isscalar)
def _is_scalar(reader: Interpreter, x: Any, /) -> bool:
    if type(x) is Choice or numbers.kind_of(x):
        return True
    if isinstance(x, Arraylike) or x is None or type_of(reader, x) in (list, tuple, dict):
        return False
    raise GraphBreak(objects.reason_for(x))


@builtin(callable)
def _is_callable(reader: Interpreter, x: Any, /) -> bool:
    return type(x) is Bound or objects.lookup(type_of(reader, x), "__call__") is not objects.MISSING


@builtin(getattr)
def _attribute(reader: Interpreter, x: Any, name: Any, default: Any = NOTHING, /) -> Any:
    depth = len(reader.frames)
    try:
        return objects.load(reader, x, reader.heap.key(name))
    except objects.NoAttribute as missing:
        if default is NOTHING or missing.origin or len(reader.frames) != depth:
            raise
        return default


@builtin(hasattr)
def _has_attribute(reader: Interpreter, x: Any, name: Any, /) -> bool:
    if type(x) is not External and (x is None or type(x) in (list, tuple, dict, str)):
        return hasattr(x, pinned(reader.heap.key(name)))
    return _attribute(reader, x, name, objects.MISSING) is not objects.MISSING


@builtin(super)
def _super(reader: Interpreter, *args: Any) -> Super:
    if not args:
        frame = reader.frames[-1]
        first = frame.cfg.code.co_varnames[0]
        args = reader.cell_contents(frame.closure["__class__"]), reader.bound_variable(frame, first)
    return Super(*args)
