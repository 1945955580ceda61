"""How a variable is held where the ways through a program meet.

A merged type is wide enough for the variable's value on each way. It turns such a value into
nodes, and the results of a loop or a branch back into a value.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fusewright.frontends.numpy import complexes, layout
from fusewright.frontends.numpy.complexes import Complex
from fusewright.frontends.numpy.graph_breaks import GraphBreak, NotUniform
from fusewright.frontends.numpy.lazy import ANY_INT64, Lazy, is_lazy
from fusewright.frontends.numpy.python import numbers
from fusewright.frontends.numpy.python.values import DEAD, Choice, Cursor
from fusewright.frontends.numpy.rules import common
from fusewright.frontends.numpy.scalars import BOOL_TYPES, NUMBER_TYPES, Varying, is_host_number
from fusewright.frontends.numpy.storage import Borrowed, Storage
from fusewright.frontends.numpy.trace import Trace
from fusewright.frontends.numpy.trees import is_tuple
from fusewright.frontends.numpy.wrapper import is_same_value
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape
from fusewright.graph.nodes import Node, apply, cast, constant, where
from fusewright.operators.arithmetic import equal

if TYPE_CHECKING:
    from fusewright.frontends.numpy.python.interpreter import Interpreter

MergedType: TypeAlias = "Same | Scalar | Array | Group | Parts"
Slots: TypeAlias = "list[tuple[Shape, DType]]"
# A choice's tag is the position of its type in this list.
KINDS = sorted(NUMBER_TYPES | BOOL_TYPES, key=repr)
# An int that grows by a few in each round would need years to get far beyond this.
_COUNTING, _COUNTING_STEP = 1 << 52, 8


@dataclass(frozen=True)
class Same:
    """The same object on every way."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and is_same(self.value, other.value)

    def slots(self) -> Slots:
        return []

    def nodes(self, trace: Trace, value: Any) -> list[Node]:
        return []

    def build(self, trace: Trace, nodes: Iterator[Node]) -> Any:
        return self.value


@dataclass(frozen=True)
class Scalar:
    """`constants` are kept apart from `dtypes`, since a narrower type may hold them exactly."""

    kinds: frozenset[type]
    dtypes: frozenset[np.dtype[Any]]
    constants: frozenset[tuple[type, Any]]
    bound: int

    @functools.cached_property
    def dtype(self) -> DType:
        dtypes = set(self.dtypes)
        for kind, value in sorted(self.constants, key=repr):
            with np.errstate(all="ignore"):
                held = np.asarray(value).astype(np.result_type(*dtypes or [kind])).item()
            is_narrowed = kind is float and not any(dtype.kind == "f" for dtype in dtypes)
            if not dtypes or is_narrowed or (held != value and value == value):
                dtypes.add(np.dtype(kind))
        return DType.of(np.result_type(*dtypes))

    def slots(self) -> Slots:
        return [((), self.dtype), *([((), DType.int8)] if len(self.kinds) > 1 else [])]

    def nodes(self, trace: Trace, value: Any) -> list[Node]:
        held = value.value if type(value) is Choice else value
        node = common.node(trace, held, self.dtype)
        kind: Any = numbers.kind_of(held)
        if (
            self.dtype.is_float
            and np.dtype(kind).kind in "iu"
            and numbers.bound_of(trace, held) > numbers.EXACT_IN_FLOAT64
        ):
            trace.refuse_if(apply("abs", node) >= numbers.EXACT_IN_FLOAT64)
        if len(self.kinds) == 1:
            return [node]
        is_choice = type(value) is Choice
        return [
            node,
            trace.read(value.tag) if is_choice else constant(KINDS.index(kind), DType.int8),
        ]

    def build(self, trace: Trace, nodes: Iterator[Node]) -> Any:
        node, kinds = next(nodes), sorted(self.kinds, key=KINDS.index)
        if len(kinds) == 1:
            return trace.scalar(node, kinds[0], self.bound)
        value = trace.scalar(node, node.dtype.numpy.type, self.bound)
        return Choice(value, trace.scalar(next(nodes), np.int8), tuple(kinds))


