"""The algebra of sizes and indices.

    Index = int | Expr
    Expr  = a sorted sum of integer multiples of products of atoms
    Atom  = Symbol | Axis | Index // Size | Index % Size | min(Index, Index) | max(Index, Index)

A Size is an Index without axes. Division floors, and divisors are positive. Whatever is constant
is a plain int, so static shapes cost nothing. Equal values that are written alike compare equal;
a failed proof means "unknown", and may cost speed but never correctness.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from fusewright.system.forks import cached_property
from fusewright.system.memos import memoised

Index: TypeAlias = "int | Expr"
Size: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Size, ...]"
Product: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Product, int]"

# A model's layers ask the same questions, and an answer that is shared keeps its own properties.
_REMEMBERED = 4096


class Expr:
    def __init__(self, terms: Terms, key: str) -> None:
        self.terms, self.key = terms, key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        parts = [
            "*".join(map(repr, (*product, factor) if factor != 1 or not product else product))
            for product, factor in self.terms.items()
        ]
        return " + ".join(parts).replace("+ -", "- ")

    def __add__(self, other: Index) -> Index:
        return _weighted_sum(((self, 1), (other, 1))) if other else self

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int) and other in (0, 1):
            return self if other else 0
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return _weighted_sum(((self, 1), (other, -1))) if other else self

    def __rsub__(self, other: Index) -> Index:
        return _weighted_sum(((other, 1), (self, -1)))

    def __floordiv__(self, divisor: Size) -> Index:
        return _divide(self, divisor)[0]

    def __rfloordiv__(self, dividend: Index) -> Index:
        return _divide(dividend, self)[0]

    def __mod__(self, divisor: Size) -> Index:
        return _divide(self, divisor)[1]

    def __rmod__(self, dividend: Index) -> Index:
        return _divide(dividend, self)[1]

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        """The symbols and axes that the value depends on."""
        return frozenset().union(*(atom.leaves for product in self.terms for atom in product))

    @cached_property
    def sorted_leaves(self) -> list[Atom]:
        return sorted(self.leaves, key=_key)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(leaf for leaf in self.leaves if isinstance(leaf, Axis))

    @cached_property
    def typical(self) -> int:
        """See `estimate`."""
        return evaluate(self, {s: s.hint for s in self.leaves if isinstance(s, Symbol)})

    @cached_property
    def parts(self) -> dict[Product, Size]:
        """The same sum, as a Size for each product of the atoms that vary along an axis."""
        groups: dict[Product, Terms] = {}
        for product, factor in self.terms.items():
            varying = tuple(atom for atom in product if atom.axes)
            groups.setdefault(varying, {})[tuple(a for a in product if not a.axes)] = factor
        return {varying: _from_terms(terms) for varying, terms in groups.items()}

    @cached_property
    def strides(self) -> dict[Axis, Size | None]:
        """See `stride`."""
        found: dict[Axis, Size | None] = {}
        for product, factor in self.parts.items():
            if len(product) == 1 and isinstance(product[0], Axis):
                found.setdefault(product[0], factor)
            else:
                found.update({axis: None for atom in product for axis in atom.axes})
        return found

    @cached_property
    def binaries(self) -> tuple[Binary, ...]:
        """See `binaries`."""
        atoms = [atom for product in self.terms for atom in product if isinstance(atom, Binary)]
        return tuple(x for a in atoms for x in (*binaries(a.left), *binaries(a.right), a))


class Atom(Expr):
    def __init__(self, key: str) -> None:
        self.key = key  # before the atom is hashed
        self.terms = {(self,): 1}

    def __reduce__(self) -> tuple[type[Atom], tuple[object, ...]]:
        return type(self), self.arguments()

    def arguments(self) -> tuple[object, ...]:
        raise NotImplementedError


class Symbol(Atom):
    """A size known at launch, at least `least`. `hint`, a typical value, only steers speed."""

    def __init__(self, number: int, least: int = 0, hint: int = 1024) -> None:
        super().__init__(f"s{number}>{least}~{hint}")
        self.number, self.least, self.hint = number, least, hint
        self.leaves, self.axes = frozenset((self,)), frozenset()

    def arguments(self) -> tuple[object, ...]:
        return self.number, self.least, self.hint

    def __repr__(self) -> str:
        return f"s{self.number}"


class Bounded(Symbol):
    """A loop's counter, or a size from data. It has a value only inside a body (see `control`).

    `most` may depend on the symbols around that body. None sets no limit.
    """

    def __init__(self, number: int, most: Size | None, least: int = 0, hint: int = 32) -> None:
        Atom.__init__(self, f"k{number}>{least}~{hint}<({'' if most is None else _key(most)})")
        self.number, self.most, self.least, self.hint = number, most, least, hint
        self.leaves, self.axes = frozenset((self,)), frozenset()
        outer = (leaf.depth for leaf in leaves_of(most or 0) if isinstance(leaf, Bounded))
        self.depth: int = 1 + max(outer, default=0)

    def arguments(self) -> tuple[object, ...]:
        return self.number, self.most, self.least, self.hint

    def __repr__(self) -> str:
        return f"k{self.number}"


class Axis(Atom):
    """A coordinate or loop variable in `range(extent)`."""

    def __init__(self, number: int, extent: Size) -> None:
        super().__init__(f"i{number}<({_key(extent)})")
        self.number, self.extent = number, extent
        self.leaves = self.axes = frozenset((self,))

    def arguments(self) -> tuple[object, ...]:
        return self.number, self.extent

    def __repr__(self) -> str:
        return f"i{self.number}"


class Binary(Atom):
    """`name` is a key of `BINARY`. Build these through the operators, which simplify."""

    def __init__(self, name: str, left: Index, right: Index) -> None:
        super().__init__(f"{name}({_key(left)},{_key(right)})")
        self.name, self.left, self.right = name, left, right
        self.leaves = leaves_of(left) | leaves_of(right)

    def arguments(self) -> tuple[object, ...]:
        return self.name, self.left, self.right

    def __repr__(self) -> str:
        return f"{self.name}({self.left}, {self.right})"


def _key(index: Index) -> str:
    return index.key if isinstance(index, Expr) else str(index)


def _from_terms(terms: Terms) -> Index:
    keyed = sorted(
        ("*".join([atom.key for atom in product]) or "~", factor, product)
        for product, factor in terms.items()
        if factor
    )
    if not keyed:
        return 0
    _, factor, product = keyed[0]
    if len(keyed) == 1 and not product:
        return factor
    if len(keyed) == 1 and factor == 1 and len(product) == 1:
        return product[0]
    key = "+".join([f"{factor}{text}" for text, factor, _ in keyed])
    return Expr({product: factor for _, factor, product in keyed}, key)


def terms_of(index: Index) -> Terms:
    return index.terms if isinstance(index, Expr) else {(): index}


def parts_of(index: Index) -> dict[Product, Size]:
    return index.parts if isinstance(index, Expr) else {(): index}


def leaves_of(index: Index) -> frozenset[Atom]:
    return index.leaves if isinstance(index, Expr) else frozenset()


def axes_of(index: Index) -> frozenset[Axis]:
    return index.axes if isinstance(index, Expr) else frozenset()


def total(indices: Iterable[Index]) -> Index:
    return _weighted_sum(tuple([(index, 1) for index in indices]))


@memoised(_REMEMBERED)
def _product(first: Expr, second: Index) -> Index:
    terms: Terms = {}
    for left, a in first.terms.items():
        for right, b in terms_of(second).items():
            product = tuple(sorted(left + right, key=_key)) if right else left
            terms[product] = terms.get(product, 0) + a * b
    return _from_terms(terms)


@memoised(_REMEMBERED)
def _weighted_sum(addends: tuple[tuple[Index, Size], ...]) -> Index:
    """Sorts the terms once, where multiplying and adding would do so at each step."""
    terms: Terms = {}
    for index, weight in addends:
        scaled, scale = (index, weight) if isinstance(weight, int) else (index * weight, 1)
        for product, factor in terms_of(scaled).items():
            terms[product] = terms.get(product, 0) + factor * scale
    return _from_terms(terms)


def volume(sizes: Iterable[Index]) -> Index:
    result: Index = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


@memoised(_REMEMBERED)
def minimum(a: Index, b: Index) -> Index:
    return a if at_most(a, b) else b if at_most(b, a) else Binary("min", *sorted((a, b), key=_key))


@memoised(_REMEMBERED)
def maximum(a: Index, b: Index) -> Index:
    return b if at_most(a, b) else a if at_most(b, a) else Binary("max", *sorted((a, b), key=_key))


BINARY: dict[str, Callable[[Index, Index], Index]] = {
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": minimum,
    "max": maximum,
}


def substitute(index: Index, values: Mapping[Atom, Index] | Mapping[Axis, Index]) -> Index:
    """Replaces symbols and axes, all at once."""
    if not isinstance(index, Expr) or index.leaves.isdisjoint(values):
        return index
    if isinstance(index, Binary):
        return BINARY[index.name](substitute(index.left, values), substitute(index.right, values))
    if isinstance(index, Atom):
        return values[index]  # type: ignore[index]
    terms = index.terms.items()
    return _weighted_sum(
        tuple([(volume([substitute(x, values) for x in atoms]), k) for atoms, k in terms])
    )


def evaluate(size: Size, values: Mapping[Atom, int]) -> int:
    result = substitute(size, values)
    assert isinstance(result, int), f"{result} has an unbound symbol"
    return result


def estimate(size: Size) -> int:
    """A typical value, from the symbols' hints."""
    return size if isinstance(size, int) else size.typical


