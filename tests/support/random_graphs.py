"""Seeded random graphs whose results are exact in any order of evaluation.

Values are small whole numbers, so a compiled kernel must equal the interpreter to the last bit.
"""

import ctypes
import math
import mmap
import random
from dataclasses import dataclass

import numpy as np
import pytest

from fusewright.graph import nodes, reductions, views
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, coordinates, evaluate, volume
from fusewright.graph.signature import Failure, Port, Signature
from fusewright.reference.interpreter import interpret
from tests.support.systems import forbid_access

EXTENTS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 12, 16, 17, 21, 32, 33, 49, 64, 100, 130, 256, 289, 1030]
DTYPES = [DType.float32] * 6 + [DType.float16] * 2 + list(DType)[1:]


@dataclass
class Case:
    graph: nodes.Graph
    signature: Signature
    inputs: list

    def check(self, kernel):
        """Calls the kernel on arrays that end at a page which may not be touched."""
        expected = interpret(self.graph, self.inputs)
        arguments = [guarded(array) for array in self.inputs]
        out = [guarded(np.full_like(array, 77, order="C")) for array in expected.outputs]
        if any(expected.checks):
            with pytest.raises(IndexError, match="a check has failed"):
                kernel(*arguments, out=tuple(out))
            return
        kernel(*arguments, out=tuple(out))
        after = dict(zip(self.signature.written, expected.updates, strict=True))
        wanted = [*expected.outputs, *(after.get(k, x) for k, x in enumerate(self.inputs))]
        for k, (found, array) in enumerate(zip([*out, *arguments], wanted, strict=True)):
            np.testing.assert_array_equal(found, array, err_msg=f"array {k}")


