"""Seeded kernels with schedules of their own, which random graphs seldom reach."""

import random

import numpy as np
import pytest

from fusewright.graph import views
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph, apply, cast, parameter
from fusewright.graph.reductions import reduce, scan
from tests.compiler.test_random_graphs import check
from tests.support.processors import RUNNABLE, SmallCaches
from tests.support.random_graphs import Case, signature_of


def search(x, choose):
    """Few elements are 3, or none."""
    axes = choose.choice([range(x.rank), range(x.rank), [x.rank - 1]])
    return [reduce("max", x > 2, axes) if choose.random() < 0.5 else reduce("min", x < 3, axes)]


def running(x, choose):
    flat = views.reshape(x, choose.choice([[x.size], [x.shape[0], x.shape[1] * x.shape[2]]]))
    wide = cast(flat, choose.choice([DType.float32, DType.int32, DType.float64]))
    return [scan(choose.choice(["add", "max"]), wide, choose.choice([0, -1, -1]))]


def sweeps(x, choose):
    """Like a softmax, with an exact function."""
    axes = choose.choice([[2], [2], [1, 2], [0, 2]])
    greatest = reduce("max", x, axes, True)
    distance = apply("sqrt", (x - greatest) * (x - greatest))
    total = reduce("add", cast(distance, DType.float64), axes, True)
    return [cast(distance, DType.float64) - total, *choose.sample([greatest, total, distance], 1)]


def check_rows(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    sizes = [choose.choice(x) for x in ([2, 3, 8, 21], [5, 16, 48, 50], [16, 17, 32, 49, 130])]
    shape = [Symbol(k, 0, n) if choose.random() < 0.2 else n for k, n in enumerate(sizes)]
    x = parameter(shape, choose.choice([DType.float32, DType.float16, DType.float64]))
    values = rng.integers(-2, 3, sizes).astype(x.dtype.numpy)
    values.flat[rng.integers(0, values.size, choose.choice([0, 1, 1, 4]))] = 3
    view = views.transpose(x, choose.choice([[0, 1, 2], [0, 1, 2], [1, 0, 2], [0, 2, 1]]))
    graph = Graph((x,), tuple([search, running, sweeps][seed % 3](view, choose)))
    check(
        Case(graph, signature_of(graph), [values]), SmallCaches, processor=choose.choice(RUNNABLE)
    )


def permuted(x, choose):
    """With a second result in the operand's order, or without."""
    order = choose.sample(range(x.rank), x.rank)
    return [views.transpose(x + x, order), *choose.choice([[], [x * x]])]


def columns(x, choose):
    flat = views.reshape(x, choose.choice([[x.size], [x.shape[0] * x.shape[1], *x.shape[2:]]]))
    return [reduce(choose.choice(["add", "max"]), cast(flat, DType.float32), [0])]


def check_memory(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    shape = choose.sample([2, 3, 4, 5], choose.choice([1, 2])) + choose.sample([32, 49, 64, 85], 2)
    choose.shuffle(shape)
    x = parameter(shape, choose.choice([DType.float32, DType.float16, DType.float16, DType.int16]))
    graph = Graph((x,), tuple([permuted, permuted, columns][seed % 3](x, choose)))
    case = Case(graph, signature_of(graph), [rng.integers(-9, 9, shape).astype(x.dtype.numpy)])
    check(case, SmallCaches, processor=choose.choice([*RUNNABLE, "host", "host"]))


@pytest.mark.parametrize("seed", range(45))
def test_kernels_that_outgrow_the_caches_agree_with_the_interpreter(seed):
    check_memory(seed)


@pytest.mark.parametrize("seed", range(90))
def test_rows_agree_with_the_interpreter(seed):
    check_rows(seed)