@dataclass(frozen=True)
class Array:
    """An array that only this variable reaches moves into the new storage. Any other is copied,
    and then neither the copy nor its `originals` may be written.
    """

    shape: Shape
    dtype: DType
    order: layout.Order
    originals: frozenset[Storage | None]  # None for those that a body has made

    def slots(self) -> Slots:
        return [(tuple(self.shape[k] for k in self.order), self.dtype)]

    def nodes(self, trace: Trace, value: Any) -> list[Node]:
        return [common.arranged(trace.sizes.conform(trace.read(value), self.shape), self.order)]

    def build(self, trace: Trace, nodes: Iterator[Node]) -> Any:
        x = trace.holding(next(nodes), self.order)
        storage = trace.place(x).storage
        storage.originals, storage.checkpoint = self.originals, trace.checkpoint
        trace.scope.locked |= dict.fromkeys(filter(None, self.originals), trace.checkpoint)
        return x


@dataclass(frozen=True)
class Group:
    """A tuple, or a list that only this variable reaches."""

    kind: type
    items: tuple[MergedType, ...]

    def slots(self) -> Slots:
        return [slot for item in self.items for slot in item.slots()]

    def nodes(self, trace: Trace, value: Any) -> list[Node]:
        pairs = zip(self.items, value, strict=True)
        return [node for merged_type, item in pairs for node in nodes_of(trace, merged_type, item)]

    def build(self, trace: Trace, nodes: Iterator[Node]) -> Any:
        items = [item.build(trace, nodes) for item in self.items]
        return items if self.kind is list else tuple.__new__(self.kind, items)


@dataclass(frozen=True)
class Parts:
    """A complex array, or a scalar whose type is `kind`."""

    kind: type | None
    items: tuple[MergedType, ...]

    def slots(self) -> Slots:
        return [slot for item in self.items for slot in item.slots()]

    def nodes(self, trace: Trace, value: Any) -> list[Node]:
        pairs = zip(self.items, complexes.parts(trace, value), strict=True)
        return [node for merged_type, part in pairs for node in merged_type.nodes(trace, part)]

    def build(self, trace: Trace, nodes: Iterator[Node]) -> Any:
        real, imaginary = (item.build(trace, nodes) for item in self.items)
        return complexes.paired(trace, real, imaginary, self.kind)


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is Cursor:
        return a.item is b.item and a.position == b.position
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    return (type(a) in NUMBER_TYPES or type(a) is str) and is_same_value(a, b)


def nodes_of(trace: Trace, merged_type: MergedType, value: Any) -> list[Node]:
    if value is DEAD:
        return [constant(0, dtype, shape) for shape, dtype in merged_type.slots()]
    return merged_type.nodes(trace, value)


def type_of(trace: Trace, value: Any, references: Counter[Any]) -> MergedType:
    """`references` counts how often the program reaches each storage, and each list by its id."""
    if type(value) is Choice:
        dtypes = frozenset([value.value.dtype])
        return Scalar(frozenset(value.kinds), dtypes, frozenset(), value.value._bound)
    if complexes.is_complex(value):
        parts = complexes.parts(trace, value)
        is_borrowed = type(value) is Complex and value._is_borrowed
        counts = Counter[Any]() if is_borrowed else references
        return Parts(numbers.kind_of(value), tuple(type_of(trace, x, counts) for x in parts))
    if is_host_number(value) or (is_lazy(value) and value._is_scalar):
        kind: Any = numbers.kind_of(value)
        bound = numbers.bound_of(trace, value) if kind is int else 0
        if bound > ANY_INT64:
            raise GraphBreak("an integer needs more than 64 bits")
        if kind in (bool, int, float) and not is_lazy(value) and type(value) is not Varying:
            return Scalar(frozenset([kind]), frozenset(), frozenset([(kind, value)]), bound)
        return Scalar(frozenset([kind]), frozenset([np.dtype(kind)]), frozenset(), bound)
    if is_lazy(value) and not value._selection:
        place = trace.place(value)
        storage, order = place.storage, layout.memory_order(*place.layout)
        is_private = (
            references[storage] == 1 and place.is_writable and not isinstance(storage, Borrowed)
        )
        originals = storage.originals | (frozenset() if is_private else {storage})
        return Array(place.window.shape, place.window.dtype, order, originals)
    if is_tuple(value) or (type(value) is list and references[id(value)] == 1):
        return Group(type(value), tuple(type_of(trace, item, references) for item in value))
    return Same(value)


