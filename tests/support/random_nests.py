"""Seeded random programs of loops, branches and writes, whose results are exact.

They are written as a user writes them, statement by statement, on a few arrays and scalars.
Integers wrap. Floats are never reduced by an array operator, so every order of evaluation that
the compiler may choose gives the same bits, and a loop's own sums show whether it kept their order.
"""

import random

import numpy as np

from fusewright.graph import control, nodes, reductions, views
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Bounded, Symbol, at_most, coordinates, evaluate, minimum, within
from tests.support.random_graphs import Case, signature_of


def random_nest(seed, extents=(3, 4, 5, 7, 9, 12), symbolic=False, deepest=3):
    return _Writer(seed, extents, symbolic, deepest).case()


def random_independent_nest(seed, extents, symbolic=False):
    """Most of these can run in lanes or on threads, and the rest only just cannot."""
    return _IndependentWriter(seed, extents, symbolic, 3).case()


class _Writer:
    STATEMENTS = (
        *["element", "loop"] * 4,
        *["part", "accumulate"] * 3,
        *(
            "scalar",
            "branch",
            "repeat",
            "sized",
            "scatter",
            "whole",
            "swap",
            "remember",
            "nested",
            "check",
        ),
    )

    def __init__(self, seed, extents, symbolic, deepest):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.random.choice([DType.int64, DType.int32, DType.float64, DType.float32])
        self.deepest, self.sizes, self.symbols = deepest, {}, []
        self.extents = self.random.choices(extents, k=2)
        if symbolic:
            self.sizes = {Symbol(k, least=3): n for k, n in enumerate(self.extents)}
            self.extents = list(self.sizes)
        shapes = [self.random.choices(self.extents, k=rank) for rank in (2, 2, 1, 1)]
        self.arrays = {}
        self.values = [self.input(shape) for shape in (self.extents, *shapes, (), ())]
        self.checks, self.may_fail = [], self.random.random() < 0.3
        self.old = []  # earlier values, which later writes must not disturb

    def input(self, shape):
        node = nodes.parameter(shape, self.dtype)
        counts = [evaluate(n, self.sizes) for n in shape]
        values = self.rng.integers(-30, 30, counts) / (7 if self.dtype.is_float else 1)
        self.arrays[node] = np.asarray(values).astype(self.dtype.numpy)
        return node

    def case(self):
        inputs = list(self.values)
        for k in range(len(inputs)):
            if self.random.random() < 0.25:
                self.values[k] = inputs[k] + 1
        self.block(self.random.randint(1, 3))
        if self.random.random() < 0.7:
            self.loop()
        updates, outputs = [], [x for x in self.old if self.random.random() < 0.5]
        for target, value in zip(inputs, self.values, strict=True):
            if value is not target and self.random.random() < 0.6:
                updates.append((target, value))
            elif value is not target:
                outputs.append(value)
        parts = inputs, outputs or self.values[:1], updates, self.checks
        graph = nodes.Graph(*map(tuple, parts))
        return Case(graph, signature_of(graph), list(self.arrays.values()))

    def block(self, count=None):
        for _ in range(count or self.random.choice([1, 1, 1, 2, 2, 3])):
            getattr(self, self.random.choice(self.STATEMENTS))()

    def pick(self, is_array=True):
        return self.random.choice(
            [k for k, x in enumerate(self.values) if bool(x.rank) == is_array]
        )

    # Expressions.

    def index(self, extent, count=1):
        """A start from which `count` elements stay inside the extent."""
        room = extent - count + 1
        for _ in range(6 if self.symbols and self.random.random() < 0.9 else 0):
            k, other = self.random.choices(self.symbols, k=2)
            forms = [k] * 8 + [k + 1, k + 2, k - 1, room - 1 - k, 2 * k, k + other, k // 2]
            if within(index := self.random.choice([*forms, minimum(k + 1, room - 1)]), room):
                return index
        return self.random.choice([0, room - 1, minimum(1, room - 1)])

    def length(self, extent):
        options = [extent, extent, extent - 1, 2, *self.symbols, *(k + 1 for k in self.symbols)]
        return self.random.choice([n for n in options if at_most(n, extent)])

    def read(self, shape):
        """Some array's elements, in a shape that broadcasts to this one."""
        x = self.random.choice([*self.values, *self.values, *self.old])
        free, position = dict(zip(coordinates(shape), shape, strict=True)), []
        for extent in x.shape:
            fitting = [i for i, n in free.items() if i != 0 and at_most(n, extent)]
            if fitting and self.random.random() < 0.85:
                i = self.random.choice(fitting)
                position.append(i + self.index(extent, free.pop(i)))
            elif at_most(1, extent):
                position.append(self.index(extent))
            else:
                return nodes.constant(1, self.dtype)
        return nodes.view(x, shape, self.owned(x, position))

    def owned(self, x, position):
        return position

    def expression(self, shape=(), depth=2):
        draw = self.random.random()
        if depth == 0 or draw < 0.25:
            return self.read(shape)
        if draw < 0.3 and self.symbols:
            return nodes.size_value(self.random.choice(self.symbols), self.dtype)
        if draw < 0.36:
            vector = self.random.choice([x for x in self.values if x.rank == 1])
            return views.take(vector, self.integer(self.expression(shape, depth - 1)), 0)
        if draw < 0.46 and len(shape) < 3:
            wide = (*shape, self.length(self.random.choice(self.extents)))
            a, b = (nodes.broadcast_to(self.read(wide), wide) for _ in range(2))
            if self.dtype.is_float:
                return self.tamed(reductions.reduce("max", a * b, [-1]))
            return reductions.contract(a, b, [-1])
        a, b = (self.expression(shape, depth - 1) for _ in range(2))
        if draw < 0.55 and self.dtype.is_float:  # costly, and still exact
            return a / (nodes.apply("sqrt", nodes.apply("abs", self.tamed(b))) + 1)
        return self.tamed(nodes.apply(self.random.choice(["add", "sub", "mul", "max"]), a, b))

    def tamed(self, x):
        return nodes.apply("min", nodes.apply("max", x, -99), 99) if self.dtype.is_float else x

    def integer(self, x):
        return (nodes.cast(self.tamed(x), DType.int64) & 15) - 2

    def condition(self):
        if self.symbols and self.random.random() < 0.3:
            return nodes.size_value(self.random.choice(self.symbols)) < self.random.randint(1, 5)
        return self.expression(depth=1) < self.expression(depth=1)

    # Statements.

    def write(self, k, shape, combine=None):
        x = self.values[k]
        starts = self.owned(x, [self.index(*pair) for pair in zip(x.shape, shape, strict=True)])
        value = nodes.broadcast_to(
            self.expression([n for n in shape if n != 1]), [n for n in shape if n != 1]
        )
        value, ones = views.reshape(value, shape), [1] * x.rank
        if combine:
            value = nodes.apply(combine, views.window(x, starts, shape, ones), value)
        self.values[k] = views.overwrite(x, value, starts, ones)

    def element(self):
        k = self.pick()
        self.write(k, [1] * self.values[k].rank, self.random.choice([None, None, "add", "max"]))

    def part(self):
        k = self.pick()
        shape = [self.length(n) if self.random.random() < 0.6 else 1 for n in self.values[k].shape]
        self.write(k, shape, self.random.choice([None, "add"]))

    def nested(self):
        """`x[i][j:] = value` as a functional program spells it, with a later use of the row."""
        x = self.values[0]
        start, width = self.index(x.shape[0]), x.shape[1]
        row = views.reshape(views.narrow(x, 0, start, 1), [width])
        for _ in range(self.random.randint(1, 2)):
            if self.random.random() < 0.5:
                value = nodes.broadcast_to(self.expression([2]), [2])
                row = views.overwrite(row, value, [self.index(width, 2)], [1])
            else:
                at = self.integer(self.expression([2]))
                row = reductions.scatter(None, row, at, self.expression(at.shape), 0)
        self.values[0] = views.overwrite(x, views.reshape(row, [1, width]), [start, 0], [1, 1])
        self.old += [row] * (self.random.random() < 0.5)

    def scalar(self):
        self.values[self.pick(False)] = self.expression()

    def accumulate(self):
        k = self.pick(self.random.random() < 0.2)
        name, x = self.random.choice(["add", "add", "sub", "max"]), self.values[k]
        self.values[k] = nodes.apply(name, x, self.expression(x.shape, 1))

    def whole(self):
        x = self.values[k := self.pick()]
        self.values[k] = nodes.broadcast_to(self.expression(x.shape), x.shape)

    def swap(self):
        k, values = self.random.randrange(len(self.values)), self.values
        other = self.random.choice([j for j, x in enumerate(values) if x.shape == values[k].shape])
        values[k], values[other] = values[other], values[k]

    def remember(self):
        x = self.values[self.pick()]
        row = views.narrow(x, 0, self.index(x.shape[0]), 1)
        self.old.append(self.random.choice([x, row, row + 1]))

    def scatter(self):
        x = self.values[k := self.pick()]
        at = self.integer(self.expression(self.random.choice([(), (), (3,)])))
        updates = self.expression((*at.shape, *x.shape[1:]), 1)
        if at.rank and self.dtype.is_float:
            self.values[k] = reductions.scatter("max", x, at, updates, 0)
        else:
            self.values[k] = reductions.scatter(
                self.random.choice([None, "add"]), x, at, updates, 0
            )

    def check(self):
        if self.may_fail:
            self.checks.append(nodes.apply("eq", self.integer(self.expression()), 11))

    def take_results(self, results):
        count = len(self.values)
        self.values, self.checks = results[:count], self.checks + results[count:]

    def body(self, symbol, values):
        """A block that starts with these values, and a condition at its end."""
        kept = self.values, self.old, self.symbols, self.checks
        self.values, self.old, self.checks = list(values), list(self.old), []
        self.symbols = [*self.symbols, symbol] if symbol else self.symbols
        self.deepest -= 1
        self.block()
        after, going = control.Block(self.values, self.checks), self.condition()
        self.deepest += 1
        self.values, self.old, self.symbols, self.checks = kept
        return after, going

    def loop(self, is_conditional=False):
        if not self.deepest:
            return self.element()
        extent = self.loop_extent()
        counts = [extent] * 4 + [extent - 1, extent - 2, 2, *self.symbols]
        counts += [extent - k for k in self.symbols]
        counts = [count for count in counts if at_most(count, extent)]
        k = control.counter(len(self.symbols), self.random.choice(counts))
        carried = [nodes.parameter(x.shape, x.dtype) for x in self.values]
        following, going = self.body(k, carried)
        initial, outside = self.values, [*self.values, *self.old]
        if is_conditional:
            carried, following = (
                [nodes.parameter((), DType.bool), *carried],
                control.Block([going, *following.results], following.checks),
            )
            initial = [self.condition(), *initial]
        results = control.loop(k, carried, initial, following, outside, is_conditional)
        self.take_results(results[is_conditional:])

    def loop_extent(self):
        return self.random.choice(self.extents)

    def repeat(self):
        self.loop(is_conditional=True)

    def branch(self):
        if self.deepest:
            then = self.body(None, self.values)[0]
            otherwise = (
                self.body(None, self.values)[0] if self.random.random() < 0.5 else self.values
            )
            outside = [*self.values, *self.old]
            self.take_results(control.branch(self.condition(), then, otherwise, outside))

    def sized(self):
        if self.deepest:
            size = Bounded(len(self.symbols), self.random.choice(self.extents) - 1)
            sizes, outside = {size: self.integer(self.expression())}, [*self.values, *self.old]
            self.take_results(control.with_sizes(sizes, self.body(size, self.values)[0], outside))


class _IndependentWriter(_Writer):
    """Each round of the outer loop has its own row, or its own column, of every array."""

    STATEMENTS = (
        *["element", "loop", "accumulate"] * 3,
        *["scalar", "branch", "repeat"] * 2,
        *("part", "sized", "check"),
    )

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.side = self.random.choice([0, -1])

    def block(self, count=None):
        if self.symbols:
            super().block(count)
            return
        k = control.counter(0, self.extents[self.side] - self.random.choice([0, 0, 1]))
        carried = [nodes.parameter(x.shape, x.dtype) for x in self.values]
        is_summed = self.random.random() < 0.3
        block, _ = self.body(k, [*carried[:-2], *self.values[-2:]])
        *arrays, first, second = block.results
        arrays[3] = self.put(arrays[3], first, k)
        scalars = carried[-2], carried[-1] + second if is_summed else carried[-1]
        following = control.Block([*arrays, *scalars], block.checks)
        self.take_results(control.loop(k, carried, self.values, following, self.values))

    def loop_extent(self):
        return minimum(self.extents[self.side + 1], 5)

    def put(self, vector, scalar, k):
        if not within(k, vector.size):
            return vector
        return views.overwrite(vector, views.reshape(scalar, [1]), [k], [1])

    def pick(self, is_array=True):
        return 0 if is_array else super().pick(False)

    def owned(self, x, position):
        """The position, moved to this round's part if the array is one that changes."""
        is_changed = x is self.values[0] or x is self.values[3]
        side, k = self.side if x.rank == 2 else 0, self.symbols[0] if self.symbols else 0
        if is_changed and within(k, x.shape[side]) and self.random.random() < 0.97:
            position[side] = k
        return position

    def part(self):
        shape = [self.length(n) for n in self.values[0].shape]
        shape[self.side] = 1
        self.write(0, shape, self.random.choice([None, "add"]))

    def accumulate(self):
        self.values[self.pick(False)] += self.expression((), 1)

    def loop(self, is_conditional=False):
        if self.symbols:
            super().loop(is_conditional)
