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


class _Writer:
    STATEMENTS = (
        *["element", "loop"] * 4,
        *["part", "accumulate"] * 3,
        *("scalar", "branch", "repeat", "sized", "scatter", "whole", "swap", "remember", "nested"),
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
        graph = nodes.Graph(tuple(inputs), tuple(outputs or self.values[:1]), tuple(updates))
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
        return nodes.view(x, shape, position)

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
        starts = [self.index(*pair) for pair in zip(x.shape, shape, strict=True)]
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

    def body(self, symbol, values):
        """The values after a block that starts with these."""
        kept = self.values, self.old, self.symbols
        self.values, self.old = list(values), list(self.old)
        self.symbols = [*self.symbols, symbol] if symbol else self.symbols
        self.deepest -= 1
        self.block()
        after, going = self.values, self.condition()
        self.deepest += 1
        self.values, self.old, self.symbols = kept
        return after, going

    def loop(self, is_conditional=False):
        if not self.deepest:
            return self.element()
        extent = self.random.choice(self.extents)
        counts = [extent] * 4 + [extent - 1, extent - 2, 2, *self.symbols]
        counts += [extent - k for k in self.symbols]
        k = control.counter(len(self.symbols), self.random.choice(counts))
        carried = [nodes.parameter(x.shape, x.dtype) for x in self.values]
        following, going = self.body(k, carried)
        initial, outside = self.values, [*self.values, *self.old]
        if is_conditional:
            carried, following = [nodes.parameter((), DType.bool), *carried], [going, *following]
            initial = [self.condition(), *initial]
        results = control.loop(k, carried, initial, following, outside, is_conditional)
        self.values = results[is_conditional:]

    def repeat(self):
        self.loop(is_conditional=True)

    def branch(self):
        if self.deepest:
            then = self.body(None, self.values)[0]
            otherwise = (
                self.body(None, self.values)[0] if self.random.random() < 0.5 else self.values
            )
            outside = [*self.values, *self.old]
            self.values = control.branch(self.condition(), then, otherwise, outside)

    def sized(self):
        if self.deepest:
            size = Bounded(len(self.symbols), self.random.choice(self.extents) - 1)
            sizes, outside = {size: self.integer(self.expression())}, [*self.values, *self.old]
            self.values = control.with_sizes(sizes, self.body(size, self.values)[0], outside)
