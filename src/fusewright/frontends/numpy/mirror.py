"""Copies all that a call can reach, with lazy arrays for real ones, and guards what it finds.

A function's copy has globals and cells of its own, so captured arrays and `numpy.zeros` are traced
without any change to the user's program.
"""

from __future__ import annotations

import copy
import enum
import functools
import sys
from abc import ABC
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic

import numpy as np

from fusewright.frontends.numpy import libraries, standins
from fusewright.frontends.numpy.bytecode import Mentions, mentions
from fusewright.frontends.numpy.classes import Classes
from fusewright.frontends.numpy.lazy import for_program
from fusewright.frontends.numpy.scalars import NUMBER_TYPES, Varying
from fusewright.frontends.numpy.trace import Trace
from fusewright.frontends.numpy.trees import is_tuple, like_tuple
from fusewright.frontends.numpy.world import INSPECTED, Holder, Reach, Way, World, Wrapper

_MOST_VALUES = 4096  # each costs every call a guard
_DEEPEST = 60
_ATOMS = {type(None), type(...), type(NotImplemented), bool, complex, str, bytes, range, np.bool_}
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_PLAIN_DUNDERS = {
    "__name__",
    "__qualname__",
    "__init__",
    "__post_init__",
    "__setattr__",
    "__call__",
}


