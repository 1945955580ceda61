"""A kernel is a loop nest over flat buffers.

    Kernel = for outer axes: sweeps over the inner axes, then the stores that have no inner axis
    Value  = Const | Position | Load | Op | Total | Running

Values are scalars that form a DAG. A `Total` has no inner axes, so what reads it lies in a later
sweep (see `sweeps`). Halves are only loaded, selected, cast and stored: arithmetic is float32.
Every load sees memory as it was before the kernel. Where a kernel overwrites an element that it
reads, it does both at the same point, so it is enough to do those stores last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Protocol, TypeVar

from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import Axis, Bounded, Index, Size, axes_of, rejoin, substitute, volume
from fusewright.graph.nodes import topological
from fusewright.graph.primitives import PRIMITIVES
from fusewright.system.forks import cached_property


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    size: Size  # in elements

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Equal only to itself: `Values` makes each once. `axes` are those that it varies along."""

    dtype: DType
    operands: tuple[Value, ...]
    axes: frozenset[Axis]


@dataclass(frozen=True, eq=False, repr=False)
class Const(Value):
    value: Number


@dataclass(frozen=True, eq=False, repr=False)
class Position(Value):
    """An index as an int64."""

    index: Index


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
    """`buffer[offset + shift]`. The offset of a `guarded` load may lie outside the buffer; memory
    is then not touched, and the value is unspecified.

    A load of a wider type than the buffer's reads several elements as one word, and its offset
    counts such words.
    """

    buffer: Buffer
    offset: Index
    guarded: bool

    @property
    def shift(self) -> Value | None:
        """The part of the address that comes from data, as an int64."""
        return self.operands[0] if self.operands else None


@dataclass(frozen=True, eq=False, repr=False)
class Op(Value):
    primitive: str


@dataclass(frozen=True, eq=False, repr=False)
class Conversion(Op):
    """A cast that nobody asked for: a half is widened for arithmetic, or rounded for a store.

    Where fusion puts the one after the other, both go.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Total(Value):
    """The operand reduced over all inner axes. A contraction has two, and sums their product."""

    reducer: str

    @property
    def is_float_sum(self) -> bool:
        return self.reducer == "add" and self.dtype.is_float


@dataclass(frozen=True, eq=False, repr=False)
class Running(Value):
    """The operand reduced along the only inner axis, up to and including this point."""

    reducer: str


@dataclass(frozen=True)
class Store:
    """`buffer[offset + shift] = value`, where `condition` holds.

    A plain store happens once for each offset. One that `revisits` happens at every point of the
    loop nest, and combines the value into the buffer with `reducer`, if there is one. Without a
    shift, that reduces over the axes that the offset lacks, starting from the reducer's identity.
    With a shift it is a scatter onto what the buffer holds, in order along the axes that the
    offset lacks. Its condition is then `index < count`, on unsigned numbers, and updates with
    different indices never meet.
    """

    buffer: Buffer
    offset: Index
    value: Value
    reducer: str | None = None
    shift: Value | None = None
    condition: Value | None = None

    @property
    def revisits(self) -> bool:
        return self.reducer is not None or self.shift is not None

    @property
    def operands(self) -> tuple[Value, ...]:
        return tuple(v for v in (self.value, self.shift, self.condition) if v is not None)


@dataclass(frozen=True)
class Kernel:
    """An axis in `limits` stops short of its extent, at an index of the other outer axes."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    limits: Mapping[Axis, Index] = field(default_factory=dict)
    origins: tuple[str, ...] = ()

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.outer + self.inner

    @property
    def points(self) -> Size:
        return volume(axis.extent for axis in self.axes)

    @cached_property
    def values(self) -> list[Value]:
        """Operands first."""
        return topological([value for store in self.stores for value in store.operands])

    @cached_property
    def depths(self) -> dict[Value, int]:
        """How many sweeps must be over before each value is known."""
        depth: dict[Value, int] = {}
        for value in self.values:
            deepest = max(map(depth.__getitem__, value.operands), default=0)
            depth[value] = deepest + isinstance(value, Total)
        return depth

    @cached_property
    def loads(self) -> list[Load]:
        return [value for value in self.values if isinstance(value, Load)]

    @cached_property
    def accesses(self) -> list[Load | Store]:
        return [*self.stores, *self.loads]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        scattered = [store.buffer for store in self.stores if store.shift]
        return tuple(dict.fromkeys([*(load.buffer for load in self.loads), *scattered]))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def serial(self) -> frozenset[Axis]:
        """The outer axes along which some store comes back to the same place."""
        lacking = [set(self.outer) - axes_of(s.offset) for s in self.stores if s.revisits]
        return frozenset().union(*lacking)

    @cached_property
    def limiting(self) -> frozenset[Axis]:
        """The axes that `limits` depend on. Their loops must lie outside, and take single steps."""
        return frozenset().union(*map(axes_of, self.limits.values()))

    @cached_property
    def is_contraction(self) -> bool:
        return any(isinstance(v, Total) and len(v.operands) == 2 for v in self.values)

    @cached_property
    def is_scan(self) -> bool:
        return any(isinstance(value, Running) for value in self.values)