def binaries(index: Index) -> tuple[Binary, ...]:
    """Every division, remainder, minimum and maximum inside, innermost first."""
    return index.binaries if isinstance(index, Expr) else ()


def stride(index: Index, axis: Axis) -> Size | None:
    """How much `index` grows for each step along `axis`; None if that is not constant."""
    return index.strides.get(axis, 0) if isinstance(index, Expr) else 0


@memoised(_REMEMBERED)
def bounds(index: Index) -> tuple[Size, Size] | None:
    """The least and greatest value over all axes, or something wider."""
    if not axes_of(index):
        return index, index
    lows, highs = [], []
    for product, factor in parts_of(index).items():
        if len(product) > 1 or (span := _atom_bounds(product[0]) if product else (1, 1)) is None:
            return None
        if product and not _is_nonnegative(factor):
            if not _is_nonnegative(-factor):
                return None
            span = span[1], span[0]
        lows.append((span[0], factor))
        highs.append((span[1], factor))
    return _weighted_sum(tuple(lows)), _weighted_sum(tuple(highs))


def _atom_bounds(atom: Atom) -> tuple[Size, Size] | None:
    if isinstance(atom, Axis):
        return 0, atom.extent - 1
    assert isinstance(atom, Binary)
    if atom.name == "mod":
        return 0, atom.right - 1
    left, right = bounds(atom.left), bounds(atom.right)
    if left is None or right is None:
        return None
    return BINARY[atom.name](left[0], right[0]), BINARY[atom.name](left[1], right[1])


