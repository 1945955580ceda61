"""Iterators over ranges, arrays and containers, and those that are made from them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import CodeType
from typing import TYPE_CHECKING, Any

from fusewright.frontends.numpy.graph_breaks import GraphBreak, NothingToCompile, NotUniform
from fusewright.frontends.numpy.lazy import Arraylike, is_lazy
from fusewright.frontends.numpy.python import numbers, objects
from fusewright.frontends.numpy.python.branches import Outcome
from fusewright.frontends.numpy.python.cfg import TOTAL, cfg_of
from fusewright.frontends.numpy.python.merging import is_same
from fusewright.frontends.numpy.python.values import Cursor, External, Frame, Generator, Range
from fusewright.frontends.numpy.scalars import Varying, is_host_number
from fusewright.frontends.numpy.sizes import moves
from fusewright.frontends.numpy.trees import is_tuple
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, ceil_div, maximum, volume
from fusewright.graph.nodes import cast, size_value

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

EXHAUSTED, NOTHING = object(), object()
# A loop over a longer list stays Python's, so that its body is compiled once.
_LONGEST_LIST = 16
_LONGEST_LIST_OF_NUMBERS = 64
_YIELD_EACH: CodeType = (item for item in "").gi_code  # type: ignore[attr-defined]


def iterate(reader: Interpreter, x: Any) -> Cursor | Generator:
    trace, scope = reader.trace, reader.trace.scope
    if type(x) is Generator:
        return x
    if type(x) is Cursor:
        _require_own(reader, x)
        taken, x.scope = replace(x), None
        return taken
    if type(x) is Range:
        return _over_range(reader, x)
    if isinstance(x, Arraylike) and x.ndim and not x._has_attributes_of_its_own:
        length = x._shape[0]
        return Cursor(lambda: length, lambda k: x[trace.integer(k)], True, x, scope)
    if method := objects.special_method(reader, x, "__iter__"):
        return iterate(reader, reader.call(method, [], {}))
    if type(x) is External and type(x.value) in (list, tuple):
        return _over_real_sequence(reader, x)
    items = reader.heap.opened(x)
    if type(items) is dict:
        return _over_keys(reader, x, list(items))
    if type(items) in (list, str, range) or is_tuple(items):
        return Cursor(lambda: len(items), _picker(items), False, items, scope)
    raise GraphBreak("it loops over something that only Python can read")


def _picker(items: Any) -> Callable[[Size], Any]:
    return lambda k: items[k]


def _over_keys(reader: Interpreter, mapping: Any, keys: list[Any]) -> Cursor:
    heap, is_real = reader.heap, type(mapping) is External

    def size() -> int:
        return len({*keys, *mapping.changes} if is_real else mapping)

    def unchanged_length() -> int:
        if size() != len(keys) or (not is_real and list(mapping) != keys):
            raise GraphBreak("a dict changes size while it is looped over")
        return len(keys)

    item = _picker([heap.from_key(key) for key in keys])
    return Cursor(unchanged_length, item, False, mapping, reader.trace.scope)


def _over_real_sequence(reader: Interpreter, x: External) -> Cursor:
    heap = reader.heap
    length = heap.length(x)
    limit = _LONGEST_LIST_OF_NUMBERS if all(map(is_host_number, x.value[:4])) else _LONGEST_LIST
    if not reader.options.strict and (type(length) is Varying or length > limit):
        raise NothingToCompile("it loops over a long list, or over one whose length changes")
    length = operator.index(length)

    def unchanged_length() -> int:
        heap.length(x)
        return length

    return Cursor(unchanged_length, functools.partial(heap.item, x), False, x, reader.trace.scope)


def _over_range(reader: Interpreter, x: Range) -> Cursor:
    trace = reader.trace
    start, stop = trace.known_size(x.start), trace.known_size(x.stop)
    step: Any = trace.known_size(x.step)
    if step is None or moves(step):
        step = trace.size(x.step)
        is_forward = trace.sizes.expect(1, step)
    else:
        is_forward = trace.sizes.at_most(0, step)
    if not trace.sizes.expect(1, step if is_forward else -step):
        raise GraphBreak("a range has a step of 0")
    if start is None:
        start = trace.size(x.start)
    if stop is None:  # it may well be negative, and then the range is empty
        end = cast(trace.read(x.stop), DType.int64) - size_value(start)
        reach = trace.bind(end if is_forward else -end, None)
    else:
        reach = stop - start if is_forward else start - stop
    if step not in (1, -1) and not trace.sizes.decide(0, reach):
        reach = maximum(reach, 0)
    count = ceil_div(reach, step if is_forward else -step)
    return Cursor(lambda: count, lambda k: trace.integer(start + k * step), True, None, trace.scope)


def _require_own(reader: Interpreter, cursor: Cursor) -> None:
    if cursor.scope is not reader.trace.scope:
        raise NotUniform("an iterator is shared, or is advanced in a loop or a branch on data")


def advance(reader: Interpreter, iterator: Any, is_own: bool = False) -> Any:
    """The next item, or `EXHAUSTED`."""
    if type(iterator) is Generator:
        frame = iterator.frame
        if frame.scope is not reader.trace.scope or frame in reader.frames:
            raise NotUniform("a generator is advanced in a loop or a branch on data")
        iterator.is_over = iterator.is_over or reader.enter(frame) is Outcome.RETURNED
        if iterator.is_over:
            return EXHAUSTED
        item, frame.stack[-1] = frame.stack[-1], None
        return item
    if type(iterator) is not Cursor:
        raise GraphBreak("it advances an iterator that only Python can read")
    if not is_own:
        _require_own(reader, iterator)
    if reader.trace.sizes.at_most(iterator.length(), iterator.position):
        return EXHAUSTED
    iterator.position += 1
    return iterator.item(iterator.position - 1)


def _plain(reader: Interpreter, x: Any) -> Any:
    return reader.heap.opened(x) if type(x) is External and is_tuple(x.value) else x


def each(reader: Interpreter, iterable: Any) -> Iterator[Any]:
    iterator = iterate(reader, _plain(reader, iterable))
    if (
        type(iterator) is Cursor
        and iterator.is_uniform
        and not reader.options.strict
        and reader.trace.sizes.value(iterator.length()) > _LONGEST_LIST_OF_NUMBERS
    ):
        raise NothingToCompile("it takes a long array or range apart")
    while (item := advance(reader, iterator)) is not EXHAUSTED:
        reader.spend_step()
        yield item


def listed(reader: Interpreter, iterable: Any) -> list[Any]:
    items: list[Any] = []
    with reader.holding(items):
        items.extend(each(reader, iterable))
    return items


def fold(reader: Interpreter, combine: Callable[[Any, Any], Any], iterable: Any, start: Any) -> Any:
    """A generator combines each item where it would yield it, so its loop can be a native one."""
    held = [start, iterate(reader, _plain(reader, iterable))]
    with reader.holding(held):
        if start is NOTHING and (start := advance(reader, held[1])) is EXHAUSTED:
            raise GraphBreak("a sequence is empty")
        iterator = held[1]
        if type(iterator) is Cursor and not iterator.is_uniform:
            held[0] = start
            for item in each(reader, iterator):
                held[0] = combine(held[0], item)
            return held[0]
    generator = _yielding(reader, iterator) if isinstance(iterator, Cursor) else iterator
    frame = generator.frame
    frame.combine, frame.variables[TOTAL] = combine, start
    advance(reader, generator)
    return frame.variables[TOTAL]


def _yielding(reader: Interpreter, cursor: Cursor) -> Generator:
    """Its code has the place of the user's line."""
    caller, (file, _, line) = reader.frames[-1], reader.trace.origin.rpartition(":")
    cfg = cfg_of(_YIELD_EACH.replace(co_filename=file, co_firstlineno=int(line)))
    namespaces = caller.globals, caller.builtins
    return Generator(Frame(cfg, *namespaces, reader.trace.scope, {".0": cursor}, {}))


