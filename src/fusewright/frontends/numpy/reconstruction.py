"""Writes the lines of a plan that turn the interpreter's values into real ones."""

from __future__ import annotations

from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from fusewright.frontends.numpy.complexes import Complex
from fusewright.frontends.numpy.graph_breaks import NothingToCompile
from fusewright.frontends.numpy.labels import Labelled
from fusewright.frontends.numpy.lazy import Arraylike, Lazy
from fusewright.frontends.numpy.python import merging
from fusewright.frontends.numpy.python.interpreter import Interpreter
from fusewright.frontends.numpy.python.values import (
    Absent,
    Bound,
    Cell,
    Choice,
    Cursor,
    External,
    Function,
    Generator,
    Instance,
    Quiet,
    Range,
    Super,
)
from fusewright.frontends.numpy.scalars import Varying
from fusewright.frontends.numpy.sizes import moves
from fusewright.frontends.numpy.storage import Borrowed, Step, Storage
from fusewright.frontends.numpy.trees import is_tuple
from fusewright.graph.nodes import Node, constant, size_value
from fusewright.graph.views import overwrite
from fusewright.operators.shapes import stack


class Reconstructor:
    """`outputs` has the kernel's results, by the names that the lines use for them."""

    def __init__(self, reader: Interpreter) -> None:
        self._reader, self._trace, self._wrapper = reader, reader.trace, reader.trace.wrapper
        self.outputs: dict[str, Node] = {}
        self._names: dict[Any, tuple[str | None, Any]] = {}

    def spell(self, x: Any) -> str:
        """Each object is made once, so what was one object is one again."""
        if isinstance(x, External | Varying):
            return x.source
        if isinstance(x, Arraylike) and x._source:
            return x._source
        key = (id(x.frame), x.name) if type(x) is Cell else id(x)
        if key not in self._names:
            self._names[key] = None, x
            made = self._make(x)
            self._names[key] = made if made.isidentifier() else self._wrapper.result(made), x
        name = self._names[key][0]
        if name is None:
            raise NothingToCompile("a value that leaves the region holds itself")
        return name

    def _all(self, items: Any) -> str:
        return "".join(f"{self.spell(item)}, " for item in items)

    def _call(self, function: Any, *args: Any) -> str:
        return self._wrapper.call(function, *map(self.spell, args))

    def _make(self, x: Any) -> str:
        wrapper = self._wrapper
        match x:
            case Lazy(_selection=selection) if selection is not None:
                if not self._trace.strict:  # NumPy then works on the selected elements alone
                    raise _ending_at(selection.checkpoint, "the size of a result depends on data")
                return f"{self.spell(selection.values)}[{self.spell(selection.mask)}]"
            case Lazy():
                place = self._trace.place(x)
                return _as_kind(x, self._viewed(self._memory(place.storage), place.steps))
            case Complex():
                return _as_kind(x, self._complex(x))
            case Labelled():
                return x._spell(self.spell(x._values))
            case Choice():
                return self._call(_of_kind, x.tag, x.value)
            case list():
                return f"[{self._all(x)}]"
            case dict():
                return (
                    "{"
                    + "".join(f"{wrapper.constant(k)}: {self.spell(v)}, " for k, v in x.items())
                    + "}"
                )
            case tuple() if is_tuple(x):
                items = f"({self._all(x)})"
                return (
                    items
                    if type(x) is tuple
                    else wrapper.call(tuple.__new__, wrapper.constant(type(x)), items)
                )
            case slice() | Range():
                return self._call(slice if type(x) is slice else range, x.start, x.stop, x.step)
            case Bound(function=str()):
                return wrapper.attribute(self.spell(x.owner), x.function)
            case Bound():
                return self._call(MethodType, x.function, x.owner)
            case Instance():
                return self._call(_new_object, x.kind, x.attributes)
            case Function(annotations=None):
                parts = x.code, x.globals, x.closure, x.defaults, x.keyword_defaults
                return self._call(_new_function, *parts)
            case Cell():
                real = x.frame.real_cells
                return (
                    real[x.name]
                    if real
                    else self._call(CellType, self._reader.variable(x.frame, x.name))
                )
            case Absent() | Quiet() | Cursor() | Generator() | Super() | Function():
                raise NothingToCompile("a value that leaves the region cannot be made")
        return wrapper.constant(x)

    def _output(self, key: Any, node: Node) -> str:
        if key not in self._names:
            name = self._padded(node) if any(map(moves, node.shape)) else self._named(node)
            self._names[key] = name, key
        return str(self._names[key][0])

    def _named(self, node: Node) -> str:
        name = f"o{len(self.outputs)}"
        self.outputs[name] = node
        return name

    def _padded(self, node: Node) -> str:
        """A kernel's results have sizes that are known before it runs, so a part is cut out."""
        room = [self._trace.sizes.upper_bound(size) for size in node.shape]
        shape = [size for size in room if size is not None]
        if not self._trace.strict or len(shape) < node.rank:
            raise NothingToCompile("the size of a result depends on data")
        whole = overwrite(constant(0, node.dtype, shape), node, [0] * node.rank, [1] * node.rank)
        ends = "".join(f":{self._named(size_value(size))}, " for size in node.shape)
        return self._wrapper.result(f"{self._named(whole)}[{ends}].copy()")

    def _memory(self, storage: Storage) -> str:
        if storage.originals:
            raise _ending_at(storage.checkpoint, "which array a variable holds depends on data")
        if isinstance(storage, Borrowed):
            return storage.source
        if storage.pair is None:
            return self._output(storage, self._trace.root.read(storage))
        return f"{self._paired(storage.pair)}.{'real' if storage is storage.pair[0] else 'imag'}"

    def _paired(self, pair: tuple[Storage, Storage]) -> str:
        both = stack([self._trace.root.read(part) for part in pair], pair[0].anchor.rank)
        kind = self._wrapper.constant(np.result_type(both.dtype.numpy, np.complex64))
        return f"{self._output(pair, both)}.view({kind})[..., 0]"

    def _complex(self, z: Complex) -> str:
        """The real part's view is made of the complex array instead."""
        place = self._trace.place(z._real)
        if z._base is not None:
            return self._viewed(z._base[0], place.steps[z._base[1] :])
        for part in place.storage.pair or ():
            if part.originals:
                self._memory(part)
        assert place.storage.pair is not None
        return self._viewed(self._paired(place.storage.pair), place.steps)

    def _viewed(self, array: str, steps: tuple[Step, ...]) -> str:
        for function, *args in steps:
            array = self._wrapper.call(function, array, *map(self.spell, args))
        return array


def _ending_at(checkpoint: int, reason: str) -> NothingToCompile:
    ending = NothingToCompile(reason)
    ending.checkpoint = checkpoint
    return ending


def _as_kind(x: Arraylike, array: str) -> str:
    return f"{array}.item()" if x._is_python else f"{array}[()]" if x._is_scalar else array


def _of_kind(tag: int, value: np.generic) -> Any:
    return merging.KINDS[tag](value)


def _new_object(kind: Any, attributes: dict[str, Any]) -> Any:
    made = kind.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def _new_function(code: Any, namespace: Any, closure: Any, defaults: Any, named: Any) -> Any:
    function = FunctionType(code, namespace, None, defaults, closure or None)
    function.__kwdefaults__ = named
    return function
