"""Attributes: of arrays, modules, classes and plain objects."""

from __future__ import annotations

from collections import namedtuple
from types import (
    DynamicClassAttribute,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.frontends.numpy.graph_breaks import GraphBreak
from fusewright.frontends.numpy.lazy import Arraylike
from fusewright.frontends.numpy.python import merging
from fusewright.frontends.numpy.python.heap import DICTS, has_type, package_of
from fusewright.frontends.numpy.python.values import (
    Bound,
    Choice,
    External,
    Instance,
    JitFunction,
    Range,
    Super,
)
from fusewright.frontends.numpy.rules import masks
from fusewright.frontends.numpy.scalars import compute, current, is_host_number
from fusewright.frontends.numpy.trees import is_named_tuple, is_tuple

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

MISSING = object()
_FIELD = type(vars(namedtuple("_FIELD", "x"))["x"])
_PLAIN_READERS = [vars(x).get("__getattribute__") for x in (object, SimpleNamespace, tuple)]
_PLAIN_WRITERS = [vars(x).get("__setattr__") for x in (object, SimpleNamespace)]
_DATA = (np.dtype, np.finfo, np.iinfo, np.ufunc, slice, range, Range)  # their attributes are fixed
_MEASURES = ("shape", "ndim", "size", "dtype", "itemsize", "nbytes")


class NoAttribute(GraphBreak):
    """Python would raise an AttributeError."""


def lookup(kind: type, name: str, after: type | None = None) -> Any:
    classes = kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 :]
    return next((vars(base)[name] for base in classes if name in vars(base)), MISSING)


def class_of(owner: Any) -> type | None:
    """For an object that may be of one of the user's classes."""
    if type(owner) is Instance:
        return owner.kind
    if type(owner) is External:
        return type(owner.value)
    return type(owner) if is_tuple(owner) else None


def load(reader: Interpreter, owner: Any, name: str) -> Any:
    heap = reader.heap
    if type(owner) is Choice:
        return merging.for_each_kind(reader, lambda x: load(reader, x, name), [owner])
    if isinstance(owner, Arraylike) or is_host_number(owner):
        return _of_array(reader, owner, name)
    if type(owner) is ModuleType:
        members = heap.fixed(vars(owner))
        if name not in members.value and not heap.has(members, name):
            raise GraphBreak(f"the module has not loaded .{name}, or computes it")
        return heap.item(members, name)
    if has_type(owner, type):
        return _of_class(reader, owner, name)
    if has_type(owner, _DATA) and not name.startswith("_"):
        return getattr(owner, name)
    if type(owner) is Super:
        kind: Any = owner.owner if has_type(owner.owner, type) else class_of(owner.owner)
        return _bound_member(reader, kind, lookup(kind, name, owner.after), name, owner)
    if is_named_tuple(class_of(owner) or object) and name == "_replace":
        member = lookup(class_of(owner) or object, name)
        if type(member) is FunctionType and package_of(member) == "collections":
            return Bound(name, owner)
    kind = class_of(owner) or type(owner)
    if kind in (list, tuple, str, *DICTS) and hasattr(kind, name):
        return _method_of(kind, name, owner)
    if class_of(owner) is None or lookup(kind, "__getattribute__") not in _PLAIN_READERS:
        if issubclass(kind, np.ndarray):
            raise GraphBreak(reason_for(owner))
        raise GraphBreak(f"it reads .{name} of an object that only Python can read")
    return _of_object(reader, owner, kind, name)


def reason_for(x: Any) -> str:
    """Why an operand is not understood."""
    kind = class_of(x)
    if kind is np.ndarray:
        return f"the data type {x.value.dtype} is not supported"
    if kind and issubclass(kind, np.ndarray):
        return f"{kind.__name__} is a subclass of ndarray"
    return f"an operand is of type {kind.__name__}" if kind else "an operand is no array or number"


def _method_of(kind: type, name: str, owner: Any) -> Any:
    """For a built-in type."""
    if name == "__class__":
        return kind
    if not has_type(getattr(kind, name), MethodDescriptorType | WrapperDescriptorType):
        raise GraphBreak(f"it reads .{name} of a {kind.__name__}")
    return Bound(name, owner)


