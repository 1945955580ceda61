"""Random elementwise graphs on real values, specials included, equal the interpreter to the bit."""

import math
import random

import ml_dtypes
import numpy as np
import pytest

from fusewright.compiler import compile_graph
from fusewright.graph import views
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, apply, cast, constant, parameter, where
from fusewright.graph.primitives import PRIMITIVES
from fusewright.graph.reductions import reduce, scan
from fusewright.operators.arithmetic import equal, isnan
from fusewright.reference.interpreter import interpret
from fusewright.targets.options import Options
from tests.support.processors import RUNNABLE
from tests.support.random_graphs import signature_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ARITHMETIC = ["add", "sub", "mul", "div"]
ON_FLOATS = [*ARITHMETIC * 4, "neg", "abs", "sqrt", "rem", "max", "min", "copysign"]
ON_FLOATS += ["floor", "ceil", "trunc", "round", "eq", "ne", "lt", "le"]
DTYPES = [DType.float32] * 5 + [DType.float64] * 3 + list(DType)
SHAPES = [(7, 37)] * 4 + [(37,), (7, 1)]


def edge_values(dtype):
    if dtype is DType.bool:
        return [False, True]
    if dtype.is_integer:
        return [*dtype.limits, 0, 1, -1, 2, 3, -7, dtype.bits - 1, dtype.bits]
    info = ml_dtypes.finfo(dtype.numpy)
    extremes = map(float, (info.max, info.tiny, info.smallest_subnormal, info.eps))
    sizes = [0.0, 1.0, 0.5, 2.0, 2.5, 3.0, 0.1, math.inf, *extremes]
    return [*sizes, *(-size for size in sizes), math.nan]


class Maker:
    """Steers clear of what the rules for numbers leave open."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.arrays, self.pool = {}, []

    def input(self, dtype):
        shape = self.random.choice(SHAPES)
        edges = np.array([dtype.convert(x) for x in edge_values(dtype)], dtype.numpy)
        noise = self.rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8)
        any_bits = noise[..., 0] < 128 if dtype is DType.bool else noise.view(dtype.numpy)[..., 0]
        usual = self.rng.normal(0, 4, shape).astype(dtype.numpy)
        kinds = [edges[self.rng.integers(0, len(edges), shape)], any_bits, usual]
        node = parameter(shape, dtype)
        self.arrays[node] = np.stack(kinds)[self.rng.integers(0, 3, shape), *np.indices(shape)]
        return node

    def operand(self, dtype):
        alike, draw = [x for x in self.pool if x.dtype is dtype], self.random.random()
        if draw < 0.35:
            return constant(self.random.choice(edge_values(dtype)), dtype)
        return self.random.choice(alike) if alike and draw < 0.8 else self.input(dtype)

    def converted(self, x):
        dtype = self.random.choice(DTYPES)
        if x.dtype.is_float and dtype.is_integer:
            low, high = (float(limit) / 2 for limit in dtype.limits)
            wide = cast(x, DType.float64)
            x = where((wide >= low) & (wide <= high), x, 0)
        if x.dtype is DType.float64 and dtype is DType.bfloat16:  # ml_dtypes rounds twice
            x = cast(x, DType.float32)
        return cast(x, dtype)

    def computed(self, x):
        takes = [
            name for name, row in PRIMITIVES.items() if row.meaning and x.dtype.kind in row.kinds
        ]
        name = self.random.choice(ON_FLOATS if x.dtype.is_float else takes)
        operands = [x, *(self.operand(x.dtype) for _ in range(PRIMITIVES[name].arity - 1))]
        self.random.shuffle(operands)
        if name == "copysign":
            operands[1] = where(isnan(operands[1]), 1, operands[1])
        made = apply(name, *operands)
        if x.dtype.is_float and name in ("max", "min"):
            made += 0.0
        return cast(cast(made, DType.float32), x.dtype) if made.dtype.is_half else made

    def graph(self):
        self.pool.append(self.input(self.random.choice(DTYPES)))
        for _ in range(24):
            x, draw = self.random.choice(self.pool[-3:]), self.random.random()
            if x.dtype is DType.bool and draw < 0.7:
                dtype = self.random.choice(self.pool).dtype
                self.pool.append(where(x, self.operand(dtype), self.operand(dtype)))
            else:
                self.pool.append(self.converted(x) if draw < 0.2 else self.computed(x))
        outputs = [self.pool[-1], *(x for x in self.pool if self.random.random() < 0.3)]
        return Graph(tuple(self.arrays), tuple(outputs))


def assert_same_bits(graph, arrays, **options):
    found = compile_graph(graph, signature_of(graph), Options(**options))(*arrays)
    for ours, theirs in zip(found, interpret(graph, arrays).outputs, strict=True):
        bits = f"u{ours.itemsize}"
        is_same = (ours.view(bits) == theirs.view(bits)) | (np.isnan(ours) & np.isnan(theirs))
        assert is_same.all(), (ours[~is_same], theirs[~is_same])


def check_numbers(seed, processor=None):
    maker = Maker(seed)
    assert_same_bits(maker.graph(), list(maker.arrays.values()), processor=processor)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("processor", RUNNABLE)
def test_random_graphs(processor, seed):
    check_numbers(seed + 100 * RUNNABLE.index(processor), processor)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_running_sum_keeps_negative_zeros(axis):
    x = parameter([40, 40], DType.float32)
    assert_same_bits(Graph((x,), (scan("add", x, axis),)), [np.full(x.shape, -0.0, np.float32)])


def test_a_formula_of_halves_is_the_same_in_two_kernels():
    a, b = (parameter([64, 64], DType.float16) for _ in range(2))
    tripled = (a / b) * 3
    by_columns = views.transpose(tripled, [1, 0])
    greatest = reduce("max", tripled, [1])
    graph = Graph((a, b), (equal(by_columns, greatest), a / b))
    arrays = (np.random.default_rng(0).random((2, 64, 64)) + 1).astype(np.float16)
    is_greatest, _ = compile_graph(graph, signature_of(graph), Options())(*arrays)
    assert is_greatest.any(0).all()
