"""Seeded random recurrences over two dimensions keep their bits when rows run side by side."""

import random

import numpy as np
import pytest

from fusewright.graph import control
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, evaluate
from fusewright.graph.nodes import Graph, parameter, view
from fusewright.graph.views import overwrite, reshape
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.random_graphs import Case, signature_of

MARGIN = 2


def recurrence_case(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    sizes = {Symbol(k, least=2 * MARGIN, hint=40): choose.randint(4, 22) for k in range(2)}
    shape = [*sizes] if seed % 4 == 0 else [choose.randint(12, 15), choose.randint(20, 23)]
    inputs, rows, columns = ([parameter(shape, DType.float64) for _ in range(2)] for _ in range(3))
    i, j = (control.counter(k, n - 2 * MARGIN) for k, n in enumerate(shape))
    here = [
        choose.choice([k + MARGIN, n - 1 - MARGIN - k]) for k, n in zip((i, j), shape, strict=True)
    ]
    arrays, total = list(columns), parameter((), DType.float64)

    def near(reach):
        return [k + choose.randint(-reach, reach) for k in here]

    value = total
    for _ in range(choose.randint(1, 2)):
        a, b, c = (view(choose.choice(arrays), (), near(choose.randint(1, 2))) for _ in range(3))
        value, target = (a + b - c + value) * 0.375, choose.randrange(2)
        position = near(choose.random() < 0.3)
        arrays[target] = overwrite(arrays[target], reshape(value, [1, 1]), position, [1, 1])
    start = view(inputs[0] + 1, (), [here[0], 0])
    inner = control.loop(j, [*columns, total], [*rows, start], [*arrays, value])
    results = control.loop(i, rows, inputs, inner[:2], [start.operands[0]])
    graph = Graph(tuple(inputs), (results[0],), ((inputs[1], results[1]),))
    values = [rng.random([evaluate(n, sizes) for n in shape]) for _ in inputs]
    return Case(graph, signature_of(graph), values)


def most_carried(seed):
    case = recurrence_case(seed)
    compilation = CpuCompilation(case.graph, case.signature, Options())
    case.check(compilation.load(compilation.artefact()))
    return max(nest.carried for nest in control.nested_in(compilation.simplified))


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_recurrences(first):
    # Each of four rows carries a total of its own.
    assert sum(most_carried(seed) > 4 for seed in range(first, first + 10)) >= 3


@pytest.mark.parametrize("length", [1, 2, 50])
def test_the_last_element_stays_in_a_register(length):
    x, y = (parameter([Symbol(0, least=1, hint=50)], DType.float64) for _ in range(2))
    k = control.counter(0, x.shape[0] - 1)
    value = view(y, [1], [k]) * 0.5 + view(y, [1], [k + 1])
    (result,) = control.loop(k, [y], [x], [overwrite(y, value, [k + 1], [1])])
    graph = Graph((x,), (), ((x, result),))
    case = Case(graph, signature_of(graph), [np.random.default_rng(0).random(length)])
    compilation = CpuCompilation(graph, case.signature, Options())
    case.check(compilation.load(compilation.artefact()))
    assert [nest.carried for nest in control.nested_in(compilation.simplified)] == [2]
