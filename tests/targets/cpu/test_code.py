"""Cases that run several times slower if the schedule or the code takes its plainer form."""

import dataclasses
import re

import numpy as np
import pytest

from fusewright.graph import views
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph, parameter
from fusewright.graph.reductions import reduce
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.random_graphs import Case, signature_of


def compiled(make, *shapes, dtype=DType.float32):
    inputs = tuple(parameter(shape, dtype) for shape in shapes)
    graph = Graph(inputs, (make(*inputs),))
    return CpuCompilation(graph, signature_of(graph), Options(processor="avx512"))


def transposed(shape, dtype=DType.float32):
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    (schedule,) = compiled(
        lambda x: views.transpose(x, order), shape, dtype=dtype
    ).scheduled.schedules
    return schedule


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda x, y: views.concatenate([x, y], 1), [(5000, 3), (5000, 5)]),
        (lambda x: views.pad(x, [0, 1, 1], [0, 1, 1]), [(500, 7, 7)]),
        (lambda x: views.transpose(x, [3, 0, 2, 1]), [(8, 3, 40, 64)]),
    ],
)
def test_short_axes_are_moved_in_one_pass_of_whole_registers(make, shapes):
    compilation = compiled(make, *shapes)
    assert len(compilation.scheduled.schedules) == 1
    code = str(compilation.module.ir)
    assert "gather" not in code and "scatter" not in code


def test_short_rows_share_registers_unless_a_tiling_cuts_them():
    compilation = compiled(lambda x: reduce("add", x, [1]), (4096, 10))
    assert len(compilation.scheduled.schedules[0].packed) == 2
    options = dataclasses.replace(compilation.options, dim="0 1 5 5")
    cut = CpuCompilation(compilation.graph, compilation.signature, options)
    assert len(cut.scheduled.schedules[0].packed) < 2


def test_a_transposition_streams_only_rows_that_would_evict_each_other():
    assert transposed((1024, 1008)).streamed
    assert not transposed((1008, 1008)).streamed


def test_half_lines_from_memory_are_finished_first():
    schedule = transposed((8, 2705, 520), DType.float16)
    assert schedule.outer[-1].axis not in schedule.packed


@pytest.mark.parametrize("rows", [131, 132, Symbol(0, 3, 131)], ids=str)
def test_two_rows_of_a_stencil_share_their_loads(rows):
    x = parameter([rows, 150], DType.float32)
    above, middle, below = (views.window(x, [k, 1], [rows - 2, 149], [1, 1]) for k in range(3))
    graph = Graph((x,), (above + below - 2 * middle,))
    compilation = CpuCompilation(graph, signature_of(graph), Options())
    assert compilation.scheduled.schedules[0].outer[0].tile == 2
    shape = (rows if isinstance(rows, int) else 77, 150)
    values = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    Case(graph, compilation.signature, [values]).check(compilation.load(compilation.artefact()))


def test_rows_that_a_tile_lacks_are_not_addressed():
    """Even a move that is all masked is slow where its page is not mapped."""
    shape = (Symbol(0, 1, 64), Symbol(1, 1, 64))
    compilation = compiled(lambda x: views.transpose(x, [1, 0]), shape)
    assert len(re.findall(r"select i1 \S+, ptr", str(compilation.module.ir))) >= 2 * 7
