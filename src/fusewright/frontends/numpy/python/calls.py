"""Calls: of the user's functions, which are read in turn, and of NumPy's, which have rules."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import site
import sysconfig
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.frontends.numpy.graph_breaks import GraphBreak
from fusewright.frontends.numpy.lazy import Arraylike
from fusewright.frontends.numpy.python import containers, merging, objects
from fusewright.frontends.numpy.python.builtins import BUILTINS
from fusewright.frontends.numpy.python.cfg import cfg_of
from fusewright.frontends.numpy.python.heap import has_type, package_of
from fusewright.frontends.numpy.python.instructions import ASYNCHRONOUS
from fusewright.frontends.numpy.python.operators import OPERATORS, is_constant
from fusewright.frontends.numpy.python.values import (
    Bound,
    Choice,
    External,
    Frame,
    Function,
    Generator,
    Instance,
    JitFunction,
    Quiet,
)
from fusewright.frontends.numpy.rules import constants
from fusewright.frontends.numpy.scalars import compute, current, is_host_number, pinned
from fusewright.frontends.numpy.trace import RULES, name_of
from fusewright.frontends.numpy.trees import leaves

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

_DEEPEST_CALL = 24
_READABLE = ("enum", "dataclasses")  # of the standard library
_SILENCED: Any = np.errstate(all="ignore")(len)
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_readable(function: FunctionType, home: str) -> bool:
    """Reading another library's function would be right too, but it is seldom worth the time."""
    file, package = function.__code__.co_filename, package_of(function)
    is_library = file.startswith((*_LIBRARIES, "<frozen")) and package not in (home, *_READABLE)
    return not is_library and type(function.__globals__) is dict


