"""The symbols of one graph. Each has a value in this call, which settles every question.

A graph is right for those values. It is right for others where all `conditions` hold. A size that
holds a loop's counter, or comes from data, is said to move: a question about it is settled only
if all of its values give the same answer.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence

from fusewright.errors import GraphError
from fusewright.frontends.numpy.graph_breaks import NotUniform
from fusewright.frontends.numpy.profile import Profile, Record
from fusewright.graph.index import (
    Atom,
    Binary,
    Bounded,
    Shape,
    Size,
    Symbol,
    at_most,
    coordinates,
    evaluate,
    exact_quotient,
    leaves_of,
    maximum,
    minimum,
    terms_of,
    total,
    volume,
)
from fusewright.graph.nodes import Node, broadcast_to, view

# Colours and coordinates, which are worth unrolling, stay constant until they do change.
_LONGEST_FIXED = 4
# A length that has changed once is likely to grow, so code is not tuned for a shorter one.
_LEAST_HINT = 64
LARGEST_SIZE = 1 << 48
_LARGEST_FACTOR = 1 << 24  # most symbols are below this, so that their products fit 64 bits


def moves(size: Size) -> bool:
    return any(isinstance(leaf, Bounded) for leaf in leaves_of(size))


class Sizes:
    """`facts` gives the moving sizes that are at least 0 where the program now is.

    `check` makes the kernel test that one more is.
    """

    def __init__(
        self, profile: Profile, facts: Callable[[], list[Size]], check: Callable[[Size], None]
    ) -> None:
        self.values: dict[Atom, int] = {}
        self.sources: dict[Atom, str] = {}  # the Python expression for each symbol
        self.conditions: dict[Size, None] = {}  # each is at least 0
        self._profile, self._facts, self._check = profile, facts, check
        self._first_values: dict[Atom, int] = {}

    def value(self, size: Size) -> int:
        """For a size that moves, a typical value other than 1."""
        if isinstance(size, int):
            return size
        hints = {leaf: leaf.hint for leaf in size.leaves if isinstance(leaf, Bounded)}
        return max(2, evaluate(size, self.values | hints)) if hints else evaluate(size, self.values)

    def shape(self, shape: Sequence[Size]) -> tuple[int, ...]:
        return tuple(map(self.value, shape))

    def spell(self, size: Size) -> str:
        """As a Python expression, given the functions `div` and `mod`."""
        sources = {repr(symbol): source for symbol, source in self.sources.items()}
        return re.sub(r"s\d+", lambda name: f"({sources[name[0]]})", repr(size))

    def decide(self, a: Size, b: Size) -> bool | None:
        """Whether `a <= b`. None if that changes while the kernel runs, or is not known."""
        if isinstance(a, int) and isinstance(b, int):
            return a <= b
        if self._is_never_negative(b - a):
            return True
        return False if self._is_never_negative(a - b - 1) else None

    def _is_never_negative(self, size: Size) -> bool:
        candidates = [size, *(size - fact for fact in self._facts() if moves(size))]
        if any(at_most(0, candidate) for candidate in candidates):
            return True
        for least in map(self._least, candidates):
            if least is not None and self.value(least) >= 0:
                if not at_most(0, least):
                    self.conditions[least] = None
                return True
        return False

    def _least(self, size: Size) -> Size | None:
        """A bound from below that does not move."""
        terms = terms_of(size)
        atoms = {atom: None for product in terms for atom in product if moves(atom)}
        if not atoms:
            return size
        atom = max(atoms, key=lambda x: x.number if isinstance(x, Bounded) else LARGEST_SIZE)
        rest = total(volume(product) * k for product, k in terms.items() if atom not in product)
        slope = exact_quotient(size - rest, atom)
        if slope is None or moves(slope):
            return None
        rises = self.decide(0, slope)
        ends: list[Size | None]
        if isinstance(atom, Bounded):
            ends = [atom.least if rises else atom.most]
        elif isinstance(atom, Binary) and atom.name == "mod":
            ends = [0 if rises else atom.right - 1]
        elif isinstance(atom, Binary) and atom.name == "div":
            end = None if moves(atom.right) else self._least(atom.left if rises else -atom.left)
            ends = [None if end is None else (end if rises else -end) // atom.right]
        else:
            assert isinstance(atom, Binary)
            ends = [atom.left, atom.right]
        found = [None if end is None else self._least(rest + slope * end) for end in ends]
        known = [least for least in found if least is not None]
        if len(ends) == 2 and (getattr(atom, "name", "") == "max") == rises:  # either will do
            return max(known, key=self.value, default=None)
        return minimum(known[0], known[-1]) if len(known) == len(found) else None

    def upper_bound(self, size: Size) -> Size | None:
        """One that does not move."""
        least = self._least(-size)
        return None if least is None else -least

    def at_most(self, a: Size, b: Size) -> bool:
        holds = self.decide(a, b)
        if holds is None:
            raise NotUniform("it depends on a length or a position that changes within a loop")
        return holds

    def expect(self, a: Size, b: Size) -> bool:
        """Like `at_most`, for what must hold unless the program raises an error."""
        holds = self.decide(a, b)
        if holds is None:
            self._check(b - a)
        return holds is not False

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.decide(a, b) else b if self.decide(b, a) else minimum(a, b)

    def maximum(self, a: Size, b: Size) -> Size:
        return b if self.decide(a, b) else a if self.decide(b, a) else maximum(a, b)

    def equal(self, a: Size, b: Size) -> bool:
        return a == b or (self.at_most(a, b) and self.at_most(b, a))

    def pin(self, size: Size) -> int:
        """The value, for code that is going to depend on it."""
        if moves(size):
            raise NotUniform("it needs a number that changes within a loop")
        value = self.value(size)
        self.equal(size, value)
        return value

    def pin_all(self, shape: Sequence[Size] = ()) -> None:
        for size in (*shape, *self.values):
            self.pin(size)

    def magnitude(self, size: Size) -> int:
        """A bound of the absolute value."""

        def of_atom(atom: Atom, is_factor: bool) -> int:
            if isinstance(atom, Binary):
                sides = self.magnitude(atom.left), self.magnitude(atom.right)
                return {"div": sides[0], "mod": sides[1]}.get(atom.name, max(sides))
            most = atom.most if isinstance(atom, Bounded) else atom
            if isinstance(most, int):
                return abs(most)
            is_small = most is not None and is_factor and self.decide(most, _LARGEST_FACTOR)
            return _LARGEST_FACTOR if is_small else LARGEST_SIZE

        bound = 0
        for product, factor in terms_of(size).items():
            for atom in product:
                factor *= of_atom(atom, len(product) > 1)
            bound += abs(factor)
        return bound

    def dimension(self, length: int, site: Hashable, source: str) -> Size:
        """The size that stands for a dimension of an array that enters the graph."""
        record = self._profile.note_dimension(site, length)
        if not record.has_changed and not (self._profile.is_loose and length > _LONGEST_FIXED):
            return length
        record.has_been_one |= length == 1
        least = 1 if record.has_been_one or self._profile.is_loose else 2
        size = self.symbol(length, record, source, least)
        if length == 1:  # the layout of such an array says nothing about that of longer ones
            self.pin(size)
        return size

    def symbol(self, value: int, record: Record | None, source: str, least: int) -> Symbol:
        """One that fits both this call and the first is used again, as that is seldom chance."""
        first = value if record is None else abs(record.first)
        for symbol in () if record is None or record.is_free else self.values:
            if (self.values[symbol], self._first_values[symbol]) == (value, first):
                assert isinstance(symbol, Symbol)
                return symbol
        if record is not None:
            record.is_free = record.has_changed
        symbol = Symbol(len(self.values), least, max(value, first, _LEAST_HINT))
        self.values[symbol], self._first_values[symbol] = value, first
        self.sources[symbol] = source
        return symbol

    def conform(self, x: Node, shape: Sequence[Size]) -> Node:
        """x under another spelling of its shape."""
        if x.shape == tuple(shape):
            return x
        pairs = [(a, b) for a, b in zip(x.shape, shape, strict=False) if a != b]
        if x.rank != len(shape) or not all(
            self.expect(a, b) and self.expect(b, a) for a, b in pairs
        ):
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
        return tuple(
            max(sizes, key=lambda n: (self.value(n) != 1, n != 1, not moves(n)))
            for sizes in columns
        )

    def broadcast(self, operands: Sequence[Node]) -> list[Node]:
        shape = self.common_shape([x.shape for x in operands])
        return [self.stretch(x, shape) for x in operands]
