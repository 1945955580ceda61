"""Seeded contractions over small whole numbers, whose results are exact in any order."""

import random

import numpy as np

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, evaluate
from fusewright.graph.nodes import Graph, apply, cast, parameter
from fusewright.graph.views import flip, transpose
from fusewright.operators.products import labelled_product
from fusewright.operators.windows import Slide, convolution
from tests.support.random_graphs import Case, signature_of

DTYPES = [DType.float32] * 5 + [
    DType.float16,
    DType.bfloat16,
    DType.float64,
    DType.int32,
    DType.int8,
]
LONG = [1, 2, 3, 5, 8, 13, 16, 31, 32, 48, 65, 100, 197, 300, 530, 1100]
SHORT = [1, 1, 2, 3, 4, 7, 16]


class Maker:
    def __init__(self, seed, symbolic=False):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.symbolic, self.dtype = symbolic, self.random.choice(DTYPES)
        self.sizes, self.arrays = {}, {}

    def size(self, value):
        if not self.symbolic or self.random.random() < 0.5:
            return value
        symbol = Symbol(len(self.sizes), hint=self.random.choice([1024, max(value, 1)]))
        self.sizes[symbol] = value
        return symbol

    def input(self, shape, dtype=None):
        node = parameter(shape, dtype or self.dtype)
        values = self.rng.integers(-2, 3, [evaluate(size, self.sizes) for size in shape])
        self.arrays[node] = values.astype(node.dtype.numpy)
        return node

    def operand(self, shape):
        return self.input(shape)

    def case(self, *outputs, updates=()):
        graph = Graph(tuple(self.arrays), outputs, updates)
        return Case(graph, signature_of(graph), list(self.arrays.values()))

    def finish(self, y):
        """With one of several epilogues."""
        kind = self.random.randrange(5)
        if kind == 0 or not all(isinstance(n, int | Symbol) for n in y.shape):
            return self.case(y)
        if kind == 1:
            return self.case(apply("max", y + self.input(y.shape[-1:], y.dtype), 0))
        if kind == 2:
            return self.case(y, transpose(y + y, self.random.sample(range(y.rank), y.rank)))
        if kind == 3:
            return self.case(cast(y, self.dtype))
        target = self.input(y.shape, y.dtype)
        return self.case(updates=((target, target + y),))

    def product(self):
        choose = self.random
        while True:
            values = {label: choose.choice(LONG) for label in "mnk"}
            values |= {label: choose.choice(SHORT) for label in "bMNK" if choose.random() < 0.35}
            if np.prod(list(values.values())) < 3e6:
                break
        sizes = {label: self.size(value) for label, value in values.items()}
        sides = [[x for x in side if x in sizes] for side in ("bMmKk", "bKkNn", "bMmNn")]
        left, right, kept = (
            choose.sample(x, len(x)) if choose.random() < 0.5 else x for x in sides
        )
        a, b = (self.operand([sizes[label] for label in side]) for side in (left, right))
        a = flip(a, -1) if choose.random() < 0.1 else a
        return self.finish(labelled_product(a, left, b, right, kept))

    def convolution(self):
        choose = self.random
        groups, taken, made = choose.choice(
            [(1, 3, 20), (1, 16, 8), (1, 70, 33), (1, 5, 64), (2, 4, 17), (40, 1, 1), (5, 1, 2)]
        )
        channels = choose.choice([1, 3])
        slides = [
            Slide(
                axis,
                choose.choice([1, 2, 3, 3, 7]),
                choose.choice([1, 1, 2, 3]),
                choose.choice([1, 1, 1, 2]),
                *choose.choices([0, 1, 3], k=2),
            )
            for axis in ((2, 3) if channels == 1 else (1, 2))
        ]
        shape = [self.size(choose.choice(n)) for n in ([1, 2], [4, 7, 14], [7, 14, 20, 35])]
        shape.insert(channels, groups * taken)
        x, weights = (
            self.operand(shape),
            self.operand([groups * made, taken, *(s.size for s in slides)]),
        )
        weights = flip(weights, -1) if choose.random() < 0.1 else weights
        return self.finish(convolution(x, weights, slides, channels))