def call(reader: Interpreter, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    kind = type(function)
    if kind is Bound:
        if type(function.function) is not str:
            return call(reader, function.function, [function.owner, *args], kwargs)
        return _call_method(reader, function.owner, function.function, args, kwargs)
    if kind is Function:
        return _enter(reader, function, args, kwargs)
    if kind in (External, Instance):
        return _call_object(reader, function, args, kwargs)
    if function is Quiet.METHOD:
        return None
    if not callable(function):
        raise GraphBreak("it calls something that is no function")
    if function in BUILTINS:
        return BUILTINS[function](reader, *args, **kwargs)
    if has_type(function, type) and function.__module__.partition(".")[0] != "numpy":
        return objects.construct(reader, function, args, kwargs)
    return call_library(reader, function, args, kwargs)


def _call_method(
    reader: Interpreter, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    if is_host_number(owner):
        if not has_type(current(owner), np.generic):
            if name not in ("conjugate", "is_integer", "bit_length", "bit_count") or args or kwargs:
                raise GraphBreak(f"{name} is not compiled")
            return compute(getattr(type(current(owner)), name), owner)
        owner = reader.trace.number(owner)
    if isinstance(owner, Arraylike):
        dunder = getattr(operator, name, None) if name.startswith("__") else None
        if dunder in BUILTINS:
            return BUILTINS[dunder](reader, owner, *args, **kwargs)
        return call_library(reader, name, [owner, *args], kwargs)
    return containers.call_method(reader, owner, name, args, kwargs)


def _call_object(reader: Interpreter, x: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    heap, kind = reader.heap, objects.class_of(x)
    if kind is FunctionType:
        if _only_silences(x.value):
            heap.wrapper.require_same(x.source, x.value)
            return call(reader, heap.part(x, "__wrapped__"), args, kwargs)
        if not is_readable(x.value, reader.options.home):
            heap.wrapper.require_same(f"{x.source}.__code__", x.value.__code__)
            raise GraphBreak(f"{x.value.__name__} is not compiled")
        return _enter(reader, _read_function(reader, x), args, kwargs)
    if kind is functools.partial:
        function, first, named = (
            heap.opened(heap.part(x, name)) for name in ("func", "args", "keywords")
        )
        return call(reader, function, [*first, *args], named | kwargs)
    if kind and issubclass(kind, JitFunction):
        return call(reader, heap.part(x, "__wrapped__"), args, kwargs)
    if method := objects.special_method(reader, x, "__call__"):
        return call(reader, method, args, kwargs)
    is_builtin = type(x) is External and "function" in type(x.value).__name__
    raise GraphBreak(
        f"{x.value.__name__ if is_builtin else kind and kind.__name__} is not compiled"
    )


def _only_silences(function: FunctionType) -> bool:
    """Whether it is `np.errstate` as a decorator, which asks for no more than warnings."""
    if function.__code__ is not _SILENCED.__code__:
        return False
    states = [
        x for x in inspect.getclosurevars(function).nonlocals.values() if type(x) is np.errstate
    ]
    with copy.copy(states[0]) if states else np.errstate(all="raise"):
        return set(np.geterr().values()) <= {"ignore", "warn"}


def _read_function(reader: Interpreter, x: External) -> Function:
    """Its code is guarded and not its identity, so that each new closure needs no new plan."""
    heap, wrapper, real = reader.heap, reader.heap.wrapper, x.value
    wrapper.require_same(f"{x.source}.__code__", real.__code__)
    if wrapper.constants.get(x.source) is not real:
        wrapper.require_same(f"{x.source}.__globals__", real.__globals__)
    cells = [
        heap.load(cell, f"{x.source}.__closure__[{k}]", (x.path, k))
        if wrapper.constants.get(x.source) is not real
        else heap.fixed(cell)
        for k, cell in enumerate(real.__closure__ or ())
    ]
    for cell in cells:  # it may be one of the variables of the frame that the region is part of
        for own, (_, source) in reader.own_cells.items():
            wrapper.require(f"{cell.source} {'is' if own == id(cell.value) else 'is not'} {source}")
    closure = tuple(reader.own_cells.get(id(cell.value), (cell,))[0] for cell in cells)
    namespaces = heap.fixed(real.__globals__), heap.fixed(real.__builtins__)
    return Function(real.__code__, *namespaces, closure, x, x)


def _enter(reader: Interpreter, function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
    code = function.code
    if code.co_flags & ASYNCHRONOUS or len(reader.frames) >= _DEEPEST_CALL:
        raise GraphBreak(f"{code.co_name} is a coroutine, or calls itself too deeply")
    variables = _bind(reader, function, args, kwargs)
    closure = dict(zip(code.co_freevars, function.closure, strict=True))
    frame = Frame(
        cfg_of(code),
        function.globals,
        function.builtins,
        reader.trace.scope,
        variables,
        closure,
    )
    if code.co_flags & inspect.CO_GENERATOR:
        return Generator(frame)
    reader.enter(frame)
    return frame.stack[-1]


def _bind(
    reader: Interpreter, function: Function, args: list[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    code, heap = function.code, reader.heap
    count, end = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    names, rest = code.co_varnames[:end], list(code.co_varnames[end:])
    variables, others = dict(zip(names[:count], args, strict=False)), {}
    wrong = GraphBreak(f"the arguments do not fit {code.co_name}")
    for name, value in kwargs.items():
        if name not in names[code.co_posonlyargcount :]:
            others[name] = value
        elif (
            variables.setdefault(name, value) is not value or name in names[: min(len(args), count)]
        ):
            raise wrong

    def defaults(held: Any, attribute: str) -> Any:
        is_real = type(held) is External and type(held.value) is FunctionType
        return heap.opened(heap.part(held, attribute) if is_real else held) or ()

    try:
        for k, name in enumerate(names):
            if name not in variables and k < count:
                variables[name] = defaults(function.defaults, "__defaults__")[k - count]
            elif name not in variables:
                variables[name] = defaults(function.keyword_defaults, "__kwdefaults__")[name]
    except (LookupError, TypeError):
        raise wrong from None
    if code.co_flags & inspect.CO_VARARGS:
        variables[rest.pop(0)] = tuple(args[count:])
    elif len(args) > count:
        raise wrong
    if code.co_flags & inspect.CO_VARKEYWORDS:
        variables[rest.pop(0)] = reader.own(others)
    elif others:
        raise wrong
    return variables


def call_library(
    reader: Interpreter, function: Any, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """A function of NumPy or SciPy, an operator, or the name of an array's method."""
    trace, heap = reader.trace, reader.heap
    if not (function in RULES or isinstance(function, str) or constants.is_pure(function)):
        raise GraphBreak(f"{name_of(function)} is not compiled")
    if any(type(x) is Choice for x in args):
        return merging.for_each_kind(
            reader, lambda *xs: call_library(reader, function, list(xs), kwargs), args
        )
    args, kwargs = heap.plain(args), heap.plain(kwargs)
    if isinstance(function, np.ufunc) and len(args) > function.nin and "out" not in kwargs:
        args, kwargs = args[: function.nin], {"out": tuple(args[function.nin :]), **kwargs}
    if isinstance(getattr(function, "__self__", function), np.ufunc) and "out" in kwargs:
        out = kwargs["out"] if type(kwargs["out"]) is tuple else (kwargs["out"],)
        kwargs = kwargs | {"out": out}
    operands = list(leaves((args, kwargs)))
    for x in operands:
        if not isinstance(x, Arraylike) and not is_constant(x) and not has_type(x, type):
            raise GraphBreak(objects.reason_for(x))
    reader.attempt = function, args, kwargs
    if any(isinstance(x, Arraylike) for x in operands):
        result = trace.dispatch(function, args, kwargs)
    elif function in OPERATORS:
        result = constants.adopted(trace, function(*pinned(args)))
    else:
        result = constants.without_arrays(trace, function, args, kwargs)
    return reader.own(constants.adopted(trace, result))
