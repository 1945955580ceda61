"""Symbolic sizes, and the conditions on them under which a translation holds."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import GraphError
from fusewright.graph.index import (
    Atom,
    Bounded,
    Shape,
    Size,
    Symbol,
    at_most,
    binaries,
    coordinates,
    evaluate,
    exact_quotient,
    leaves_of,
    substitute,
    terms_of,
    volume,
)
from fusewright.graph.nodes import Node, constant, view
from fusewright.graph.views import reshape


class NeedsFeeds(Exception):
    """The translation cannot go on until a call gives the inputs."""


class VariesInBody(Exception):
    """A loop or a branch needs sizes that are not the same each time its body runs."""


class Sizes:
    """Questions that algebra cannot settle are answered for example sizes, and become `guards`.

    Before any call, the examples are guesses, and whatever an operator needs is taken to hold.
    """

    def __init__(self, is_guessing: bool) -> None:
        self.is_guessing = is_guessing
        self.examples: dict[Atom, int] = {}
        self.guards: dict[Size, None] = {}  # each is at least 0
        self.equalities: list[tuple[Size, Size]] = []

    def symbol(self, least: int, hint: int, example: int | None) -> Symbol:
        made = Symbol(len(self.examples), least, hint)
        self.examples[made] = hint if example is None else example
        return made

    def at_most(self, a: Size, b: Size) -> bool:
        if at_most(a, b) or at_most(b + 1, a):
            return at_most(a, b)
        margin = b - a
        if counter := _innermost_counter(margin):
            answers = {self.at_most(0, end) for end in _at_ends(margin, counter)}
            if len(answers) > 1:
                raise VariesInBody
            return answers.pop()
        holds = evaluate(margin, self.examples) >= 0
        self.guards[margin if holds else -1 - margin] = None
        return holds

    def require(self, a: Size, b: Size, message: str) -> None:
        """That `a <= b`."""
        if self.is_guessing and not (at_most(b + 1, a) or _innermost_counter(b - a)):
            self.guards.update({} if at_most(a, b) else {b - a: None})
        elif not self.at_most(a, b):
            raise GraphError(message)

    def equal(self, a: Size, b: Size, is_needed: bool = False) -> bool:
        if isinstance(a - b, int):
            return a == b
        is_possible = not (at_most(a + 1, b) or at_most(b + 1, a) or _innermost_counter(a - b))
        if is_needed and self.is_guessing and is_possible:
            self.guards.update({b - a: None, a - b: None})
        elif not (self.at_most(a, b) and self.at_most(b, a)):
            return False
        self.equalities.append((a, b))
        return True

    def fixed(self, size: Size) -> int:
        """For what must be a number, such as an axis. Each other value is compiled anew."""
        if isinstance(size, int):
            return size
        if _innermost_counter(size):
            raise VariesInBody
        if self.is_guessing:
            raise NeedsFeeds
        self.equal(size, value := evaluate(size, self.examples))
        return value

    def clamped(self, size: Size, least: Size, greatest: Size) -> Size:
        size = size if self.at_most(size, greatest) else greatest
        return size if self.at_most(least, size) else least

    def quotient(self, size: Size, divisor: Size) -> Size:
        """Of a division that must leave nothing over."""
        if (exact := exact_quotient(size, divisor)) is not None:
            return exact
        message = f"{self.show(size)} elements do not divide by {self.show(divisor)}"
        self.require(1, divisor, message)
        if not self.equal(size % divisor, 0, is_needed=True):
            raise GraphError(message)
        return size // divisor

    def conform(self, x: Node, shape: Sequence[Size | None]) -> Node:
        """x, with its dimensions written as in `shape`, which they must equal. None fits any."""
        if len(shape) == x.rank:
            wanted = tuple(own if n is None else n for own, n in zip(x.shape, shape, strict=True))
            if wanted == x.shape:
                return x
            if all(self.equal(a, b, is_needed=True) for a, b in zip(x.shape, wanted, strict=True)):
                return constant(0, x.dtype, wanted) if 0 in (*wanted, *x.shape) else _as(x, wanted)
        raise GraphError(f"the shape {self.show(*x.shape)} should be {self.show(*shape)}")

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        if volume(shape) != x.size:
            if not self.equal(x.size, volume(shape), is_needed=True):
                listed = self.show(*x.shape), self.show(*shape)
                raise GraphError("the shape {} cannot be reshaped to {}".format(*listed))
            x = self.conform(reshape(x, [x.size]), [volume(shape)])
        return reshape(x, shape)

    def common(self, *shapes: Shape) -> Shape:
        """What the shapes broadcast to."""
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for k, size in enumerate(shape, len(result) - len(shape)):
                other = result[k]
                if size in (1, other):
                    continue
                if other != 1 and self.equal(size, other, is_needed=True):
                    result[k] = min(
                        other, size, key=lambda n: (not isinstance(n, int), len(str(n)))
                    )
                elif self.equal(other, 1):
                    result[k] = size
                elif not self.equal(size, 1):
                    listed = " and ".join(self.show(*shape) for shape in shapes)
                    raise GraphError(f"the shapes {listed} do not broadcast")
        return tuple(result)

    def toward(self, x: Node, shape: Shape) -> Node:
        """x, with each dimension written either as 1 or as in the `shape` that it broadcasts to."""
        if x.rank > len(shape):
            raise GraphError(f"{self.show(*x.shape)} does not broadcast to {self.show(*shape)}")
        pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
        return self.conform(x, [n if a != 1 and self.equal(a, n, True) else 1 for a, n in pairs])

    def aligned(self, *nodes: Node) -> list[Node]:
        """The nodes, ready to broadcast."""
        if all(x.shape == nodes[0].shape or not x.shape for x in nodes):
            return list(nodes)
        shape = self.common(*(x.shape for x in nodes))
        return [self.toward(x, shape) for x in nodes]

    def show(self, *sizes: Size | None) -> str:
        known = {} if self.is_guessing else self.examples
        listed = ("any" if size is None else str(substitute(size, known)) for size in sizes)
        return f"[{', '.join(listed)}]"


def _as(x: Node, shape: Shape) -> Node:
    at = coordinates(shape)
    return view(x, shape, [0 if own == 1 else i for own, i in zip(x.shape, at, strict=True)])


def _innermost_counter(size: Size) -> Bounded | None:
    counters = [leaf for leaf in leaves_of(size) if isinstance(leaf, Bounded)]
    return max(counters, key=lambda counter: counter.number, default=None)


def _at_ends(size: Size, counter: Bounded) -> list[Size]:
    """The size in the first and the last round, if it lies between those in all the others."""
    is_linear = all(product.count(counter) <= 1 for product in terms_of(size)) and not any(
        counter in part.leaves for part in binaries(size)
    )
    if counter.most is None or not is_linear:
        raise VariesInBody
    ends: list[dict[Atom, Size]] = [{counter: end} for end in (counter.least, counter.most)]
    return [substitute(size, end) for end in ends]
