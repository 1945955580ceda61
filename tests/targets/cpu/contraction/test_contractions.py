"""Matrix products and convolutions, exact on whole numbers and accurate on others."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, evaluate
from fusewright.graph.nodes import Graph, iota, parameter
from fusewright.graph.views import take, transpose
from fusewright.llvm.objects import assembly
from fusewright.llvm.processor import PROCESSORS
from fusewright.operators.products import labelled_product, matmul
from fusewright.operators.shapes import merge_axes, move_axis
from fusewright.operators.windows import Slide, convolution
from fusewright.runtime.binary import Binary
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.system import host_processor
from fusewright.runtime.threads import num_threads
from fusewright.targets.cpu.codegen.program import emit_program
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.cpu.schedule.contraction.model import ContractionSchedule
from fusewright.targets.cpu.schedule.contraction.solver import solve_contraction
from fusewright.targets.cpu.schedule.program import schedule_program
from fusewright.targets.options import Options
from tests.support.random_graphs import signature_of
from tests.targets.cpu.contraction.cases import Maker

HOST = host_processor()
# With small caches, small cases take the paths of large ones.
RUNNABLE = [
    HOST,
    replace(HOST, l1=4096, l2=4096),
    *(x for x in PROCESSORS.values() if x.features <= HOST.features and x.vector_bytes < 64),
]


def scheduled(graph, processor=HOST):
    program = CpuCompilation(graph, signature_of(graph), Options()).plan.program
    return schedule_program(program, processor, plain=False)


def module(graph, processor=HOST):
    return emit_program(scheduled(graph, processor), signature_of(graph), processor)


def compiled(graph, processor=HOST):
    return Kernel(Binary.of(module(graph, processor), signature_of(graph), processor))


def product(rows, depth, columns, is_transposed=False):
    shape = (columns, depth) if is_transposed else (depth, columns)
    a, b = parameter((rows, depth), DType.float32), parameter(shape, DType.float32)
    return Graph((a, b), (matmul(a, transpose(b, (1, 0)) if is_transposed else b),))


def float32_maker(seed=0):
    maker = Maker(seed)
    maker.dtype = DType.float32
    return maker


@pytest.mark.parametrize("seed", range(60))
def test_random_products(seed):
    case = Maker(seed, symbolic=seed % 3 == 0).product()
    case.check(compiled(case.graph, RUNNABLE[seed % len(RUNNABLE)]))


@pytest.mark.parametrize("seed", range(36))
def test_random_convolutions(seed):
    case = Maker(seed, symbolic=seed % 3 == 0).convolution()
    case.check(compiled(case.graph, RUNNABLE[seed % len(RUNNABLE)]))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_kernel_serves_every_size(is_transposed):
    kernel = compiled(product(Symbol(0), Symbol(1), Symbol(2), is_transposed))
    rng = np.random.default_rng(0)
    sizes = [(0, 5, 5), (5, 0, 5), (5, 5, 0), (1, 1, 1), (2, 385, 17), (3, 9, 48), (601, 800, 70)]
    for rows, depth, columns in sizes:
        a = rng.integers(-3, 4, (rows, depth)).astype(np.float32)
        b = rng.integers(-3, 4, (depth, columns)).astype(np.float32)
        np.testing.assert_array_equal(kernel(a, b.T.copy() if is_transposed else b)[0], a @ b)


@pytest.mark.parametrize("labels", [("mk", "nk"), ("km", "kn")])
def test_a_long_sum_with_few_results_is_shared_out(labels):
    maker, sizes = float32_maker(), {"m": 5, "n": 7, "k": 20_011}
    a, b = (maker.input([sizes[label] for label in side]) for side in labels)
    case = maker.case(labelled_product(a, labels[0], b, labels[1], "mn") + 1)
    assert scheduled(case.graph).schedules[0].blocks >= 4
    case.check(compiled(case.graph))


@pytest.mark.parametrize("columns", [97, 143, 200])
@pytest.mark.parametrize("depth", [64, 71, 391])
def test_ragged_transposed_panels(depth, columns):
    maker = float32_maker()
    a, b = maker.input([2, 400, depth]), maker.input([2, columns, depth])
    case = maker.case(labelled_product(a, "bmk", b, "bnk", "bmn"))
    case.check(compiled(case.graph))


@pytest.mark.parametrize("block", [4, 16, 24])
def test_blocked_layouts(block):
    maker = float32_maker()
    a, b = maker.input([3, 2, 5, block]), maker.input([5, 3, block, block])
    left = merge_axes(merge_axes(move_axis(a, 0, 2), 2), 0)
    right = merge_axes(merge_axes(move_axis(b, 0, 2), 2), 0)
    case = maker.case(matmul(left, right))
    case.check(compiled(case.graph))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_panel_is_walked_in_the_order_of_the_image(stride):
    maker = float32_maker()
    x, weights = maker.input([1, 7, 7, 101]), maker.input([400, 101, 3, 3])
    case = maker.case(convolution(x, weights, [Slide(k, 3, stride, 1, 1, 1) for k in (1, 2)], 3))
    schedule = scheduled(case.graph, PROCESSORS["avx512"]).schedules[-1]
    assert schedule.packing
    assert [axis.extent for axis in schedule.steps[:2]] == [3, 3]
    case.check(compiled(case.graph))


@pytest.mark.parametrize("channels", [1, 3])
def test_weights_that_are_a_formula_of_their_tap(channels):
    maker = float32_maker()
    x = maker.input([1, 40, 20, 40])
    weights = maker.input([40, 1, 3, 1]) * iota([3], 0, DType.float32)
    axes = (2, 3) if channels == 1 else (1, 2)
    case = maker.case(convolution(x, weights, [Slide(axis, 3) for axis in axes], channels))
    case.check(compiled(case.graph))


def test_a_small_hint_still_gives_tiles_for_many_rows():
    graph = product(Symbol(0, least=2, hint=5), 300, 200, is_transposed=True)
    program = CpuCompilation(graph, signature_of(graph), Options()).plan.program
    (kernel,) = program.steps
    assert solve_contraction(kernel, PROCESSORS["avx512"], ()).schedule.packing


def test_gathered_rows():
    maker = float32_maker()
    table, indices = maker.input([3, 40]), maker.input([50], DType.int64)
    case = maker.case(matmul(take(table, indices, 0), maker.input([40, 33])))
    case.check(compiled(case.graph))


def test_padding_multiplies_as_zero_and_idle_lanes_stay_out():
    maker = float32_maker()
    x, weights = maker.input([1, 3, 6, 6]), maker.input([5, 3, 3, 3])
    maker.arrays[weights][1, 0, 0, 0] = np.inf
    maker.arrays[x][0, 2, 5, 5] = np.nan
    case = maker.case(convolution(x, weights, [Slide(k, 3, before=1, after=1) for k in (2, 3)]))
    case.check(compiled(case.graph))


@pytest.mark.parametrize("shape", [(70, 900, 130), (3, 5000, 40), (4, 30_000, 4)])
def test_bits_do_not_depend_on_threads(shape):
    graph, rng = product(*shape), np.random.default_rng(0)
    kernel, arrays = (
        compiled(graph),
        [rng.standard_normal(x.shape, np.float32) for x in graph.inputs],
    )
    results = set()
    for count in (1, 2, 3, 7, 64):
        with num_threads(count):
            results.add(kernel(*arrays)[0].tobytes())
    assert len(results) == 1


def test_long_sums_do_not_drift():
    graph, rng = product(16, 6000, 32), np.random.default_rng(0)
    a, b = (rng.random(x.shape, np.float32) for x in graph.inputs)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    in_a_row = np.cumsum(a[:, :, None] * b, axis=1, dtype=np.float32)[:, -1]
    error = np.linalg.norm(compiled(graph)(a, b)[0] - exact)
    assert error < np.linalg.norm(in_a_row - exact) / 4


def test_a_convolution_copies_its_image_only_once():
    x, weights = (parameter(shape, DType.float32) for shape in [(1, 32, 56, 56), (32, 32, 5, 5)])
    slides = [Slide(axis, 5, before=2, after=2) for axis in (2, 3)]
    graph = Graph((x, weights), (convolution(x, weights, slides),))
    assert module(graph).scratch < 1.5 * 4 * (x.size + weights.size)


def test_a_few_rows_leave_transposed_weights_in_place():
    assert module(product(8, 1024, 4096, is_transposed=True)).scratch <= 8 * 1024 * 4 * 2


@pytest.mark.parametrize("is_transposed", [False, True])
def test_rows_that_turn_out_few_take_a_form_of_their_own(is_transposed):
    graph = product(Symbol(0), 300, 200, is_transposed)
    (choice,) = scheduled(graph).program.steps
    kernel, rng = compiled(graph), np.random.default_rng(0)
    b = rng.integers(-3, 4, (300, 200)).astype(np.float32)
    for rows in range(15):
        assert (evaluate(choice.condition, {Symbol(0): rows}) > 0) == (rows > 12)
        a = rng.integers(-3, 4, (rows, 300)).astype(np.float32)
        np.testing.assert_array_equal(kernel(a, b.T.copy() if is_transposed else b)[0], a @ b)


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (Symbol(0, least=2), 768, 3072, True)])
def test_sums_stay_in_registers_and_the_stack_is_bounded(name, shape):
    graph, processor = product(*shape), PROCESSORS[name]
    assert isinstance(scheduled(graph, processor).schedules[-1], ContractionSchedule)
    ir = module(graph, processor).ir
    assert sum(map(int, re.findall(r"alloca \[(\d+)", str(ir)))) < 320 << 10
    blocks = re.split(r"\n\.LBB\w+:", assembly(ir, processor))
    steps = max(blocks, key=lambda block: len(re.findall("fmadd|fmla|mulps", block)))
    loop = re.split(r"\n\t(?:j\w+|b\.\w+)\t", steps)[0]
    assert len(re.findall("fmadd|fmla|mulps", loop)) >= 8
    assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)|st[rp]\tq", loop)
