"""Guards the user's classes that a call can reach.

What Python finds on a class cannot be copied, so it is only inspected, and may reach nothing that
changes.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from types import FunctionType, GetSetDescriptorType, MethodType
from typing import Any

from fusewright.frontends.numpy import libraries
from fusewright.frontends.numpy.script import Script
from fusewright.frontends.numpy.world import INSPECTED, Holder, Way, Wrapper

_UNCALLED_DUNDERS = {"__repr__", "__str__", "__getnewargs__", "__init_subclass__", "__replace__"}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_FIELD_TYPES = (GetSetDescriptorType, type(Holder.source))


class Classes:
    """`enter` mirrors a value. Each of `owners` is called with every attribute that code names."""

    def __init__(
        self,
        gate: Script,
        home: str,
        enter: Callable[[Any, str, Way], Any],
        owners: list[Callable[[str], None]],
    ) -> None:
        self.are_all_reachable = False  # some code can get from an instance to its class
        self._gate, self._home, self._enter, self._owners = gate, home, enter, owners
        self._is_reachable: dict[type, bool] = {}  # the class itself, and not only an instance
        self._enumerations: set[type] = set()

    @property
    def reachable(self) -> set[type]:
        return {kind for kind, is_reachable in self._is_reachable.items() if is_reachable}

    def reach(self, kind: type) -> None:
        if issubclass(kind, enum.Enum):
            self._enumeration(kind)
        elif not self._is_reachable.get(kind):
            self._is_reachable[kind] = True
            self.enter_members(kind)

    def catch_up(self) -> None:
        for kind in list(self._is_reachable) if self.are_all_reachable else ():
            self.reach(kind)

    def enter_members(self, kind: type, instance: Any = None) -> None:
        """An instance gets copies of its methods in its `__dict__`, where Python looks first."""
        is_reachable, bases = self._is_reachable.setdefault(kind, False), self._bases(kind)

        def provide(key: str) -> None:
            for members in (members for members in bases if key in members):
                member = members[key]
                is_method = isinstance(member, FunctionType | Wrapper) and not key.endswith("__")
                if instance is not None and is_method:
                    if key not in vars(instance):
                        source = self._source(members, key)
                        method = self._enter(member, source, Way().on(is_captured=True))
                        vars(instance)[key] = MethodType(method, instance)
                    return
                self._inspect(members, key)

        skipped = _UNCALLED_DUNDERS | (set() if is_reachable else _CONSTRUCTORS)
        skipped |= {"__new__"} if issubclass(kind, tuple) else set()
        for key, member in {k: v for members in bases for k, v in members.items()}.items():
            is_code = isinstance(member, FunctionType | Wrapper | staticmethod)
            is_generated = key in ("__setattr__", "__delattr__") and hasattr(kind, "__match_args__")
            if key.endswith("__") and is_code and key not in skipped and not is_generated:
                provide(key)
        self._owners.append(lambda key: None if key.endswith("__") else provide(key))

    def _bases(self, kind: type) -> list[Any]:
        """The namespaces of the user's classes. A name added to one may hide an inherited one."""
        bases = [vars(base) for base in kind.__mro__ if not libraries.is_library(base, self._home)]
        for members in bases:
            self._gate.require(f"len({self._gate.constant(members)}) == {len(members)}")
        return bases

    def _enumeration(self, kind: Any) -> None:
        """Its members are never copied, so their methods and attributes are only inspected."""
        if kind in self._enumerations or libraries.is_library(kind, self._home):
            return
        self._enumerations.add(kind)
        namespaces = [*self._bases(kind), *map(vars, kind)]

        def provide(key: str) -> None:
            key = "_value_" if key == "value" else key
            for members in () if key in kind.__members__ or key.endswith("__") else namespaces:
                if key in members:
                    self._inspect(members, key)

        self._owners.append(provide)

    def _source(self, members: Any, key: str) -> str:
        return f"{self._gate.constant(members)}[{self._gate.constant(key)}]"

    def _inspect(self, members: Any, key: str) -> None:
        member, source = members[key], self._source(members, key)
        if isinstance(member, property):
            inner = [member.fget, member.fset, member.fdel]
        elif isinstance(member, functools.cached_property):
            inner = [member.func]
        elif isinstance(member, staticmethod | classmethod):
            inner = [member.__func__]
            self.are_all_reachable |= isinstance(member, classmethod)
        elif isinstance(member, _FIELD_TYPES):
            return
        else:
            self._enter(member, source, INSPECTED.on())
            return
        self._gate.require_same(source, member)
        for function in filter(None, inner):
            self._enter(function, self._gate.constant(function), INSPECTED)
