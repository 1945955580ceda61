"""The symbols of one graph. Each has a value in this call, which settles every question.

A graph is right for those values. It is right for others where all `conditions` hold.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from fusewright.errors import GraphError
from fusewright.frontends.numpy.history import History, Record
from fusewright.graph.index import Atom, Shape, Size, Symbol, at_most, coordinates, evaluate
from fusewright.graph.nodes import Node, broadcast_to, view

# Colours and coordinates, which are worth unrolling, stay constant until they do change.
_LONGEST_FIXED = 4
# A length that has changed once is likely to grow, so code is not tuned for a shorter one.
_LEAST_HINT = 64


class Sizes:
    def __init__(self, history: History) -> None:
        self.values: dict[Atom, int] = {}
        self.conditions: dict[Size, None] = {}  # each is at least 0
        self._history = history
        self._first_values: dict[Atom, int] = {}

    def value(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        return self.values[size] if isinstance(size, Symbol) else evaluate(size, self.values)

    def shape(self, shape: Sequence[Size]) -> tuple[int, ...]:
        return tuple(map(self.value, shape))

    def at_most(self, a: Size, b: Size) -> bool:
        holds = self.value(a) <= self.value(b)
        condition = b - a if holds else a - b - 1
        if not at_most(0, condition):
            self.conditions[condition] = None
        return holds

    def equal(self, a: Size, b: Size) -> bool:
        return a == b or (self.at_most(a, b) and self.at_most(b, a))

    def pin(self, size: Size) -> int:
        """The value, for code that is going to depend on it."""
        value = self.value(size)
        self.equal(size, value)
        return value

    def pin_all(self) -> None:
        for symbol in self.values:
            self.pin(symbol)

    def dimension(self, length: int, site: Hashable) -> Size:
        """The size that stands for a dimension of an array that enters the graph."""
        record = self._history.note(site, length)
        if not self._may_change(length, record):
            return length
        same = self._match(length, record, iter(self.values))
        size = self._new_symbol(length, record) if same is None else same
        if length == 1:  # the layout of such an array says nothing about that of longer ones
            self.pin(size)
        return size

    def lift(self, number: int, site: Hashable, nearby: Sequence[Size]) -> Size:
        """The size that stands for a program's own integer, which it may have read off a shape."""
        record = self._history.note(site, number)
        if number < 1 or not self._may_change(number, record):
            return number
        size = self._match(number, record, self._formulas(number, nearby))
        if size is None:
            size = self._new_symbol(number, record) if record.has_changed else number
        self.pin(size)
        return size

    def conform(self, x: Node, shape: Sequence[Size]) -> Node:
        """x under another spelling of its shape."""
        if x.shape == tuple(shape):
            return x
        if x.rank != len(shape) or not all(map(self.equal, x.shape, shape)):
            raise GraphError(f"shapes {self.shape(x.shape)} and {self.shape(shape)} differ")
        at = zip(x.shape, coordinates(shape), strict=True)
        return view(x, shape, [0 if size == 1 else i for size, i in at])

    def stretch(self, x: Node, shape: Shape) -> Node:
        if x.shape == shape:
            return x
        pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
        spelled = [1 if own != size and self.value(own) == 1 else size for own, size in pairs]
        return broadcast_to(self.conform(x, spelled), shape)

    def common_shape(self, shapes: Sequence[Shape]) -> Shape:
        """What the shapes broadcast to, if they do."""
        if len(set(shapes)) == 1:
            return shapes[0]
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(max(sizes, key=lambda n: (self.value(n), n != 1)) for sizes in columns)

    def broadcast(self, operands: Sequence[Node]) -> list[Node]:
        shape = self.common_shape([x.shape for x in operands])
        return [self.stretch(x, shape) for x in operands]

    def _may_change(self, number: int, record: Record) -> bool:
        return record.has_changed or (self._history.is_loose and number > _LONGEST_FIXED)

    def _formulas(self, number: int, nearby: Sequence[Size]) -> Iterator[Size]:
        """The simple ones that come to this number, likeliest first."""
        factors = [(size, self.value(size)) for size in (*nearby, *self.values)]
        known = [(size, n) for size, n in factors if not isinstance(size, int)]
        yield from (size + k for k in (0, -1, -2, 1, 2) for size, n in known if n + k == number)
        yield from (size // 2 for size, n in known if n // 2 == number)
        yield from (a * b for a, n in known for b, m in factors if n * m == number)

    def _match(self, number: int, record: Record, candidates: Iterator[Size]) -> Size | None:
        """A size that fits both this call and the first, which is seldom chance."""
        for size in () if record.is_free else candidates:
            if self.value(size) == number and evaluate(size, self._first_values) == record.first:
                return size
        record.is_free = record.has_changed
        return None

    def _new_symbol(self, value: int, record: Record) -> Symbol:
        record.has_been_one |= value == 1
        least = 1 if record.has_been_one or self._history.is_loose else 2
        symbol = Symbol(len(self.values), least, max(value, record.first, _LEAST_HINT))
        self.values[symbol], self._first_values[symbol] = value, record.first
        return symbol