def _is_nonnegative(size: Size) -> bool:
    return size >= 0 if isinstance(size, int) else _is_never_negative(size)


@memoised(4096)  # nested quotients, as strided convolutions make, ask the same again and again
def _is_never_negative(size: Expr) -> bool:
    if isinstance(size, Binary) and size.name != "mod":
        sides = _is_nonnegative(size.left), _is_nonnegative(size.right)
        return any(sides) if size.name == "max" else all(sides) if size.name == "min" else sides[0]
    if isinstance(size, Atom):
        return True
    # With each symbol counted from its least value, no term may be negative.
    shifted = total(
        volume([atom + atom.least if isinstance(atom, Symbol) else atom for atom in product]) * k
        for product, k in size.terms.items()
    )
    terms = terms_of(shifted).items()
    if all(k >= 0 and all(map(_is_nonnegative, product)) for product, k in terms):
        return True
    return _holds_at_the_ends(size)


def _holds_at_the_ends(size: Expr) -> bool:
    """A size that only grows or only falls with an atom is least at one end of that atom's range.

    Minima and maxima go first, and then the innermost symbol, whose limit may hold outer ones.
    Without such symbols, only quotients by a number are tried, as in `n // 2 <= n`.
    """
    every = {atom: None for product in size.terms for atom in product}
    atoms = [a for a in every if any(isinstance(x, Bounded) for x in a.leaves)]
    if not atoms and all(isinstance(x.right, int) for x in size.binaries) and size.typical >= 0:
        atoms = [a for a in every if isinstance(a, Binary) and a.name == "div"]
    if not atoms:
        return False
    atom = max(atoms, key=lambda a: (a.depth, a.number) if isinstance(a, Bounded) else (math.inf,))
    if any(product.count(atom) > 1 for product in size.terms):
        return False
    rest = _from_terms({product: k for product, k in size.terms.items() if atom not in product})
    slope = exact_quotient(size - rest, atom)
    assert slope is not None
    rises, falls = _is_nonnegative(slope), _is_nonnegative(-slope)

    def holds(end: Size | None) -> bool:
        return end is not None and _is_nonnegative(rest + slope * end)

    if isinstance(atom, Bounded):
        return (falls or holds(atom.least)) and (rises or holds(atom.most))
    assert isinstance(atom, Binary)
    if atom.name in ("min", "max"):
        is_either = rises if atom.name == "max" else falls
        return (any if is_either else all)(map(holds, (atom.left, atom.right)))
    if atom.name == "mod":
        return _is_nonnegative(atom.right - 1) and holds(0) and holds(atom.right - 1)
    if not isinstance(atom.right, int) or not (rises or falls):
        return False
    # x - d + 1 <= x // d * d <= x
    end = atom.left - (atom.right - 1 if rises else 0)
    return _is_nonnegative(rest * atom.right + slope * end + atom.right - 1)