class Mirror:
    def __init__(self, trace: Trace, home: str, freeze: bool, lets_numbers_vary: bool) -> None:
        self.world = World()
        self._trace, self._home, self._freeze = trace, home, freeze
        self._lets_numbers_vary = lets_numbers_vary
        self._gate = self.world.gate
        self._seen: dict[tuple[int, bool], tuple[Any, str, Any]] = {}
        self._globals: dict[tuple[int, bool], dict[str, Any]] = {}
        self._count = 0
        # Only attributes that some code names are entered, whatever object it means them of.
        self._names: dict[str, None] = {}
        self._owners: list[Callable[[str], None]] = []
        self._classes = Classes(self._gate, home, self._enter, self._owners)
        self._namespaces: dict[str, dict[str, Any]] = {}
        self._sets_attributes = self._probes_attributes = False

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The copies of the function and of its arguments."""
        copies = (
            self._enter(function, self._gate.constant(function), Way(is_captured=True)),
            self._items(args, "args", Way()),
            self._entries(kwargs, {}, "kwargs", Way()),
        )
        asked: Counter[int] = Counter()
        while waiting := [k for k in range(len(self._owners)) if asked[k] < len(self._names)]:
            for k in waiting:
                names = list(self._names)[asked[k] :]
                asked[k] += len(names)
                for name in names:
                    self._owners[k](name)
            self._classes.catch_up()
        for name, namespace in self._namespaces.items() if self._probes_attributes else ():
            self._gate.require(f"[*{name}] == {self._gate.constant([*namespace])}")
        self.world.classes = self._classes.reachable
        # These refer back to this object, and so would keep the arrays alive.
        self._owners.clear()
        del self._classes
        if self._sets_attributes and self.world.classes:
            self.world.demote(Reach.OPEN, "it may set an attribute of a class")
        return copies

    def _enter(self, value: Any, source: str, way: Way) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES or way.depth > _DEEPEST:
            self.world.demote(Reach.RISKY, "it can reach too many values to guard")
            return value
        gate, kind = self._gate, type(value)
        name = source if source.isidentifier() else gate.assign(source)
        if kind in NUMBER_TYPES and way.is_copied and self._lets_numbers_vary:
            return self._number(value, name)
        if _is_atom(value):
            gate.require_equal(name, value)
            if isinstance(value, enum.Enum):
                self._classes.reach(kind)
            return value
        if is_tuple(value):
            gate.require_type(name, value)
            if kind is not tuple:
                self._classes.enter_members(kind)
            return like_tuple(value, self._items(value, name, way))
        if (id(value), way.is_copied) in self._seen:
            _, first, stand_in = self._seen[id(value), way.is_copied]
            gate.require(f"{name} is {first}")
            return stand_in
        self._remember(value, name, way, value)
        return self._remember(value, name, way, self._stand_in(value, name, way))

    def _remember(self, value: Any, name: str, way: Way, stand_in: Any) -> Any:
        self._seen[id(value), way.is_copied] = entry = value, name, stand_in
        if way.is_copied:
            self.world.originals[id(stand_in)] = entry
        return stand_in

    def _stand_in(self, value: Any, name: str, way: Way) -> Any:
        gate, kind = self._gate, type(value)
        if isinstance(value, np.ndarray):
            return self._array(value, name, way)
        if kind is list or kind in _DICTS:
            return self._container(value, name, way)
        if isinstance(value, Wrapper):
            gate.require_same(name, value)
            return self._enter(value.__wrapped__, gate.constant(value.__wrapped__), way.on())
        if isinstance(value, ModuleType):
            return self._module(value, name, way)
        if kind is functools.partial:
            gate.require_type(name, value)
            function, args, keywords = self._parts(value, name, way, "func", "args", "keywords")
            return functools.partial(function, *args, **keywords)
        if kind is slice:
            gate.require_type(name, value)
            return slice(*self._parts(value, name, way, "start", "stop", "step"))
        if kind is not SimpleNamespace and libraries.is_library(value, self._home):
            return self._library(value, name, way)
        if kind is MethodType:
            gate.require_type(name, value)
            return MethodType(*self._parts(value, name, way, "__func__", "__self__"))
        if kind is FunctionType:
            return self._function(value, name, way.on(is_captured=True))
        if isinstance(value, type):
            gate.require_same(name, value)
            self._classes.reach(value)
            return value
        return self._instance(value, name, way.on(is_captured=True))

    def _parts(self, value: Any, name: str, way: Way, *parts: str) -> list[Any]:
        return [self._enter(getattr(value, part), f"{name}.{part}", way.on()) for part in parts]

    def _number(self, value: Any, name: str) -> Any:
        if not self._trace.history.note((self._count, type(value).__name__), value).has_changed:
            self._gate.require_equal(name, value)
            return value
        self._gate.require_type(name, value)
        self.world.numbers[name] = value
        return Varying(value, name, self._trace.script)

    def _array(self, value: Any, name: str, way: Way) -> Any:
        if self._freeze and way.is_captured and type(value) is np.ndarray:
            self._gate.require_same(name, value)
            self._trace.frozen.append(value)
        elif type(value) is not np.ndarray:
            self.world.demote(Reach.VOLATILE, f"it uses a {type(value).__name__}")
            self.world.subclassed.append(value)
        elif self._can_copy(way, "an array"):
            self._gate.require_type(name, value)
            self.world.arrays[name] = self._trace.wrap(value)
            return for_program(self.world.arrays[name])
        return value

    def _can_copy(self, way: Way, what: str) -> bool:
        if not way.is_copied:
            self.world.demote(Reach.OPEN, f"it reads {what} through a class")
        return way.is_copied

    def _container(self, value: Any, name: str, way: Way) -> Any:
        self._can_copy(way, f"a {type(value).__name__}")
        self._gate.require_type(name, value)
        stand_in = self._remember(value, name, way, copy.copy(value))
        self.world.holders.append(Holder(value, stand_in, name))
        if type(value) is list:
            stand_in[:] = self._items(stand_in, name, way)
        else:
            self._entries(dict(stand_in), stand_in, name, way)
        if type(value) is defaultdict:
            (stand_in.default_factory,) = self._parts(value, name, way, "default_factory")
        return stand_in

    def _items(self, items: Any, name: str, way: Way) -> list[Any]:
        if len(items) > _MOST_VALUES // 4:
            self.world.demote(Reach.OPEN, "it reads a sequence that is too long to guard")
            return list(items)
        pairs = zip(items, self._gate.unpack(name, len(items)), strict=True)
        return [self._enter(item, source, way.on()) for item, source in pairs]

    def _entries(self, entries: Any, stand_in: Any, name: str, way: Way) -> Any:
        gate = self._gate
        if not all(_is_atom(key) or type(key) is tuple for key in entries):
            self.world.demote(Reach.OPEN, "it reads a dict whose keys are objects")
        gate.require(f"[*{name}] == {gate.constant([*entries])}" if entries else f"not {name}")
        if any(isinstance(key, int | float) for key in entries):  # 1, 1.0 and True are equal
            gate.require(f"[*map(type, {name})] == {gate.constant([*map(type, entries)])}")
        if entries:
            values = self._items(list(entries.values()), f"{name}.values()", way)
            for key, value in zip(entries, values, strict=True):
                stand_in[key] = value
        return stand_in

    def _item(self, entries: Any, name: str, key: str, way: Way) -> Any:
        return self._enter(entries[key], f"{name}[{self._gate.constant(key)}]", way.on(True))

    def _function(self, function: Any, name: str, way: Way) -> Any:
        gate, code = self._gate, function.__code__
        named = mentions(code)
        gate.require_same(f"{name}.__code__", code)
        if way.depth > 1:  # a closure made anew for each call is as good as the same one
            gate.require_type(name, function)
            gate.require_same(f"{name}.__globals__", function.__globals__)
        self._weigh(code, named)
        scope = self._globals.setdefault((id(function.__globals__), way.is_copied), {})
        scope["__name__"] = function.__globals__.get("__name__")
        scope["__builtins__"] = function.__builtins__  # C code that imports a module looks there
        cells = tuple(CellType() for _ in code.co_freevars)
        stand_in = FunctionType(code, scope, function.__name__, None, cells)
        self._remember(function, name, way, stand_in)
        for key in named.globals:
            if key not in scope:
                self._global(function, scope, key, way)
        for k, cell in enumerate(function.__closure__ or ()):
            if cell == CellType():
                self.world.demote(Reach.OPEN, f"{code.co_freevars[k]} has no value yet")
                continue
            holder = f"{name}.__closure__[{k}]" if way.depth > 1 else gate.constant(cell)
            cells[k].cell_contents = self._enter(cell.cell_contents, f"{holder}.cell_contents", way)
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                setattr(stand_in, part, *self._parts(function, name, way, part))
        for module in named.imports:
            self._import(module)
        if vars(function) or named.sets_attributes:
            self._attributes(vars(function), vars(stand_in), f"{name}.__dict__", way)
        return stand_in

    def _weigh(self, code: CodeType, named: Mentions) -> None:
        """Notes what the names in a function's code mean for the whole call."""
        world = self.world
        if named.assigns_outside:
            world.demote(Reach.OPEN, f"it assigns to {named.assigns_outside}")
        for attribute in named.attributes:
            if attribute == "__class__":  # a dataclass's generated methods only compare it
                self._classes.are_all_reachable |= code.co_filename != "<string>"
            elif attribute in libraries.WRITE_FILES:
                world.demote(Reach.VOLATILE, f"it uses {attribute}")
            elif attribute.endswith("__") and attribute not in _PLAIN_DUNDERS:
                world.demote(Reach.RISKY, f"it reads {attribute}")
        self._names |= named.attributes
        self._sets_attributes |= named.sets_attributes
        world.compares_identity |= named.compares_identity

    def _import(self, module: str) -> None:
        if module not in sys.modules:
            self.world.demote(Reach.RISKY, f"it imports {module}")
            return
        for imported in (sys.modules[module], sys.modules[module.partition(".")[0]]):
            self._enter(imported, self._gate.constant(imported), INSPECTED)

    def _global(self, function: Any, scope: dict[str, Any], key: str, way: Way) -> None:
        gate, real = self._gate, function.__globals__
        scope[key] = None  # a function that calls itself comes back here
        if key in real:
            scope[key] = self._item(real, gate.constant(real), key, way)
            return
        gate.require(f"{gate.constant(key)} not in {gate.constant(real)}")
        builtins = function.__builtins__
        if key in builtins:
            value = builtins[key]
            scope[key] = value if _is_atom(value) else self._library(value, None, way)
        else:
            del scope[key]

    def _library(self, value: Any, name: str | None, way: Way) -> Any:
        self._classes.are_all_reachable |= value is type
        self._probes_attributes |= value is hasattr
        if name is not None:
            self._gate.require_same(name, value)
        return standins.for_library(value, way.is_copied, self.world, self._trace)

    def _module(self, module: ModuleType, name: str, way: Way) -> Any:
        self._gate.require_same(name, module)
        stand_in, real = ModuleType(module.__name__), vars(module)
        if not libraries.is_library(module, self._home):
            self._attributes(real, vars(stand_in), self._gate.constant(real), way)
            return stand_in

        gate, is_fixed = self._gate, libraries.is_fixed(module)
        vars(stand_in)["__getattr__"] = functools.partial(getattr, module)
        if not is_fixed:
            self.world.holders.append(Holder(real, vars(stand_in), gate.constant(real)))

        def provide(key: str) -> None:
            if key not in libraries.contents(module):  # `real` lacks those loaded on demand
                return
            found, guards = getattr(module, key), len(gate.guards)
            if not is_fixed:
                source = gate.call(getattr, name, gate.constant(key))
                vars(stand_in)[key] = self._enter(found, source, way.on(True))
            elif callable(found) or isinstance(found, ModuleType):
                vars(stand_in)[key] = self._enter(found, gate.constant(found), way.on(True))
                del gate.guards[guards:]

        self._owners.append(provide)
        return stand_in

    def _attributes(self, real: dict[str, Any], stand_in: Any, source: str, way: Way) -> None:
        name = self._gate.assign(source)
        self._gate.require(f"len({name}) == {len(real)}")
        self._namespaces[name] = real
        stand_in |= real
        self.world.holders.append(Holder(real, stand_in, name))

        def provide(key: str) -> None:
            if key in real:
                stand_in[key] = self._item(real, name, key, way)

        self._owners.append(provide)

    def _instance(self, value: Any, name: str, way: Way) -> Any:
        kind, gate = type(value), self._gate
        bases = [
            base for base in kind.__mro__ if base not in (object, SimpleNamespace, ABC, Generic)
        ]
        if any(libraries.is_library(base, self._home) for base in bases):
            self.world.demote(Reach.RISKY, f"{kind.__name__} derives from a library's class")
            return value
        is_plain = not any(vars(base).get("__slots__") or "__del__" in vars(base) for base in bases)
        if not is_plain or not hasattr(value, "__dict__"):
            self.world.demote(Reach.RISKY, f"a {kind.__name__} cannot be copied")
            return value
        self._can_copy(way, f"a {kind.__name__}")
        gate.require_type(name, value)
        maker: Any = SimpleNamespace if isinstance(value, SimpleNamespace) else object
        stand_in = self._remember(value, name, way, maker.__new__(kind))
        self._attributes(vars(value), vars(stand_in), f"{name}.__dict__", way)
        self._classes.enter_members(kind, stand_in if way.is_copied else None)
        return stand_in


def _is_atom(value: Any) -> bool:
    kind = type(value)
    return kind in _ATOMS or kind in NUMBER_TYPES or isinstance(value, np.dtype | enum.Enum)
