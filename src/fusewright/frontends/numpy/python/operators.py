"""Python's operators, for every kind of value."""

from __future__ import annotations

import itertools
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.frontends.numpy.complexes import is_complex
from fusewright.frontends.numpy.graph_breaks import GraphBreak
from fusewright.frontends.numpy.lazy import PYTHON_TYPES, Arraylike, is_lazy
from fusewright.frontends.numpy.python import containers, iteration, merging, numbers, objects
from fusewright.frontends.numpy.python.heap import DICTS, compares_by_identity, has_type
from fusewright.frontends.numpy.python.instructions import is_in, is_not_in
from fusewright.frontends.numpy.python.values import (
    Bound,
    Choice,
    Cursor,
    External,
    Function,
    Instance,
    Range,
)
from fusewright.frontends.numpy.scalars import (
    ARITHMETIC,
    COMPARISONS,
    NUMBER_TYPES,
    OUT_OF_PLACE,
    Varying,
    compute,
    is_host_number,
    pinned,
)
from fusewright.frontends.numpy.trees import is_tuple, leaves

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

_NAMES = (*ARITHMETIC, "matmul", *COMPARISONS, "neg", "pos", "invert", "abs")
OPERATORS = {getattr(operator, f"__{name}__"): name for name in _NAMES} | {abs: "abs"}
_CONSTANTS = (str, bytes, type(None), type(...), np.dtype, range, frozenset)


def is_constant(x: Any) -> bool:
    """Whether Python's operators on it, and NumPy's functions, run none of the user's code."""
    return has_type(x, _CONSTANTS) or is_host_number(x) or type(x) is type


def operate(reader: Interpreter, function: Any, operands: list[Any]) -> Any:
    first, last = operands[0], operands[-1]
    if function is operator.getitem:
        return containers.load(reader, first, last)
    if function in (operator.is_, operator.is_not):
        return _are_identical(reader, first, last) == (function is operator.is_)
    if function in (is_in, is_not_in):
        found = containers.contains(reader, last, first)
        return found if function is is_in else negation(reader, found)
    if function is operator.not_:
        return negation(reader, truth(reader, first))
    if function in OUT_OF_PLACE:
        return _in_place(reader, function, first, last)
    if any(type(x) is Choice for x in operands):
        return merging.for_each_kind(
            reader, lambda *xs: operate(reader, function, list(xs)), operands
        )
    if all(map(is_host_number, operands)):
        is_size = [type(x) is int or (type(x) is Varying and x.size is not None) for x in operands]
        if (
            all(is_size)
            and any(type(x) is Varying for x in operands)
            and (size := numbers.on_sizes(reader.trace, function, operands)) is not None
        ):
            return size
        return compute(function, *operands)
    if all(numbers.kind_of(x) in PYTHON_TYPES and not is_complex(x) for x in operands):
        return numbers.operate(reader.trace, function, operands)
    if (result := _by_method(reader, function, operands)) is not NotImplemented:
        return result
    if any(isinstance(x, Arraylike) for x in operands):
        if any(x._is_python for x in operands if isinstance(x, Arraylike)) and not all(
            isinstance(x, Arraylike) or is_host_number(x) for x in operands
        ):
            return _with_sequence(reader, function, operands)
        return reader.call_library(operator.abs if function is abs else function, operands, {})
    return _with_sequence(reader, function, operands)


def _with_sequence(reader: Interpreter, function: Any, operands: list[Any]) -> Any:
    heap = reader.heap
    opened, name = [heap.opened(x) for x in operands], OPERATORS[function]
    for x, method in itertools.product(opened, (f"__{name}__", f"__r{name}__")):
        if is_tuple(x) and objects.lookup(type(x), method) is not objects.lookup(tuple, method):
            raise GraphBreak(objects.reason_for(x))
    if (
        function in (operator.add, operator.mul)
        and any(type(x) is list or is_tuple(x) for x in opened)
        and all(type(x) is list or is_tuple(x) or numbers.kind_of(x) in (int, bool) for x in opened)
    ):
        return reader.own(
            function(*(x if isinstance(x, list | tuple) else operator.index(x) for x in opened))
        )
    if function in (operator.eq, operator.ne):
        kinds = [objects.class_of(x) for x in opened]
        if (
            any(kinds)
            and all(kind is None or compares_by_identity(kind) for kind in kinds)
            and all(
                kind or x is None or type(x) is str for kind, x in zip(kinds, opened, strict=True)
            )
        ):
            return _are_identical(reader, *operands) == (function is operator.eq)
    plain = heap.plain(opened)
    if function is operator.mod and type(plain[0]) is str:
        containers.printable(reader, leaves(plain))
    for x in leaves(plain):
        if not is_constant(x):
            raise GraphBreak(objects.reason_for(x))
    if any(has_type(x, np.generic) for x in pinned(opened) if not isinstance(x, list | tuple)):
        return reader.call_library(function, operands, {})
    is_comparison = name in COMPARISONS
    return reader.own(function(*(plain if is_comparison else pinned(plain))))


