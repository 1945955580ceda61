"""Reads real objects, with a guard for all that it learns, and keeps a list of changes to them.

Nothing here runs the user's code, and nothing is changed until a plan's kernel has run.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from enum import Enum
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.numpy import complexes, labels
from fusewright.frontends.numpy.graph_breaks import GraphBreak, NothingToCompile, NotUniform
from fusewright.frontends.numpy.python.values import Bound, External, Range, Unread
from fusewright.frontends.numpy.scalars import BOOL_TYPES, NUMBER_TYPES, Varying, pinned
from fusewright.frontends.numpy.trace import Trace
from fusewright.frontends.numpy.trees import is_tuple, leaves, like_tuple, map_leaves
from fusewright.graph.dtypes import DType

DICTS = (dict, OrderedDict, defaultdict)
_MOST_ITEMS = 256  # of a container that is read whole, since each needs a guard
_SINGLETONS = (type(None), type(...), type(NotImplemented), *BOOL_TYPES)
_FIXED = (type, ModuleType, np.ufunc, np.dtype, np.finfo, np.iinfo, type(np.sum))
_IS_IMMUTABLE = 1 << 8  # among the flags of a type
_KEYS = (str, int, bytes, float, *_SINGLETONS)


def has_type(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, it does not ask the value, which might run the user's code."""
    return issubclass(type(value), kinds)