def guarded(array):
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, size + mmap.PAGESIZE):
        page = ctypes.c_void_p(memory.ctypes.data + start)
        forbid_access(page)
    end = size + mmap.PAGESIZE
    copy = memory[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def signature_of(graph):
    def ports(stem, tensors):
        return tuple(Port(f"{stem}{k}", x.dtype.numpy, x.shape) for k, x in enumerate(tensors))

    written = tuple(graph.inputs.index(target) for target, _ in graph.updates)
    failures = (Failure(IndexError, "a check has failed"),) * len(graph.checks)
    inputs, outputs = ports("x", graph.inputs), ports("y", graph.outputs)
    return Signature("test", inputs, outputs, written, failures=failures)


def random_case(seed, largest=20_000, symbolic=False, dtypes=DTYPES, without=(), extents=EXTENTS):
    """`largest` bounds a tensor's elements. `without` names moves of `_Maker` to leave out."""
    return _Maker(seed, largest, symbolic, dtypes, without, extents).case()


class _Maker:
    MOVES = (
        *["binary"] * 5,
        *["unary", "reduce", "normalise", "transpose", "reshape"] * 2,
        *("select", "cast", "broadcast", "slice", "pad", "concatenate", "overwrite", "iota"),
        *("take", "scatter", "scan", "contract", "products", "windows"),
    )

    def __init__(self, seed, largest, symbolic, dtypes, without, extents):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.largest, self.symbolic, self.dtypes = largest, symbolic, dtypes
        self.extents = extents
        self.moves = [move for move in self.MOVES if move not in without]
        self.sizes, self.arrays, self.pool = {}, {}, []

    def case(self):
        choose = self.random
        shape = self.shape()
        if self.symbolic:
            shape = [self.symbol(n) if choose.random() < 0.6 else n for n in shape]
        self.pool.append(self.input(shape, choose.choice(self.dtypes)))
        for _ in range(choose.randint(1, 9)):
            x = self.pool[-1] if choose.random() < 0.65 else choose.choice(self.pool)
            made = getattr(self, choose.choice(self.moves))(x)
            if made is not None and self.count(made.size) <= 4 * self.largest and made.rank <= 6:
                self.pool.append(made)
        outputs = [self.pool[-1], *(x for x in self.pool[1:] if choose.random() < 0.2)]
        updates = []
        for target in self.arrays:
            alike = [x for x in self.pool if (x.shape, x.dtype) == (target.shape, target.dtype)]
            if alike and choose.random() < 0.25:
                updates.append((target, choose.choice(alike)))
        graph = nodes.Graph(tuple(self.arrays), tuple(outputs), tuple(updates))
        return Case(graph, signature_of(graph), list(self.arrays.values()))

    def symbol(self, value):
        is_empty = self.random.random() < 0.04
        least = 0 if is_empty else self.random.choice([0, min(value, 2)])
        symbol = Symbol(len(self.sizes), least, self.random.choice([value, 1024]))
        self.sizes[symbol] = 0 if is_empty else value
        return symbol

    def count(self, size):
        return evaluate(size, self.sizes)

    def shape(self):
        while True:
            shape = self.random.choices(self.extents, k=self.random.choice([1, 2, 2, 2, 3, 3, 4]))
            if self.random.random() < 0.1:
                shape[self.random.randrange(len(shape))] = self.random.randint(0, self.largest // 4)
            if math.prod(shape) <= self.largest:
                return shape

    def input(self, shape, dtype, low=-3, high=4):
        node = nodes.parameter(shape, dtype)
        values = self.rng.integers(low, high, [self.count(n) for n in shape])
        self.arrays[node] = np.asarray(values).astype(dtype.numpy)
        return node

    def operand(self, shape, dtype, low=-3, high=4):
        """Mostly a new input. Else a constant, a count, or an input that repeats or is reversed."""
        draw = self.random.random()
        if draw < 0.05 or not shape:
            is_input = draw > 0.3
            value = nodes.constant(self.random.randrange(max(low, 0), high), dtype, shape)
            return self.input(shape, dtype, low, high) if is_input else value
        axis = self.random.randrange(len(shape))
        if draw < 0.1:
            steps = nodes.apply("min", nodes.iota(shape, axis), high - 1)
            return nodes.cast(steps, dtype)
        if draw < 0.2:
            return views.flip(self.input(shape, dtype, low, high), axis)
        stored = [1 if draw < 0.45 and self.random.random() < 0.5 else n for n in shape]
        return nodes.broadcast_to(self.input(stored, dtype, low, high), shape)

    def tamed(self, x):
        """Back within [-3, 3], where sums and products stay exact."""
        if not x.dtype.is_float:
            return x
        return nodes.apply("min", nodes.apply("max", x, -3), 3)

    def partner(self, x):
        """Another operand that broadcasts to x."""
        fitting = [
            y
            for y in self.pool
            if y.rank == x.rank and all(n in (1, m) for n, m in zip(y.shape, x.shape, strict=True))
        ]
        if fitting and self.random.random() < 0.55:
            return self.converted(self.random.choice(fitting), x.dtype)
        shape = [n if self.random.random() < 0.65 else 1 for n in x.shape]
        if self.random.random() < 0.15:
            return views.transpose(self.input(shape[::-1], x.dtype), range(x.rank)[::-1])
        return self.input(shape, x.dtype)

    def converted(self, x, dtype):
        if x.dtype is dtype:
            return x
        if x.dtype.is_float and dtype.kind == "u":
            x = nodes.apply("abs", x)
        return nodes.cast(x & 3 if x.dtype.is_integer and dtype.is_float else x, dtype)

    def axes(self, x):
        return [k for k in range(x.rank) if self.random.random() < 0.45] or [x.rank - 1]

    def static_axis(self, x):
        axes = [k for k, n in enumerate(x.shape) if isinstance(n, int) and n > 0]
        return self.random.choice(axes) if axes else None

    def binary(self, x):
        name = self.random.choice(["add", "add", "sub", "mul", "max", "min"])
        return self.tamed(nodes.apply(name, x, self.partner(x)))

    def unary(self, x):
        if x.dtype.is_float and self.random.random() < 0.5:  # costly enough to be kept, not redone
            return nodes.apply("sqrt", x * x)
        return self.tamed(self.random.choice([-x, nodes.apply("abs", x), x + 1, x * 2]))

    def select(self, x):
        return nodes.where(x < self.partner(x), self.partner(x), x)

    def cast(self, x):
        return self.converted(x, self.random.choice(self.dtypes))

    def iota(self, x):
        if x.rank:
            steps = nodes.iota(x.shape, self.random.randrange(x.rank))
            return self.tamed(x + self.converted(steps, x.dtype))

    def reduce(self, x, keepdims=None):
        if not x.rank:
            return None
        axes, keepdims = self.axes(x), keepdims or self.random.random() < 0.6
        reducer = self.random.choice(["add", "add", "max", "min"])
        if self.random.random() < 0.1:
            found = reductions.reduce(reducer.replace("add", "max"), x > 2, axes, keepdims)
            return nodes.cast(found, x.dtype)
        total = reductions.reduce(reducer, nodes.cast(x, x.dtype.widened), axes, keepdims)
        if reducer == "add" and x.dtype.is_float:  # keeps the low bits, which any miss changes
            return nodes.cast(nodes.cast(total, DType.int32) & 3, x.dtype)
        return nodes.cast(self.tamed(total), x.dtype)

    def normalise(self, x):
        if x.rank:
            self.pool.append(self.reduce(x, keepdims=True))
            return self.tamed(x - self.pool[-1])

    def transpose(self, x):
        return views.transpose(x, self.random.sample(range(x.rank), x.rank))

    def reshape(self, x):
        if not x.rank:
            return views.reshape(x, [1])
        start = self.random.randrange(x.rank)
        stop = self.random.randint(start + 1, x.rank)
        size = volume(x.shape[start:stop])
        factors = [n for n in EXTENTS if isinstance(size, int) and size % n == 0] or [1]
        factor = self.random.choice(factors)
        middle = self.random.choice([[size], [size // factor, factor], [factor, size // factor]])
        return views.reshape(x, [*x.shape[:start], *middle, *x.shape[stop:]])

    def broadcast(self, x):
        at = self.random.randint(0, x.rank)
        padded = views.reshape(x, [*x.shape[:at], 1, *x.shape[at:]])
        return nodes.broadcast_to(
            padded, [*x.shape[:at], self.random.choice(EXTENTS), *x.shape[at:]]
        )

    def box(self, x):
        starts, shape, steps = [], [], []
        for n in x.shape:
            step = self.random.choice([1, 1, 1, 2, 3, -1])
            if not isinstance(n, int) or n == 0 or self.random.random() < 0.4:
                start, count, step = (n - 1, n, -1) if step < 0 and n != 0 else (0, n, 1)
            else:
                start = self.random.randrange(n)
                count = self.random.randint(1, len(range(n)[start::step]))
            starts.append(start)
            shape.append(count)
            steps.append(step)
        return starts, shape, steps

    def slice(self, x):
        return views.window(x, *self.box(x))

    def overwrite(self, x):
        starts, shape, steps = self.box(x)
        old = views.window(x, starts, shape, steps)
        return views.overwrite(x, self.binary(old), starts, steps)

    def pad(self, x):
        before, after = ([self.random.choice([0, 0, 1, 3]) for _ in x.shape] for _ in range(2))
        return views.pad(x, before, after, self.random.choice([0, 2]))

    def concatenate(self, x):
        if x.rank:
            others = [self.binary(x) for _ in range(self.random.randint(1, 3))]
            return views.concatenate([x, *others], self.random.randrange(x.rank))

    def windows(self, x):
        axis = self.static_axis(x)
        if axis is None or x.shape[axis] < 3:
            return None
        step = self.random.choice([1, 2])
        shape = [*x.shape[:axis], (x.shape[axis] - 3) // step + 1, *x.shape[axis + 1 :], 3]
        *at, tap = coordinates(shape)
        at[axis] = at[axis] * step + tap
        return nodes.view(x, shape, at)

    def indices(self, x, axis):
        shape = self.random.choices(EXTENTS[:12], k=self.random.randint(0, 2))
        return self.operand(shape, DType.int32, -2, self.count(x.shape[axis]) + 2)

    def take(self, x):
        if x.rank:
            axis = self.random.randrange(x.rank)
            return views.take(x, self.indices(x, axis), axis)

    def scatter(self, x):
        if not x.rank:
            return None
        axis = self.random.randrange(x.rank)
        indices = self.indices(x, axis)
        shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
        if self.count(volume(shape)) <= self.largest:
            reducer = self.random.choice([None, "add", "max"])
            updates = self.operand(shape, x.dtype)
            if self.random.random() < 0.2:
                updates = updates + views.take(x, indices, axis)
            is_elementwise = indices.rank == 1 and axis % 2 == 1
            if is_elementwise:
                column = views.reshape(indices, [*indices.shape, *[1] * (x.rank - axis - 1)])
                indices = nodes.cast(column, DType.int64) - nodes.iota(shape, 0)
            return self.tamed(
                reductions.scatter(reducer, x, indices, updates, axis, is_elementwise)
            )

    def scan(self, x):
        if x.rank:
            reducer, axis = self.random.choice(["add", "max"]), self.random.randrange(x.rank)
            return self.tamed(reductions.scan(reducer, x, axis))

    def contract(self, x):
        if x.rank and self.count(x.size) * 16 <= 8 * self.largest:
            other = self.operand([x.shape[-1], self.random.choice(EXTENTS[:16])], x.dtype)
            if self.random.random() < 0.5:
                other = views.transpose(self.operand(other.shape[::-1], x.dtype), [1, 0])
            product = reductions.contract(views.reshape(x, [*x.shape, 1]), other, [-2])
            return nodes.cast(self.tamed(product), x.dtype)

    def products(self, x):
        """Any contraction: each axis is shared or not, and summed or not."""
        if x.rank and self.count(x.size) <= self.largest // 4:
            at, extent = self.random.randint(0, x.rank), self.random.choice(EXTENTS[:12])
            left = views.reshape(x, [*x.shape[:at], 1, *x.shape[at:]])
            shape = [n if self.random.random() < 0.6 else 1 for n in left.shape]
            right = self.operand([*shape[:at], extent, *shape[at + 1 :]], x.dtype)
            product = reductions.contract(left, right, self.axes(left))
            return nodes.cast(self.tamed(product), x.dtype)