def _by_method(reader: Interpreter, function: Any, operands: list[Any]) -> Any:
    """The operator of one of the user's classes, where there is no doubt which method applies."""
    name, (first, *rest) = OPERATORS[function], operands
    kinds = {objects.class_of(x) for x in operands} - {None}
    if len(kinds) != 1 or any(kind and issubclass(kind, np.ndarray) for kind in kinds):
        return NotImplemented
    method = objects.special_method(reader, first, f"__{name}__")
    if method is None and rest and numbers.kind_of(first) in PYTHON_TYPES and name in ARITHMETIC:
        method, rest = objects.special_method(reader, rest[0], f"__r{name}__"), [first]
    if method is None:
        return NotImplemented
    result = reader.call(method, rest, {})
    if result is NotImplemented:
        raise GraphBreak(objects.reason_for(method.owner))
    return result


def _in_place(reader: Interpreter, function: Any, target: Any, value: Any) -> Any:
    plain, kind = OUT_OF_PLACE[function], objects.class_of(target) or type(target)
    if isinstance(target, Arraylike) and not target._is_scalar:
        if type(value) is not Choice:
            return reader.call_library(function, [target, value], {})
        result = operate(reader, plain, [target, value])
        reader.call_library(np.copyto, [target, result], {})
        return target
    if kind is list and function is operator.iadd:
        containers.call_method(reader, target, "extend", [value], {})
        return target
    name = f"__i{OPERATORS[plain]}__"
    if (method := objects.special_method(reader, target, name)) and (
        result := reader.call(method, [value], {})
    ) is not NotImplemented:
        return result
    if (objects.class_of(target) or kind in (list, dict)) and hasattr(kind, name):
        raise GraphBreak(objects.reason_for(target))
    return operate(reader, plain, [target, value])


def _are_identical(reader: Interpreter, a: Any, b: Any) -> bool:
    if a is b and type(a) not in NUMBER_TYPES:  # a guard tests only a number's value
        return True
    if any(x is None or x is ... or has_type(x, type) for x in (a, b)):
        return False
    if all(type(x) in (bool, np.bool_) for x in (a, b)):
        return False
    sources = [x.source if type(x) is External else getattr(x, "_source", None) for x in (a, b)]
    is_scalar = [type(x) is Choice or numbers.kind_of(x) is not None for x in (a, b)]
    if all(sources) and not any(objects.class_of(x) in (str, bytes, tuple) for x in (a, b)):
        reader.heap.wrapper.require(f"{sources[0]} is not {sources[1]}")
        return False
    has_identity = [
        type(x) in (External, Instance, list, dict) or isinstance(x, Arraylike) for x in (a, b)
    ]
    is_copy = any(is_lazy(x) and x._place and x._place.storage.originals for x in (a, b))
    is_text = any(objects.class_of(x) in (str, bytes, tuple) for x in (a, b))
    is_function = [callable(x) and not isinstance(x, Arraylike) for x in (a, b)]
    if all(is_scalar) or is_copy or is_text or not (any(has_identity) or all(is_function)):
        raise GraphBreak("it compares the identity of values that a kernel does not keep")
    return False


def truth(reader: Interpreter, x: Any) -> Any:
    """A bool, which is lazy if it depends on data."""
    if type(x) is Choice:
        x = x.value
    if is_lazy(x):
        return numbers.truth(reader.trace, x)
    if isinstance(x, Arraylike):
        return truth(reader, reader.call_library(operator.ne, [x, 0], {}))
    if type(x) is Range:
        return truth(reader, containers.length(reader, x))
    if type(x) is Cursor:
        raise GraphBreak("it takes the truth of an iterator or of a dict's view")
    kind = objects.class_of(x)
    if kind is None or is_tuple(x):
        return type(x) in (Function, Bound) or bool(x)
    if kind in (list, tuple, str, set, *DICTS) and not x.has_grown:
        reader.heap.wrapper.require(x.source if x.value else f"not {x.source}")
        return reader.heap.note_read(bool(x.value), is_flag=False)
    for name in ("__bool__", "__len__"):
        if method := objects.special_method(reader, x, name):
            return truth(reader, reader.call(method, [], {}))
        if objects.lookup(kind, name) is not objects.MISSING:
            raise GraphBreak(objects.reason_for(x))
    return True


def negation(reader: Interpreter, x: Any) -> Any:
    return numbers.negation(reader.trace, x) if is_lazy(x) else not x


def unpack(reader: Interpreter, x: Any, before: int, after: int | None) -> list[Any]:
    items = list(x) if type(x) is tuple else iteration.listed(reader, x)
    if len(items) < before + (after or 0) or (after is None and len(items) > before):
        raise GraphBreak("it unpacks another number of values")
    if after is not None:
        end = len(items) - after
        items[before:end] = [reader.own(items[before:end])]
    return items