def _of_array(reader: Interpreter, x: Any, name: str) -> Any:
    kind = type(current(x)) if is_host_number(x) else x._kind or np.ndarray
    if isinstance(x, Arraylike) and x._has_attributes_of_its_own and name not in _MEASURES[:3]:
        raise GraphBreak(f".{name} is not compiled for a {x._class.__name__}")
    if not hasattr(kind, name):
        raise NoAttribute(f"there is no attribute {name!r}")
    if callable(getattr(kind, name)):
        return _method_of(kind, name, x)
    if (selection := masks.selection_of(x)) and name in ("shape", "size") and x.ndim == 1:
        length = masks.length(reader.trace, selection)
        return length if name == "size" else (length,)
    if is_host_number(x):
        if name in ("real", "imag"):
            return compute(getattr(np, name), x)
        x = reader.trace.number(x)
    return getattr(x, name) if name in _MEASURES else reader.trace.dispatch(name, (x,), {})


def _of_class(reader: Interpreter, kind: type, name: str) -> Any:
    heap, member = reader.heap, lookup(kind, name)
    if name == "__name__":
        return heap.part(heap.fixed(kind), name)
    if type(member) in (FunctionType, staticmethod) or has_type(member, JitFunction):
        return heap.part(heap.fixed(kind), name)
    if type(member) is classmethod and type(member.__func__) is FunctionType:
        return heap.part(heap.fixed(kind), name)
    is_member = has_type(member, DynamicClassAttribute) and name in getattr(
        kind, "_member_map_", ()
    )
    is_plain = member is not MISSING and not hasattr(type(member), "__get__")
    if kind in (object, tuple) and member is not MISSING:
        return getattr(kind, name)
    if lookup(type(kind), name) is not MISSING or not (is_plain or is_member):
        raise GraphBreak(f"it reads .{name} of the class {kind.__name__}")
    return heap.part(heap.fixed(kind), name)


def _of_object(reader: Interpreter, owner: Any, kind: type, name: str) -> Any:
    heap, member = reader.heap, lookup(kind, name)
    is_real = type(owner) is External
    own = owner.changes if is_real else getattr(owner, "attributes", {})
    if name == "__class__" and member is lookup(object, name):
        return kind
    if type(member) is _FIELD and not is_real:
        return member.__get__(owner)
    # The guard reads the attribute of other objects too, which must run no code if one lacks it.
    has_fallback = lookup(kind, "__getattr__") is not MISSING
    if type(member) in (MemberDescriptorType, _FIELD) and (is_real or name in own):
        if is_real and has_fallback and type(member) is not _FIELD:
            raise GraphBreak(f"`__getattr__` may compute .{name}")
        return heap.part(owner, name) if is_real else own[name]
    if not hasattr(type(member), "__set__"):
        if name in own:
            return own[name]
        if is_real and lookup(kind, "__dict__") is not MISSING:
            is_computed = has_fallback if member is MISSING else hasattr(type(member), "__get__")
            if name in vars(owner.value) or not (is_computed or member is MISSING):
                return heap.part(owner, name, from_dict=is_computed)
            heap.wrapper.require(f"{heap.wrapper.constant(name)} not in {owner.source}.__dict__")
    if member is MISSING:
        if has_fallback:
            raise GraphBreak(f"`__getattr__` computes .{name}")
        raise NoAttribute(f"there is no attribute {name!r}")
    return _bound_member(reader, kind, member, name, owner)