def _cursor(reader: Interpreter, x: Any) -> Cursor:
    cursor = iterate(reader, x)
    if type(cursor) is not Cursor:
        raise GraphBreak("it wraps a generator in another iterator")
    return cursor


def zipped(reader: Interpreter, *iterables: Any, strict: Any = False) -> Cursor:
    cursors, sizes = [_cursor(reader, x) for x in iterables], reader.trace.sizes

    def length() -> Size:
        shortest, *others = (cursor.length() - cursor.position for cursor in cursors)
        for other in others:
            if strict and not sizes.equal(shortest, other):
                raise GraphBreak("the lengths of what it zips differ")
            shortest = sizes.minimum(shortest, other)
        return shortest

    def item(k: Size) -> tuple[Any, ...]:
        return tuple(cursor.item(cursor.position + k) for cursor in cursors)

    return Cursor(length, item, all(x.is_uniform for x in cursors), cursors, reader.trace.scope)


def mapped(reader: Interpreter, function: Any, *iterables: Any) -> Cursor:
    inner = zipped(reader, *iterables)
    return replace(
        inner,
        item=lambda k: reader.call(function, list(inner.item(k)), {}),
        holds=(function, inner),
    )


def enumerated(reader: Interpreter, iterable: Any, start: Any = 0) -> Cursor:
    inner, first = zipped(reader, iterable), reader.trace.size(start)
    return replace(inner, item=lambda k: (reader.trace.integer(first + k), *inner.item(k)))


