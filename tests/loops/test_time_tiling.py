"""Seeded random loops of stencils give the same bits when they are tiled in time."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fusewright.graph import control
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, evaluate
from fusewright.graph.nodes import Graph, broadcast_to, parameter, size_value
from fusewright.graph.views import overwrite, window
from fusewright.runtime.system import host_processor
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.random_graphs import Case, signature_of


def stencil_case(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    height = choose.randint(500, 900)
    sizes = {Symbol(0, least=8, hint=700): height}
    shape = [*sizes] if seed % 3 == 0 else [height]
    shape += choose.choice([[], [9], [5, 6]])
    ones = [1] * len(shape)
    inputs = [parameter(shape, DType.float32) for _ in range(3)]
    k, carried = (
        control.counter(0, choose.randint(20, 45)),
        [parameter(shape, DType.float32) for _ in range(2)],
    )
    arrays = [*carried, inputs[2]]
    for _ in range(choose.randint(1, 3)):
        target, margin = choose.randrange(2), choose.randint(0, 2)
        starts, part = [margin] * len(shape), [n - 2 * margin for n in shape]
        if choose.random() < 0.25:  # one row, as at a boundary
            starts[0], part[0] = choose.choice([margin, shape[0] - 1 - margin]), 1
        terms = [
            window(
                choose.choice(arrays),
                [a + choose.randint(-margin, margin) for a in starts],
                part,
                ones,
            )
            for _ in range(3)
        ]
        value = (terms[0] + terms[1] - terms[2]) * 0.375 + size_value(k, DType.float32)
        arrays[target] = overwrite(arrays[target], broadcast_to(value, part), starts, ones)
    following = arrays[1::-1] if choose.random() < 0.3 else arrays[:2]
    results = control.loop(k, carried, inputs[:2], following)
    graph = Graph(tuple(inputs), (results[0],), ((inputs[1], results[1]),))
    values = [rng.random([evaluate(n, sizes) for n in shape], np.float32) for _ in inputs]
    return Case(graph, signature_of(graph), values)


def is_tiled_and_right(seed):
    case = stencil_case(seed)
    row = case.inputs[0][0].nbytes
    processor = replace(host_processor(), l1=300 * row, l3=0)
    compilation = CpuCompilation(case.graph, case.signature, Options()).restarted(
        processor=processor
    )
    case.check(compilation.load(compilation.artefact()))
    return any(getattr(x, "is_parallel", False) for x in control.nested_in(compilation.simplified))


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_stencils(first):
    assert sum(map(is_tiled_and_right, range(first, first + 10))) >= 3
