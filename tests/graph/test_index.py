"""The index algebra against Python's integers, at every point of small ranges."""

import itertools
import operator
import pickle
import random

import pytest

from fusewright.graph import index as ix
from fusewright.graph.index import Axis, Symbol

S, T = Symbol(0, least=1), Symbol(1)
OPERATIONS = [
    (operator.add, operator.add),
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (ix.minimum, min),
    (ix.maximum, max),
]


def value(index, point):
    if isinstance(index, int):
        return index
    if isinstance(index, ix.Binary):
        function = {"div": operator.floordiv, "mod": operator.mod, "min": min, "max": max}
        return function[index.name](value(index.left, point), value(index.right, point))
    if isinstance(index, ix.Atom):
        return point[index]
    return sum(k * ix.volume(value(a, point) for a in atoms) for atoms, k in index.terms.items())


class Space:
    """Two axes, and all points of them and of the symbols."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        is_symbolic = seed % 2
        self.positive = [2, 3, 4, 6, 8, 12] + [S, S, 2 * S, T + 1, S * (T + 1)] * is_symbolic
        self.axes = [
            Axis(k, rng.choice([2, 3, 4, 6] + [S, S, T, 2 * S] * is_symbolic)) for k in (0, 1)
        ]
        self.leaves = self.axes * 2 + [-3, 1, 5] + [S, T] * is_symbolic
        self.points = []
        for s, t in itertools.product((1, 2, 3), (0, 1, 3)) if is_symbolic else [(1, 0)]:
            sizes = {S: s, T: t}
            for at in itertools.product(*(range(value(a.extent, sizes)) for a in self.axes)):
                self.points.append(sizes | dict(zip(self.axes, at, strict=True)))

    def values(self, index):
        return [value(index, point) for point in self.points]

    def expression(self, depth):
        """An index, and its values as worked out with no algebra."""
        if depth == 0:
            leaf = self.rng.choice(self.leaves)
            return leaf, self.values(leaf)
        symbolic, plain = self.rng.choice(OPERATIONS)
        left, lefts = self.expression(depth - 1)
        right, rights = self.expression(self.rng.randrange(depth))
        if plain in (operator.floordiv, operator.mod) or (
            plain is operator.mul and self.rng.random() < 0.9
        ):
            right = self.rng.choice(self.positive)
            rights = self.values(right)
        return symbolic(left, right), list(map(plain, lefts, rights))


@pytest.mark.parametrize("first", range(0, 1200, 300))
def test_random_expressions(first):
    for seed in range(first, first + 300):
        check_expression(seed)


def check_expression(seed):
    space = Space(seed)
    index, expected = space.expression(4)
    assert space.values(index) == expected, seed
    assert space.values(ix.rejoin(index)) == expected, seed
    assert pickle.loads(pickle.dumps(index)) == index
    if span := ix.bounds(index):
        lows, highs = map(space.values, span)
        assert all(map(operator.le, lows, expected)) and all(map(operator.le, expected, highs)), (
            seed
        )
    other, others = space.expression(2)
    assert not ix.at_most(index, other) or all(map(operator.le, expected, others)), seed
    axis = space.axes[0]
    if (step := ix.stride(index, axis)) is not None:
        start = ix.substitute(index, {axis: 0})
        assert space.values(start + axis * step) == expected, seed
    for point, wanted in list(zip(space.points, expected, strict=True))[::7]:
        assert ix.evaluate(index, point) == wanted, seed


@pytest.mark.parametrize("shape", [(2, 3, 4), (S, 3, T), (4, 1, S * T)])
def test_flatten_and_unflatten_cancel(shape):
    at, offset = ix.coordinates(shape), Axis(9, ix.volume(shape))
    assert ix.unflatten(ix.flatten(at, shape), shape) == at
    assert ix.flatten(ix.unflatten(offset, shape), shape) == offset


def test_exact_quotient():
    assert ix.exact_quotient((S + 2) * (T + 1) * 6, 3 * T + 3) == 2 * S + 4
    assert ix.exact_quotient(S * T + 1, S) is None
    assert ix.exact_quotient(S, 0) is None


def test_the_halves_of_any_length_stay_inside_it():
    n = Symbol(0, 2, 512)
    for half in n // 2, (n + 1) // 2:
        assert ix.within(Axis(0, half), n) and ix.within(half + Axis(0, n - half), n)
    assert ix.within(n // 2 + Axis(0, n // 2), n)
    assert not ix.within((n + 1) // 2 + Axis(0, (n + 1) // 2), n)