def backwards(reader: Interpreter, sequence: Any) -> Cursor:
    if type(sequence) in (Cursor, Generator) or (is_lazy(sequence) and sequence._is_scalar):
        raise GraphBreak("it reverses an iterator")
    if objects.special_method(reader, sequence, "__iter__"):
        raise GraphBreak("it reverses an object")
    inner = _cursor(reader, sequence)
    length = inner.length()
    return replace(inner, length=lambda: length, item=lambda k: inner.item(length - 1 - k))


def _over_sequence(reader: Interpreter, x: Any) -> Cursor:
    if type(x) in (Cursor, Generator) or objects.special_method(reader, x, "__iter__"):
        raise GraphBreak("it combines iterators")
    return _cursor(reader, x)


def product(reader: Interpreter, *sequences: Any, repeat: Any = 1) -> Cursor:
    """It reads all of its operands at once, which changes nothing for a range."""
    pools = [x if type(x) is Range else tuple(listed(reader, x)) for x in sequences]
    cursors = [_cursor(reader, x) for x in pools] * operator.index(repeat)
    lengths = [cursor.length() for cursor in cursors]
    if not all(reader.trace.sizes.at_most(1, n) for n in lengths):
        raise NothingToCompile("a sequence is empty")

    def item(k: Size) -> tuple[Any, ...]:
        places = (k // volume(lengths[j + 1 :]) % n for j, n in enumerate(lengths))
        return tuple(cursor.item(at) for cursor, at in zip(cursors, places, strict=True))

    is_uniform = all(cursor.is_uniform for cursor in cursors)
    if not is_uniform:
        lengths = [reader.trace.sizes.pin(n) for n in lengths]
    return Cursor(lambda: volume(lengths), item, is_uniform, pools, reader.trace.scope)


def coordinates(reader: Interpreter, *shape: Any) -> Cursor:
    first = reader.heap.opened(shape[0])
    lengths = first if len(shape) == 1 and type(first) is tuple else shape
    if not all(numbers.kind_of(n) is int for n in lengths):
        raise GraphBreak("a shape needs integers")
    return product(reader, *(Range(0, n, 1) for n in lengths))


def elements(reader: Interpreter, x: Any, /) -> Cursor:
    if not is_lazy(x):
        raise GraphBreak(objects.reason_for(x))
    inner = coordinates(reader, x.shape)
    return replace(inner, item=lambda k: (at := inner.item(k), x[at]), holds=x)


def _rearranged(function: Any, reader: Interpreter, sequences: Sequence[Any]) -> Cursor:
    """For a function of `itertools` that is lazy, so the sequences must stay as they are."""

    def current() -> list[list[Any]]:
        if any(isinstance(x, Arraylike) for x in sequences):
            raise NotUniform("it combines the elements of arrays")
        return [listed(reader, _over_sequence(reader, x)) for x in sequences]

    def length() -> int:
        if not is_same(tuple(map(tuple, pools)), tuple(map(tuple, current()))):
            raise GraphBreak("a sequence changes while it is looped over")
        return len(items)

    pools = current()
    items = list(function(*pools))
    return Cursor(length, _picker(items), False, items, reader.trace.scope)


def pairwise(reader: Interpreter, sequence: Any, /) -> Cursor:
    return _rearranged(itertools.pairwise, reader, [sequence])


def chain(reader: Interpreter, *sequences: Any) -> Cursor:
    return _rearranged(itertools.chain, reader, sequences)


def combinations(reader: Interpreter, iterable: Any, r: Any) -> Cursor:
    pool = listed(reader, iterable)
    if math.comb(len(pool), operator.index(r)) > _LONGEST_LIST_OF_NUMBERS:
        raise NothingToCompile("it loops over many combinations")
    return _cursor(reader, tuple(itertools.combinations(pool, r)))
