"""Items and methods of tuples, lists and dicts: the region's own, and real ones."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.frontends.numpy.graph_breaks import GraphBreak, NothingToCompile, NotUniform
from fusewright.frontends.numpy.lazy import Arraylike
from fusewright.frontends.numpy.python import iteration, merging, numbers, objects
from fusewright.frontends.numpy.python.heap import DICTS
from fusewright.frontends.numpy.python.values import Choice, Cursor, External, Range
from fusewright.frontends.numpy.rules import masks
from fusewright.frontends.numpy.scalars import is_host_number, pinned
from fusewright.frontends.numpy.trees import is_tuple, leaves, map_leaves
from fusewright.operators.arithmetic import equal

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

_PURE_STRING_METHODS = ("lower", "upper", "strip", "startswith", "endswith", "split", "replace")


def _kind(x: Any) -> type:
    return type(x.value if type(x) is External else x)


def _as_index(x: Any) -> Any:
    return x.value if type(x) is Choice and bool not in x.kinds else x


def load(reader: Interpreter, owner: Any, key: Any) -> Any:
    heap = reader.heap
    if isinstance(owner, Arraylike):
        return reader.call_library(operator.getitem, [owner, map_leaves(_as_index, key)], {})
    if owner is np.mgrid or owner is np.ogrid:
        return reader.call_library(owner.__getitem__, [key], {})
    if owner is np.s_:
        return key
    if method := objects.special_method(reader, owner, "__getitem__"):
        return reader.call(method, [key], {})
    if _kind(owner) in DICTS:
        return heap.item(owner, heap.key(key)) if type(owner) is External else owner[heap.key(key)]
    key = _as_index(key)
    if (
        type(owner) is External
        and _kind(owner) in (list, tuple)
        and is_host_number(key)
        and not owner.changes
        and not owner.has_grown
    ):
        return heap.item(owner, operator.index(key))
    items = heap.plain(owner) if type(owner) is Range else heap.opened(owner)
    if type(items) not in (list, str, range) and not is_tuple(items):
        raise GraphBreak(objects.reason_for(owner))
    if isinstance(key, Arraylike):
        return _picked(reader, items, key)
    if not all(x is None or is_host_number(x) for x in leaves(key)):
        raise NotUniform("a sequence is sliced at a position that changes")
    return reader.own(items[pinned(key)]) if type(key) is slice else items[pinned(key)]


def _picked(reader: Interpreter, items: Any, key: Any) -> Any:
    """One of a few numbers, at a position that the kernel computes."""
    trace = reader.trace
    if not items or not all(numbers.kind_of(x) for x in items) or key.dtype.kind not in "iu":
        raise NotUniform("a sequence is indexed at a position that changes")
    at, count = numbers.element(trace, numbers.to_integer(trace, "trunc", key)), len(items)
    size = trace.known_size(key)
    if size is None or not (trace.sizes.decide(0, size) and trace.sizes.decide(size, count - 1)):
        trace.refuse_if((at < -count) | (at >= count))
    result = items[-1]
    for k, item in enumerate(items[:-1]):
        result = merging.select(trace, equal(at, k) | equal(at, k - count), item, result)
    return result


def store(reader: Interpreter, owner: Any, key: Any, value: Any) -> None:
    heap = reader.heap
    if isinstance(owner, Arraylike):
        held = value.value if type(value) is Choice else value
        reader.call_library(
            operator.setitem, [owner, map_leaves(_as_index, heap.plain(key)), held], {}
        )
    elif method := objects.special_method(reader, owner, "__setitem__"):
        reader.call(method, [key, value], {})
    elif _kind(owner) not in (list, *DICTS):
        raise GraphBreak(objects.reason_for(owner))
    elif type(owner) is not External:
        reader.require_own(owner)
        if type(key) is slice:
            value = iteration.listed(reader, value)
        owner[heap.key(key)] = value
    else:
        key = heap.key(key)
        if _kind(owner) is list:
            key = range(operator.index(heap.length(owner)))[operator.index(key)]
        else:
            owner.has_grown |= not heap.has(owner, key)
        heap.change(owner, f"[{heap.wrapper.constant(key)}] = {{}}", value)
        owner.changes[key] = value


def contains(reader: Interpreter, container: Any, item: Any) -> Any:
    heap = reader.heap
    if _kind(container) in (set, frozenset, *DICTS):
        key = heap.key(item)
        return heap.has(container, key) if type(container) is External else key in container
    items = heap.opened(container)
    if type(items) is str:
        return heap.key(item) in items
    if type(items) not in (tuple, list):
        raise GraphBreak(objects.reason_for(container))
    found: Any = False
    for candidate in items:
        is_equal = candidate is item or reader.truth(reader.operate(operator.eq, [candidate, item]))
        if is_equal is True:
            return True
        found = reader.operate(operator.or_, [found, is_equal])
    return found


def length(reader: Interpreter, x: Any) -> Any:
    if selection := masks.selection_of(x):
        return masks.length(reader.trace, selection)
    if isinstance(x, Arraylike) and x.ndim:
        return x.shape[0]
    if method := objects.special_method(reader, x, "__len__"):
        return reader.call(method, [], {})
    if type(x) is Range:
        cursor: Any = iteration.iterate(reader, x)
        return reader.trace.integer(reader.trace.sizes.maximum(cursor.length(), 0))
    if _kind(x) in (list, str, set, *DICTS) or issubclass(_kind(x), tuple):
        return reader.heap.length(x) if type(x) is External else len(x)
    raise GraphBreak(objects.reason_for(x))


def call_method(
    reader: Interpreter, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    heap, kind = reader.heap, _kind(owner)
    if kind in DICTS:
        return _of_dict(reader, owner, name, args, kwargs)
    if name == "_replace" and not args:
        return heap.opened(owner)._replace(**kwargs)
    if kind is str and name in _PURE_STRING_METHODS:
        return reader.own(getattr(heap.opened(owner), name)(*map(heap.key, args)))
    if kind is str and name == "format" and not kwargs:
        return heap.opened(owner).format(*printable(reader, args))
    if kind is not list or kwargs:
        raise GraphBreak(f"{kind.__name__}.{name} is not compiled")
    if name == "copy":
        return reader.own(list(heap.opened(owner), *args))
    if name == "extend":
        (iterable,) = args
        for item in iteration.listed(reader, iterable):
            call_method(reader, owner, "append", [item], {})
        return None
    if type(owner) is External and name == "append":
        (item,) = args
        heap.change(owner, ".append({})", item)
        owner.has_grown = True
        return None
    if type(owner) is External or name not in ("append", "insert", "pop", "reverse"):
        raise NothingToCompile(f"list.{name} is not compiled")
    reader.require_own(owner)
    return getattr(owner, name)(*args)


def printable(reader: Interpreter, values: Any) -> list[Any]:
    """A number that changes would need a plan for each of its values."""
    opened = [reader.heap.opened(x) for x in values]
    if not all(type(x) in (str, int, float, bool) for x in opened):
        raise NothingToCompile("it makes text of something other than a constant")
    return opened


def _of_dict(
    reader: Interpreter, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    heap = reader.heap
    if name == "get" and not kwargs and 0 < len(args) < 3:
        return (
            load(reader, owner, args[0]) if contains(reader, owner, args[0]) else (*args, None)[1]
        )
    if name in ("keys", "values", "items") and not args and not kwargs:
        keys: Any = iteration.iterate(reader, owner)
        items = {
            "keys": keys.item,
            "values": lambda k: load(reader, owner, keys.item(k)),
            "items": lambda k: (keys.item(k), load(reader, owner, keys.item(k))),
        }
        return Cursor(keys.length, items[name], False, owner, keys.scope)
    if name == "copy" and _kind(owner) is dict and not args and not kwargs:
        return reader.own(dict(heap.opened(owner)))
    if name in ("update", "merge") and len(args) < 2:
        for key, value in [*(pair for x in args for pair in pairs(reader, x)), *kwargs.items()]:
            if name == "merge" and key in owner:
                raise GraphBreak(f"the keyword {key!r} is repeated")
            store(reader, owner, key, value)
        return None
    if name == "pop" and type(owner) is dict and not kwargs:
        reader.require_own(owner)
        return owner.pop(heap.key(args[0]), *args[1:])
    raise NothingToCompile(f"dict.{name} is not compiled")


def pairs(reader: Interpreter, x: Any) -> list[Any]:
    """The keys and values of a dict, or of an iterable of pairs."""
    if _kind(x) in DICTS:
        return list(reader.heap.opened(x).items())
    if objects.class_of(x) not in (None, list, tuple):
        raise GraphBreak(objects.reason_for(x))
    return [iteration.listed(reader, pair) for pair in iteration.listed(reader, x)]
