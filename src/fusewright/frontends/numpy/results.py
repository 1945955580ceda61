"""Turns what a traced function has returned and stored into real values, now and in a replay."""

from __future__ import annotations

import copy
import gc
import operator
from collections import deque
from contextlib import suppress
from enum import Enum
from types import CellType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from fusewright.frontends.numpy.lazy import Lazy, is_lazy
from fusewright.frontends.numpy.scalars import NUMBER_TYPES, Varying
from fusewright.frontends.numpy.standins import without_stand_in
from fusewright.frontends.numpy.storage import Place
from fusewright.frontends.numpy.trace import Trace
from fusewright.frontends.numpy.trees import is_tuple, like_tuple
from fusewright.frontends.numpy.world import Holder, World

_IMMUTABLE = (type(None), bool, complex, str, bytes, range, type, np.dtype, np.bool_, Enum)
_FOREIGN_ARRAY = "it hands out an array that NumPy has made, or a view of one"


class Results:
    """Made before the function runs, so that it can tell what the function has stored."""

    def __init__(self, trace: Trace, world: World) -> None:
        self.places: dict[int, Place | None] = {}  # of each lazy array before the last flush
        self.not_replayable: str | None = None
        self.has_stored = self.may_hide_arrays = False
        self._trace, self._world, self._script = trace, world, trace.script
        self._before = [copy.copy(holder.copy) for holder in world.holders]
        self._made: dict[int, tuple[Any, str, Any]] = {}
        self.lines: list[str] = []

    def deliver(self, value: Any) -> tuple[Any, str]:
        """The real value, and the expression for it."""
        known = self._world.originals.get(id(value)) or self._made.get(id(value))
        if known is not None:
            return known[:2]
        if type(value) is Varying:
            return value.value, value.source
        if type(value) in NUMBER_TYPES or (isinstance(value, _IMMUTABLE) and not is_lazy(value)):
            return value, self._script.constant(value)
        real, expression = self._build(value)
        name = f"r{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        self._made[id(value)] = real, name, value
        return real, name

    def _build(self, value: Any) -> tuple[Any, str]:
        script = self._script
        if is_lazy(value):
            return self._trace.real(value), self._array(value)
        if is_tuple(value):
            items, names = self._each(value)
            expression = f"({names})"
            if type(value) is not tuple:
                expression = script.call(tuple.__new__, script.constant(type(value)), expression)
            is_same = all(map(operator.is_, items, value))
            return value if is_same else like_tuple(value, items), expression
        self._made[id(value)] = value, "None", value  # in case it holds itself
        if type(value) is list:
            value[:], names = self._each(value)
            return value, f"[{names}]"
        if type(value) is dict:
            (keys, key_names), (items, names) = self._each(value), self._each(value.values())
            if not all(map(operator.is_, (*keys, *items), (*value, *value.values()))):
                value.clear()
                value.update(zip(keys, items, strict=True))
            return value, f"dict(zip(({key_names}), ({names})))"
        if type(value) is np.ndarray and not value.dtype.hasobject:
            if not value.flags.owndata or not value.flags.writeable:
                self.not_replayable = _FOREIGN_ARRAY
            is_kept = self.not_replayable is None
            return value, f"{script.constant(value.copy('K'))}.copy('K')" if is_kept else "None"
        if type(value) is np.ndarray and value.dtype == object and value.flags.writeable:
            for at, item in np.ndenumerate(value):  # the garbage collector does not see these
                value[at] = self.deliver(item)[0]
        if type(value) in (SimpleNamespace, *self._world.classes) and _is_plain_object(value):
            _, attributes = self.deliver(vars(value))
            return value, script.call(_new_object, script.constant(type(value)), attributes)
        self.not_replayable = f"it hands out a {type(value).__name__}"
        self.may_hide_arrays = True
        return without_stand_in(value), "None"

    def _each(self, values: Any) -> tuple[list[Any], str]:
        delivered = [self.deliver(value) for value in values]
        return [real for real, _ in delivered], "".join(f"{name}, " for _, name in delivered)

    def _array(self, x: Lazy) -> str:
        place = self.places.get(id(x))
        expression = place.storage.holder.source if place else None
        if place is None or expression is None:
            self.not_replayable = _FOREIGN_ARRAY
            return "None"
        for step in place.steps:
            expression = self._script.call(step, expression)
        return f"{expression}[()]" if x._is_scalar else expression

    def store(self) -> None:
        """Repeats on the real lists, dicts and objects what the function did to their copies."""
        for holder, before in zip(self._world.holders, self._before, strict=True):
            if type(before) is list:
                self._store_items(holder, before)
            else:
                self._store_entries(holder, before)

    def _apply(self, holder: Holder, change: Any, *operands: Any) -> None:
        values, names = self._each(operands)
        change(holder.original, *values)
        self.lines.append(self._script.call(change, holder.source, names))
        self.has_stored = True

    def _store_items(self, holder: Holder, before: list[Any]) -> None:
        after = holder.copy
        if len(after) != len(before):
            self.not_replayable = "it changes the length of a list"
        if len(after) < len(before) or not all(map(operator.is_, before, after)):
            self._apply(holder, _replace_items, list(after))
        elif len(after) > len(before):  # which keeps what other threads have appended meanwhile
            self._apply(holder, list.extend, after[len(before) :])

    def _store_entries(self, holder: Holder, before: dict[Any, Any]) -> None:
        after = holder.copy
        kept = [key for key in before if key in after]
        has_moved = list(after)[: len(kept)] != kept
        for key in before:
            if has_moved or key not in after:
                self._apply(holder, operator.delitem, key)
        for key, value in after.items():
            if has_moved or key not in before or value is not before[key]:
                self._apply(holder, operator.setitem, key, value)