def _bound_member(reader: Interpreter, kind: Any, member: Any, name: str, owner: Any) -> Any:
    """What the class's `member` gives for the object, or for its `super()`."""
    heap, wrapper = reader.heap, reader.heap.wrapper
    after = None
    if type(owner) is Super:
        after, owner = owner.after, owner.owner
    if after or type(member) not in (FunctionType, property):
        wrapper.require_same(
            wrapper.call(lookup, *map(wrapper.constant, (kind, name, after))), member
        )
    else:
        wrapper.require_same(wrapper.attribute(wrapper.constant(kind), name), member)

    def function(value: Any) -> Any:
        return heap.load(value, wrapper.constant(value), id(value))

    if has_type(member, JitFunction) and not member.binds:
        return function(member)
    if type(member) is FunctionType or has_type(member, JitFunction):
        return Bound(function(member), owner)
    if type(member) is property or (has_type(member, DynamicClassAttribute) and member.fget):
        return reader.call(function(member.fget), [owner], {})
    if type(member) in (staticmethod, classmethod):
        inner = function(member.__func__)
        return inner if type(member) is staticmethod else Bound(inner, kind)
    if member is object.__init__:
        return Bound(member, owner)
    if hasattr(type(member), "__get__") or member is MISSING:
        raise GraphBreak(f"it uses .{name} of a {kind.__name__}")
    return function(member)


def special_method(reader: Interpreter, owner: Any, name: str) -> Bound | None:
    """A method for an operator, if the class defines it in Python."""
    kind = class_of(owner)
    member = lookup(kind, name) if kind else None
    if type(member) is not FunctionType and not has_type(member, JitFunction):
        return None
    return _bound_member(reader, kind, member, name, owner)  # type: ignore[no-any-return]


def store(reader: Interpreter, owner: Any, name: str, value: Any, is_raw: bool = False) -> None:
    """With `is_raw`, as `object.__setattr__` does it."""
    kind, wrapper = class_of(owner), reader.heap.wrapper
    if kind is None or is_tuple(owner) or not name.isidentifier() or not name.isascii():
        raise GraphBreak(f"it assigns to .{name}")
    if not is_raw and (setter := special_method(reader, owner, "__setattr__")):
        reader.call(setter, [name, value], {})
        return
    member = lookup(kind, name)
    if type(member) is property and member.fset:
        wrapper.require_same(wrapper.attribute(wrapper.constant(kind), name), member)
        setter = reader.heap.load(member.fset, wrapper.constant(member.fset), id(member))
        reader.call(setter, [owner, value], {})
        return
    is_slot = type(member) is MemberDescriptorType and member.__objclass__.__flags__ & 512
    has_dict = lookup(kind, "__dict__") is not MISSING and not hasattr(type(member), "__set__")
    is_raw_writer = lookup(kind, "__setattr__") in _PLAIN_WRITERS
    is_plain = lookup(kind, "__getattribute__") in _PLAIN_READERS and not issubclass(kind, DICTS)
    if not (is_slot or has_dict) or not is_plain:
        raise GraphBreak(f"it assigns to .{name} of a {kind.__name__}")
    if type(owner) is Instance:
        reader.require_own(owner)
        owner.attributes[name] = value
    elif is_raw_writer:
        reader.heap.change(owner, f".{name} = {{}}", value)
        owner.changes[name] = value
    else:
        raise GraphBreak(f"{kind.__name__} handles assignments itself")


def construct(reader: Interpreter, kind: type, args: list[Any], kwargs: dict[str, Any]) -> Any:
    new = lookup(kind, "__new__")
    reader.heap.guard_class(kind)
    if lookup(type(kind), "__call__") is not lookup(type, "__call__"):
        raise GraphBreak(f"{kind.__name__} has a metaclass that makes its objects")
    if kind is SimpleNamespace and not args:
        return reader.own(Instance(kind, dict(kwargs)))
    if (
        is_named_tuple(kind)
        and type(new) is staticmethod
        and lookup(kind, "__init__") is object.__init__
    ):
        return reader.call(load(reader, kind, "__new__"), [kind, *args], kwargs)
    is_plain = new is lookup(object, "__new__") and lookup(kind, "__del__") is MISSING
    if not is_plain or getattr(kind, "__abstractmethods__", None):
        raise GraphBreak(f"it makes a {kind.__name__}")
    made = reader.own(Instance(kind, {}))
    if initialiser := special_method(reader, made, "__init__"):
        if reader.call(initialiser, args, kwargs) is None:
            return made
    elif lookup(kind, "__init__") is object.__init__ and not args and not kwargs:
        return made
    raise GraphBreak(f"it makes a {kind.__name__}")