class Named(Protocol):
    @property
    def name(self) -> str: ...


@dataclass(frozen=True)
class Invocation:
    """A graph's `Call`, on buffers."""

    callee: Named
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    origins: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.callee.name

    @property
    def arguments(self) -> list[Buffer]:
        """The operands, then the results that are not carried."""
        return [*self.reads, *(buffer for buffer in self.writes if buffer not in self.reads)]


@dataclass(frozen=True)
class Nest:
    """A step whose bodies are programs. Their inputs and outputs are buffers from around it.

    The checks of the bodies stand, in turn, for `checks`, which are checks of the program around
    and are never really written: one that fails ends the call at once.
    """

    bodies: tuple[Program, ...]
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    checks: tuple[Buffer, ...]
    origins: tuple[str, ...]

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Step").lower()

    @property
    def symbols(self) -> tuple[Bounded, ...]:
        """Those that have a value only inside the bodies."""
        return ()


@dataclass(frozen=True)
class LoopStep(Nest):
    """Runs its body for each value of the counter, and only while `condition` holds a true bool.

    The rounds of one that `is_parallel` may run in any order or at once, each with its own scratch.
    """

    counter: Bounded
    condition: Buffer | None = None
    is_parallel: bool = False

    @property
    def symbols(self) -> tuple[Bounded, ...]:
        return (self.counter,)


@dataclass(frozen=True)
class IfStep(Nest):
    """Runs its first body if `condition` holds a true bool or is positive, else its second."""

    condition: Buffer | Size


@dataclass(frozen=True)
class BindStep(Nest):
    """Runs its body with these values. One in a buffer is an int64, to be moved into range."""

    sizes: Mapping[Bounded, Buffer | Size]

    @property
    def symbols(self) -> tuple[Bounded, ...]:
        return tuple(self.sizes)


Step = Kernel | Invocation | Nest