def at_most(a: Index, b: Index) -> bool:
    """Whether `a <= b` can be proved for all values of the axes and symbols."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    span = bounds(b - a)
    return span is not None and _is_nonnegative(span[0])


def within(index: Index, extent: Size) -> bool:
    span = bounds(index)
    return span is not None and _is_nonnegative(span[0]) and _is_nonnegative(extent - 1 - span[1])


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if it divides for all values of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None

    def leading(polynomial: Size) -> tuple[Product, int]:
        terms = terms_of(polynomial).items()
        return max(terms, key=lambda term: (len(term[0]), [a.key for a in reversed(term[0])]))

    quotient: Size = 0
    divisor_atoms, divisor_factor = leading(divisor)
    while size != 0:
        atoms, factor = leading(size)
        left = list(atoms)
        for atom in divisor_atoms:
            if atom not in left:
                return None
            left.remove(atom)
        if not divisor_factor or factor % divisor_factor:
            return None
        step = volume(left) * (factor // divisor_factor)
        quotient, size = quotient + step, size - step * divisor
    return quotient


def _split_multiples(index: Index, divisor: Size) -> tuple[Index, Index]:
    """(q, r) with `index = q * divisor + r`, moving into q whatever plainly divides."""
    quotient: list[Index] = []
    rest: list[Index] = []
    for product, factor in parts_of(index).items():
        if (whole := exact_quotient(factor, divisor)) is not None:
            quotient.append(volume(product) * whole)
        elif not product and isinstance(factor, int) and isinstance(divisor, int):
            quotient.append(factor // divisor)
            rest.append(factor % divisor)
        else:
            rest.append(volume(product) * factor)
    return total(quotient), total(rest)


@memoised(_REMEMBERED)
def _divide(index: Index, divisor: Size) -> tuple[Index, Index]:
    if divisor == 1:
        return index, 0
    if divisor == 0:  # only the coordinates of an empty tensor divide by zero
        return 0, 0
    quotient, rest = _split_multiples(index, divisor)
    # (q*d + r) // d = q + k, when k*d <= r < (k+1)*d
    span = bounds(rest)
    k = span[0] // divisor if span and isinstance(span[0], int) and isinstance(divisor, int) else 0
    if rest == 0 or within(rest - k * divisor, divisor):
        return quotient + k, rest - k * divisor
    # (a*g + b) // (e*g) = a // e, when 0 <= b < g
    for product, factor in parts_of(rest).items():
        if isinstance(factor, int) and isinstance(divisor, int):
            factor = math.gcd(factor, divisor)
        smaller = exact_quotient(divisor, factor)
        if product and factor != 1 and smaller is not None and _is_nonnegative(factor):
            high, low = _split_multiples(rest, factor)
            if within(low, factor):
                return quotient + high // smaller, high % smaller * factor + low
    divided: Index = Binary("div", rest, divisor)
    remainder: Index = Binary("mod", rest, divisor)
    if isinstance(rest, Binary) and rest.name == "div":  # x // a // b = x // (a*b)
        divided = rest.left // (rest.right * divisor)
    elif isinstance(rest, Binary) and rest.name == "mod":
        smaller = exact_quotient(rest.right, divisor)
        if smaller is not None:  # x % (e*d) // d = x // d % e, and x % (e*d) % d = x % d
            divided, remainder = rest.left // divisor % smaller, rest.left % divisor
    return quotient + divided, remainder


def rejoin(index: Index) -> Index:
    """Applies `x // d * d + x % d = x` where that leaves fewer divisions."""
    before = len(binaries(index))
    if before < 2:
        return index

    def expanded(atom: Atom) -> Index:
        if isinstance(atom, Binary) and atom.name == "mod":
            return atom.left - atom.left // atom.right * atom.right
        return atom

    terms = terms_of(index).items()
    joined = total(volume(map(expanded, product)) * factor for product, factor in terms)
    return joined if len(binaries(joined)) < before else index


def coordinates(shape: Sequence[Size], first: int = 0) -> tuple[Index, ...]:
    """An axis for each dimension, numbered from `first`; 0 for a dimension of 1."""
    return _coordinates(tuple(shape), first)


@memoised(1024)  # the same axes again are found in a dict by identity, and know their own strides
def _coordinates(shape: Shape, first: int) -> tuple[Index, ...]:
    return tuple(0 if size == 1 else Axis(first + k, size) for k, size in enumerate(shape))


def bind(axes: Sequence[Index], values: Sequence[Index]) -> dict[Axis, Index]:
    """The substitution that puts `values` for the result of `coordinates`."""
    return {a: value for a, value in zip(axes, values, strict=True) if isinstance(a, Axis)}


def flatten(position: Sequence[Index], shape: Sequence[Size]) -> Index:
    """The row-major offset of a position."""
    step: Size = 1
    offsets = []
    for coordinate, size in zip(reversed(position), reversed(shape), strict=True):
        offsets.append((coordinate, step))
        step = step * size
    return rejoin(_weighted_sum(tuple(offsets)))


def unflatten(offset: Index, shape: Sequence[Size]) -> tuple[Index, ...]:
    """The position of a row-major offset that lies inside `shape`."""
    position = []
    for size in reversed(shape[1:]):
        offset, coordinate = _divide(offset, size)
        position.append(coordinate)
    return (0 if shape[0] == 1 else offset, *reversed(position)) if shape else ()