def _is_plain_object(value: Any) -> bool:
    kind: Any = type(value)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return (
        kind.__new__ in (object.__new__, SimpleNamespace.__new__)
        and not has_slots
        and hasattr(value, "__dict__")
    )


def _new_object(kind: Any, attributes: dict[str, Any]) -> Any:
    made = kind.__new__(kind)
    vars(made).update(attributes)
    return made


def _replace_items(target: list[Any], items: list[Any]) -> None:
    target[:] = items


def replace_everywhere(stand_ins: list[Any], reals: list[Any]) -> None:
    """Puts real values wherever the program has left stand-ins. It searches the whole heap."""
    real_of = {id(x): real for x, real in zip(stand_ins, reals, strict=True)}
    tuples, marker = [], object()
    for owner in gc.get_referrers(*stand_ins, marker):
        is_our_own_call = type(owner) is tuple and owner[-1] is marker
        if owner is stand_ins or is_our_own_call:
            continue
        if type(owner) is CellType:
            owner.cell_contents = real_of[id(owner.cell_contents)]
        elif is_tuple(owner):
            tuples.append(owner)
        elif isinstance(owner, dict | list | deque):
            entries = owner.items() if isinstance(owner, dict) else enumerate(owner)
            for key, item in [entry for entry in entries if id(entry[1]) in real_of]:
                owner[key] = real_of[id(item)]
        elif not is_lazy(owner):
            _replace_attributes(owner, real_of)
    if tuples:
        rebuilt = [like_tuple(t, (real_of.get(id(item), item) for item in t)) for t in tuples]
        replace_everywhere(tuples, rebuilt)


def _replace_attributes(owner: Any, real_of: dict[int, Any]) -> None:
    members = (item for base in type(owner).__mro__ for item in vars(base).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    for name in (*slots, *getattr(owner, "__dict__", ())):
        with suppress(AttributeError, TypeError):  # it is unset, or read-only
            if id(found := object.__getattribute__(owner, name)) in real_of:
                object.__setattr__(owner, name, real_of[id(found)])