def compares_by_identity(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__ and kind.__ne__ is object.__ne__


def package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _is_fixed(value: Any) -> bool:
    """Whether the interpreter can hold the object itself, with a guard of its identity."""
    if type(value) is BuiltinFunctionType:
        return value.__self__ is None or has_type(value.__self__, (ModuleType, np.ufunc, type))
    if type(value) is FunctionType:
        return package_of(value) == "numpy" and not value.__closure__
    is_grid = any(value is x for x in (np.mgrid, np.ogrid, np.s_))
    return type(value) in _SINGLETONS or has_type(value, _FIXED) or is_grid


class Heap:
    """`reads` counts the values read that another thread might change, and `flags` the bools."""

    def __init__(self, trace: Trace, freeze: bool) -> None:
        self.trace, self.wrapper, self._freeze = trace, trace.wrapper, freeze
        self.effects: list[tuple[str, tuple[Any, ...]]] = []  # a format, and its values
        self.reads = self.flags = 0
        self._objects: dict[int, tuple[Any, str, Any]] = {}
        self._members: dict[int, Any] = {}
        self._changed: list[External] = []
        self._holders: list[Any] = []  # of real objects

    def load(self, value: Any, source: str, path: Any, is_captured: bool = True) -> Any:
        wrapper, kind = self.wrapper, type(value)
        source = wrapper.assign(source)
        if _is_fixed(value):
            wrapper.require_same(source, value)
            return value
        if kind in NUMBER_TYPES:
            record = self.trace.profile.note(path, value)
            if not record.has_changed:
                wrapper.require_equal(source, value)
                return value
            wrapper.require_type(source, value)
            number = Varying(value, source, wrapper)
            number.record = record
            return number
        if id(value) in self._objects and kind not in (str, bytes, tuple):
            known, first, _ = self._objects[id(value)]
            if source != first:
                wrapper.require(f"{source} is {first}")
            return known
        if wrapper.constants.get(source) is not value:
            wrapper.require_type(source, value)
        self._holders.append(outside := External(value, source, path, is_captured))
        made = self._stand_for(outside)
        if made is outside:
            self.guard_class(kind)
        self._objects[id(value)] = made, source, value
        return made

    def _stand_for(self, x: External) -> Any:
        value, kind = x.value, type(x.value)
        if kind is np.ndarray:
            return self._array(x)
        if kind is MethodType:
            return Bound(self.part(x, "__func__"), self.part(x, "__self__"))
        if kind in (slice, range):
            parts = (self.part(x, name) for name in ("start", "stop", "step"))
            return slice(*parts) if kind is slice else Range(*parts)
        labelled = labels.read(self.trace, value, x.source, x.path)
        return x if labelled is None else labelled

    def _array(self, x: External) -> Any:
        is_frozen = self._freeze and x.is_captured
        if is_frozen:
            self.wrapper.require_same(x.source, x.value)
        if x.value.dtype in complexes.DTYPES:
            return complexes.given(self.trace, x.value, x.source, x.path, is_frozen)
        try:
            DType.of(x.value.dtype)
        except UnsupportedError:
            self.wrapper.require(f"{x.source}.dtype == {self.wrapper.constant(x.value.dtype)}")
            return x
        return self.trace.given(x.value, x.source, x.path, is_frozen)

    def unread(self, value: Any, source: str, path: Any) -> Unread:
        self._holders.append(x := Unread(value, source, path))
        return x

    def release(self) -> None:
        for holder in (*self._holders, *self.trace.holders):
            vars(holder).clear()
        self._objects.clear()

    def resolved(self, x: Any) -> Any:
        return self.load(x.value, x.source, x.path, False) if type(x) is Unread else x

    def fixed(self, value: Any) -> External:
        """An object that is the same in every call, such as a function's globals."""
        source = self.wrapper.constant(value)
        if id(value) not in self._objects:
            self._objects[id(value)] = External(value, source, id(value), True), source, value
        known: External = self._objects[id(value)][0]
        return known if type(known) is External else External(value, source, id(value), True)

    def guard_class(self, kind: type) -> None:
        """What the class lacks counts as much as what it has, so it must gain no member."""
        for base in kind.__mro__:
            if not base.__flags__ & _IS_IMMUTABLE:
                members = self.wrapper.constant(self._members.setdefault(id(base), vars(base)))
                self.wrapper.require(f"len({members}) == {len(vars(base))}")

    def part(self, x: External, name: str, from_dict: bool = False) -> Any:
        """An attribute that is known to be read without running any of the user's code."""
        if name in x.changes:
            return x.changes[name]
        value, source = (
            self.note_read(getattr(x.value, name)),
            self.wrapper.attribute(x.source, name),
        )
        if from_dict:
            source = f"{x.source}.__dict__[{self.wrapper.constant(name)}]"
        return self.load(value, source, (x.path, name))

    def note_read(self, value: Any, is_flag: bool = True) -> Any:
        is_code = has_type(value, (*_FIXED, FunctionType, BuiltinFunctionType, np.ndarray))
        self.reads += not is_code
        self.flags += is_flag and type(value) in BOOL_TYPES
        return value

    # Containers

    def key(self, key: Any) -> Any:
        """A real key, whose hash and equality are Python's own."""
        if type(key) is External and compares_by_identity(type(key.value)):
            if type(type(key.value).__hash__) is FunctionType and not has_type(key.value, Enum):
                raise GraphBreak("a key has a hash of its own")
            self.wrapper.require_same(key.source, key.value)
            return key.value
        key = pinned(self.plain(key))
        for leaf in leaves(key):
            if type(leaf) not in _KEYS and not _is_fixed(leaf):
                raise NotUniform("a key is not a constant")
        return key

    def from_key(self, key: Any) -> Any:
        """The reverse of `key`."""
        is_plain = type(key) in (*_KEYS, tuple)
        return key if is_plain else self.load(key, self.wrapper.constant(key), id(key))

    def has(self, x: External, key: Any) -> bool:
        """For a dict or a set."""
        if key in x.changes:
            return True
        found: bool = self.note_read(key in x.value, is_flag=False)
        self.wrapper.require(
            f"{self.wrapper.constant(key)} {'in' if found else 'not in'} {x.source}"
        )
        return found

    def item(self, x: External, key: Any) -> Any:
        if key in x.changes:
            return x.changes[key]
        # Looking up a missing key in a defaultdict would add it.
        if (
            type(x.value) in DICTS
            and (type(x.value) is not dict or key not in x.value)
            and not self.has(x, key)
        ):
            raise GraphBreak(f"there is no key {key!r}")
        value, source = self.note_read(x.value[key]), f"{x.source}[{self.wrapper.constant(key)}]"
        return self.load(value, source, (x.path, key), x.is_captured)

    def length(self, x: External) -> Any:
        if x.has_grown:
            raise NothingToCompile("it reads a container that it has added to")
        return self.load(self.note_read(len(x.value)), f"len({x.source})", (x.path, len))

    def opened(self, x: Any) -> Any:
        """A real string, tuple, list or dict as one of the interpreter's own. Else `x` itself."""
        if type(x) is not External:
            return x
        value, kind = x.value, type(x.value)
        if kind in (str, bytes):
            self.wrapper.require_equal(x.source, value)
            return value
        if kind not in (list, *DICTS) and not is_tuple(value):
            return x
        if len(value) > _MOST_ITEMS:
            self.wrapper.require(f"len({x.source}) > {_MOST_ITEMS}")
            raise NothingToCompile(f"a {kind.__name__} has more than {_MOST_ITEMS} items")
        if kind in DICTS:
            keys = [self.key(self.from_key(key)) for key in value]
            self.wrapper.require_equal(self.wrapper.assign(f"[*{x.source}]"), keys)
            return {key: self.item(x, key) for key in (*keys, *x.changes)}
        items = [self.item(x, k) for k in range(pinned(self.length(x)))]
        return items if kind is list else like_tuple(value, items)

    def plain(self, x: Any) -> Any:
        """`x`, opened at every depth."""

        def opened(leaf: Any) -> Any:
            if type(leaf) is Range:
                return range(*pinned((leaf.start, leaf.stop, leaf.step)))
            inner = self.opened(leaf)
            return leaf if inner is leaf else self.plain(inner)

        return map_leaves(opened, x)

    # Changes

    def change(self, x: External, statement: str, *values: Any) -> None:
        """`statement` is a format for the expressions of `values`, and follows x's own."""
        if self.trace.scope is not self.trace.root:
            # Ctrl-C would lose the changes of the rounds so far.
            raise NotUniform("a loop or a branch on data changes an object")
        self.effects.append((x.source + statement, values))
        self._changed.append(x)

    def guard_identities(self) -> None:
        """A change to one object must not show in another that is then read."""
        constants = self.wrapper.constants
        known = [x for x, _, _ in self._objects.values() if type(x) is External]
        if not any(type(x.value) in DICTS for x in self._changed):
            known = [x for x in known if type(x.value) is not dict or x.source not in constants]
        states = [_state_of(x) for x in known]
        for kind in {type(_state_of(x)[1]) for x in self._changed}:
            alike = {source: state for source, state in states if type(state) is kind}
            if len(set(map(id, alike.values()))) < len(alike):
                raise NothingToCompile("it changes an object whose attributes another one shares")
            if len(alike) > 1 and not alike.keys() <= constants.keys():
                identities = ", ".join(f"id({source})" for source in alike)
                self.wrapper.require(f"len({{{identities}}}) == {len(alike)}")


def _state_of(x: External) -> tuple[str, Any]:
    """The object that changes when x does, and its source. Two objects may have one `__dict__`."""
    kind = type(x.value)
    is_plain = kind.__dictoffset__ and type(kind.__getattribute__) is WrapperDescriptorType
    if is_plain and not has_type(x.value, (type, FunctionType, *DICTS)):
        return f"{x.source}.__dict__", vars(x.value)
    return x.source, x.value