@dataclass(frozen=True)
class Program:
    """Steps in an order that works. Any buffer that is not an input or an output is scratch.

    Each of `checks` holds one bool, to be tested as soon as it is written: see `Graph.checks`.
    The writers of a `pieced` buffer write different parts of it, so they may run at once.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    checks: tuple[Buffer, ...] = ()
    pieced: frozenset[Buffer] = frozenset()
    replaced: frozenset[Buffer] = frozenset()  # the inputs that get a whole new value


def cost(value: Value) -> int:
    """In simple vector instructions."""
    if not isinstance(value, Op):
        return 1
    converts_half = (
        value.primitive == "cast" and value.dtype.is_half != value.operands[0].dtype.is_half
    )
    return 3 if converts_half else PRIMITIVES[value.primitive].cost


_V = TypeVar("_V", bound=Value)


class Values:
    """Makes the values of one kernel, each once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def _make(
        self,
        kind: type[_V],
        dtype: DType,
        operands: tuple[Value, ...],
        axes: frozenset[Axis],
        *fields: Any,
    ) -> _V:
        key = (kind, dtype, operands, *fields)
        if key not in self._made:
            self._made[key] = kind(dtype, operands, axes, *fields)
        made: _V = self._made[key]
        return made

    def const(self, dtype: DType, value: Number) -> Value:
        key = dtype, repr(value), math.copysign(1, value)
        made: Value = self._made.setdefault(key, Const(dtype, (), frozenset(), value))
        return made

    def position(self, index: Index) -> Value:
        if isinstance(index, int):
            return self.const(DType.int64, index)
        return self._make(Position, DType.int64, (), index.axes, index)

    def load(
        self,
        buffer: Buffer,
        offset: Index,
        guarded: bool = False,
        shift: Value | None = None,
        *,
        dtype: DType | None = None,
    ) -> Value:
        axes = axes_of(offset) | shift.axes if shift else axes_of(offset)
        return self._make(
            Load, dtype or buffer.dtype, (shift,) if shift else (), axes, buffer, offset, guarded
        )

    def op(self, primitive: str, *operands: Value, dtype: DType | None = None) -> Value:
        dtype = dtype or (DType.bool if PRIMITIVES[primitive].compares else operands[-1].dtype)
        return self._make(Op, dtype, operands, _axes(operands), primitive)

    def cast(self, value: Value, dtype: DType, kind: type[Op] = Op) -> Value:
        if value.dtype is dtype:
            return value
        if isinstance(value, Const) and value.dtype.is_float and dtype.is_float:
            return self.const(dtype, dtype.convert(value.value))
        if isinstance(value, Op) and value.primitive == "cast":
            (source,) = value.operands
            if source.dtype is DType.bool:
                return self.cast(source, dtype)
            was_exact = dtype.is_half and value.dtype is dtype.widened
            is_implicit = kind is Conversion and isinstance(value, Conversion)
            if source.dtype is dtype and (was_exact or is_implicit):
                return source
        return self._make(kind, dtype, (value,), value.axes, "cast")

    def total(self, reducer: str, operands: tuple[Value, ...], inner: Iterable[Axis]) -> Value:
        axes = _axes(operands).difference(inner)
        return self._make(Total, operands[0].dtype, operands, axes, reducer)

    def running(self, reducer: str, operand: Value, inner: Iterable[Axis]) -> Value:
        return self._make(Running, operand.dtype, (operand,), operand.axes.union(inner), reducer)

    def moved(
        self,
        value: Value,
        axes: Mapping[Axis, Index],
        swap: Callable[[Value], Value | None] = lambda _: None,
        inner: tuple[Axis, ...] = (),
    ) -> Value:
        """`copy`, for one value. Only totals and running values need `inner`."""
        return self.copy([Store(Buffer("", value.dtype, 1), 0, value)], axes, inner, swap)[0].value

    def copy(
        self,
        stores: Iterable[Store],
        axes: Mapping[Axis, Index],
        inner: tuple[Axis, ...],
        swap: Callable[[Value], Value | None] = lambda _: None,
        buffers: Mapping[Buffer, Buffer] = MappingProxyType({}),
    ) -> list[Store]:
        """Stores remade here, with `axes` and `buffers` substituted, and new `inner` axes.

        Where `swap` gives a value (one of these), it stands for the one that it was asked about.
        """

        def moved(index: Index) -> Index:
            return rejoin(substitute(index, axes))

        def remade(value: Value, operands: list[Value]) -> Value:
            match value:
                case Op(primitive="cast"):
                    return self.cast(operands[0], value.dtype, type(value))
                case Op():
                    return self.op(value.primitive, *operands, dtype=value.dtype)
                case Load():
                    buffer = buffers.get(value.buffer, value.buffer)
                    offset = moved(value.offset)
                    return self.load(buffer, offset, value.guarded, *operands, dtype=value.dtype)
                case Const():
                    return self.const(value.dtype, value.value)
                case Position():
                    return self.position(moved(value.index))
                case Total():
                    return self.total(value.reducer, tuple(operands), inner)
            assert isinstance(value, Running)
            return self.running(value.reducer, operands[0], inner)

        stores = list(stores)
        new: dict[Value, Value] = {}
        for value in topological([v for store in stores for v in store.operands]):
            new[value] = swap(value) or remade(value, [new[x] for x in value.operands])
        return [
            replace(
                store,
                buffer=buffers.get(store.buffer, store.buffer),
                offset=moved(store.offset),
                value=new[store.value],
                shift=store.shift and new[store.shift],
                condition=store.condition and new[store.condition],
            )
            for store in stores
        ]


def _axes(operands: tuple[Value, ...]) -> frozenset[Axis]:
    axes = operands[0].axes
    for operand in operands[1:]:
        axes = axes if operand.axes <= axes else axes | operand.axes
    return axes
