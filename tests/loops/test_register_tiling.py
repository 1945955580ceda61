"""Seeded random nests that accumulate into a matrix keep their bits in register tiles."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fusewright.graph import control
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, coordinates, evaluate
from fusewright.graph.nodes import Graph, parameter, size_value, view
from fusewright.graph.views import overwrite
from fusewright.llvm.processor import PROCESSORS
from fusewright.runtime.system import host_processor
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.random_graphs import Case, signature_of

STEPS = 8


def accumulation_case(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    size = choose.choice([32, 35, 38] if seed % 4 else [3, 20, 37])
    n = size if seed % 4 else Symbol(0, least=2, hint=64)
    a, c, rows, own = (parameter([n, n + STEPS], DType.float64) for _ in range(4))
    i = control.counter(0, n)
    start, length = choose.choice([(0, n), (0, i + 1), (i, n - i), (1, i), (0, n - i), (i, 5)])
    is_slice, is_transposed = seed % 5 != 0, choose.random() < 0.5
    j = control.counter(1, length)
    shape = (1, length if is_slice else 1)
    first, matrix = (start, rows) if is_slice else (start + j, own)
    column, k = first + coordinates(shape)[1], control.counter(2, STEPS)

    def read(array, *position):
        return view(array, shape, position)

    total = parameter(shape, DType.float64)
    other = read(a, column, k) if is_transposed and length != 5 else read(a, i, column + k // 4)
    term = read(a, i, k) * other + size_value(k + i, DType.float64)
    initial = choose.choice([read(matrix, i, column) * 0.7, read(a, i, column)])
    (value,) = control.loop(k, [total], [initial], [total * 0.9 + term])
    value = choose.choice([value, value * 3 + read(matrix, i, column), value + read(matrix, 0, 0)])
    changed = [overwrite(matrix, value, [i, first], [1, 1])]
    changed = changed if is_slice else control.loop(j, [own], [rows], changed)
    graph = Graph((a, c), (), ((c, control.loop(i, [rows], [c], changed)[0]),))
    values = [rng.random([evaluate(x, {n: size}) for x in a.shape]) for _ in (a, c)]
    return Case(graph, signature_of(graph), values)


def is_tiled_and_right(seed):
    case = accumulation_case(seed)
    processor = host_processor()
    if seed % 3 == 0 and "avx2" in processor.features:
        processor = replace(PROCESSORS["avx2"], triple=processor.triple)
    compilation = CpuCompilation(case.graph, case.signature, Options())
    compilation = compilation.restarted(processor=processor)
    case.check(compilation.load(compilation.artefact()))
    nests = control.nested_in(compilation.simplified)
    return any(nest.results[0][0][:1] == (4,) for nest in nests)


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_accumulations(first):
    assert sum(map(is_tiled_and_right, range(first, first + 10))) >= 3