def joined(trace: Trace, a: MergedType, b: MergedType) -> MergedType:
    if a == Same(DEAD) or b == Same(DEAD):
        return a if b == Same(DEAD) else b
    if type(a) is Scalar and type(b) is Scalar:
        merged = a.kinds | b.kinds, a.dtypes | b.dtypes, a.constants | b.constants
        return Scalar(*merged, max(a.bound, b.bound))
    if (
        type(a) is Array
        and type(b) is Array
        and (a.dtype, a.order) == (b.dtype, b.order)
        and all(map(trace.sizes.equal, a.shape, b.shape))
    ):
        return replace(a, originals=a.originals | b.originals)
    if (
        isinstance(a, Group | Parts)
        and isinstance(b, Group | Parts)
        and type(a) is type(b)
        and a.kind is b.kind
        and len(a.items) == len(b.items)
    ):
        return replace(a, items=tuple(map(functools.partial(joined, trace), a.items, b.items)))
    if type(a) is not Same or a != b:
        raise NotUniform("a variable's type or shape depends on a loop or on data")
    return a


def outliving(
    merged_type: MergedType, is_outer: Callable[[Storage], bool], is_carried: bool
) -> MergedType:
    """The type without the storages that end with a body."""
    if type(merged_type) is Array:
        return replace(
            merged_type,
            originals=frozenset(x if x and is_outer(x) else None for x in merged_type.originals),
        )
    if type(merged_type) is Scalar and is_carried and int in merged_type.kinds:
        return replace(
            merged_type,
            bound=_COUNTING if merged_type.bound <= _COUNTING + _COUNTING_STEP else ANY_INT64,
        )
    if isinstance(merged_type, Group | Parts):
        return replace(
            merged_type, items=tuple(outliving(x, is_outer, is_carried) for x in merged_type.items)
        )
    return merged_type


def with_originals_of(merged_type: MergedType, other: MergedType) -> MergedType:
    if type(merged_type) is Array and type(other) is Array:
        return replace(merged_type, originals=other.originals)
    if isinstance(merged_type, Group | Parts) and isinstance(other, Group | Parts):
        return replace(
            merged_type, items=tuple(map(with_originals_of, merged_type.items, other.items))
        )
    return merged_type


class _AllPrivate(Counter[Any]):
    def __missing__(self, key: Any) -> int:
        return 1


def select(trace: Trace, condition: Node, a: Any, b: Any) -> Any:
    """`a if condition else b`, for scalars or new arrays that have both been computed."""
    if is_same(a, b):
        return a
    merged_type = joined(trace, *(type_of(trace, x, _AllPrivate()) for x in (a, b)))
    pairs = zip(merged_type.nodes(trace, a), merged_type.nodes(trace, b), strict=True)
    return merged_type.build(
        trace, (x if trace.are_equal(x, y) else where(condition, x, y) for x, y in pairs)
    )


def for_each_kind(
    reader: Interpreter, function: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """Applies a pure function for each type that the first choice among the operands may have."""
    trace, checks = reader.trace, reader.trace.scope.checks
    choice = next(x for x in operands if type(x) is Choice)
    held, writes, result = trace.read(choice.value), trace.writes, None
    for kind in choice.kinds:
        option: Lazy = trace.scalar(cast(held, DType.of(np.dtype(kind))), kind, choice.value._bound)
        option._exact = choice.value
        applies, earlier = equal(trace.read(choice.tag), KINDS.index(kind)), len(checks)
        value = function(*(option if x is choice else x for x in operands))
        checks[earlier:] = [check & applies for check in checks[earlier:]]
        if trace.writes != writes:
            raise NotUniform("an operand's type depends on a loop or on data")
        result = value if kind is choice.kinds[0] else select(trace, applies, value, result)
    return result
