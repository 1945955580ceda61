import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, apply, broadcast_to, parameter
from fusewright.graph.reductions import reduce, scatter
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.processors import RUNNABLE, SmallCaches
from tests.support.random_graphs import Case, random_case, signature_of


def check(case, kind=CpuCompilation, **options):
    case.check(kind.load(kind(case.graph, case.signature, Options(**options)).artefact()))


def check_graph(seed):
    """The seed also picks the size, the caches and the instruction set."""
    largest = [20_000, 3000, 300_000, 60_000][seed % 4]
    case = random_case(seed, largest, symbolic=seed % 4 == 3)
    processor = [None, *RUNNABLE, None][seed % (len(RUNNABLE) + 2)]
    check(case, SmallCaches if largest > 20_000 else CpuCompilation, processor=processor)


def check_narrow_types(seed):
    """On the widest vectors, these are where LLVM itself has most faults."""
    dtypes = [DType.int8, DType.int8, DType.uint8, DType.int16, DType.float16]
    case = random_case(seed, 6000, symbolic=seed % 5 == 0, dtypes=dtypes)
    check(case, processor=RUNNABLE[-1] if seed % 3 == 0 else None)


def check_short_axes(seed):
    """Reductions over several axes that lie together in the lanes."""
    without = ("select", "cast", "iota", "take", "scatter", "contract", "products", "unary")
    case = random_case(seed, 3000, without=without, extents=[*range(2, 17), 2, 3, 3, 21, 27, 43])
    check(case, processor=RUNNABLE[seed % len(RUNNABLE)])


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("check_one", [check_narrow_types, check_short_axes])
def test_where_lanes_are_shuffled_most(check_one, seed):
    check_one(seed)


@pytest.mark.parametrize("seed", range(150))
def test_host(seed):
    check(random_case(seed))


@pytest.mark.parametrize("seed", range(1000, 1040))
@pytest.mark.parametrize("processor", RUNNABLE)
def test_each_instruction_set(processor, seed):
    check(random_case(seed), processor=processor)


@pytest.mark.parametrize("seed", range(2000, 2050))
def test_arrays_larger_than_the_caches(seed):
    check(random_case(seed, largest=300_000), SmallCaches)


@pytest.mark.parametrize("seed", range(3000, 3060))
def test_symbolic_sizes(seed):
    check(random_case(seed, largest=100_000, symbolic=True), SmallCaches)


@pytest.mark.parametrize("seed", range(4000, 4015))
@pytest.mark.parametrize("stage", ["simplify", "fuse", "schedule"])
def test_with_a_stage_switched_off(stage, seed):
    check(random_case(seed), **{stage: False})


def test_repeating_bytes_that_were_just_computed():
    """LLVM would never finish compiling the shuffle."""
    x, y = parameter([21, 5, 1], DType.int8), parameter([21, 1, 1], DType.int8)
    graph = Graph((x, y), (broadcast_to(apply("abs", x) - y, [21, 5, 4]),))
    inputs = [np.arange(node.size, dtype=np.int8).reshape(node.shape) for node in (x, y)]
    check(Case(graph, signature_of(graph), inputs))


@pytest.mark.parametrize("stored", [[1], [40]])
@pytest.mark.parametrize("reducer", ["add", None])
def test_a_scatter_to_one_broadcast_index(reducer, stored):
    x, index = parameter([3], DType.float32), parameter([1], DType.int32)
    updates = parameter(stored, DType.float32)
    result = scatter(reducer, x, broadcast_to(index, [40]), broadcast_to(updates, [40]), 0)
    graph = Graph((x, index, updates), (result,))
    values = np.arange(1, updates.size + 1, dtype=np.float32)
    check(Case(graph, signature_of(graph), [np.zeros(3, np.float32), np.ones(1, np.int32), values]))


@pytest.mark.parametrize("tail", [1, 2, 4, 8, 16, 32])
def test_doubling_the_last_few_bytes_of_a_row(tail):
    """LLVM would never finish compiling the tail."""
    x = parameter([3, 128 + tail], DType.int8)
    graph = Graph((x,), (reduce("max", x + x > 2, [1]),))
    check(Case(graph, signature_of(graph), [np.arange(x.size).astype(np.int8).reshape(x.shape)]))


@pytest.mark.parametrize("dtype", [DType.int8, DType.int32, DType.int64], ids=str)
@pytest.mark.parametrize("shape", [(3, 12), (21, 5, 3), (7, 3), (13, 5), (43, 3), (11, 6), (27, 7)])
def test_totals_of_columns_that_share_registers_unevenly(shape, dtype):
    x = parameter(shape, dtype)
    centred = x - reduce("max", x, [x.rank - 1], keepdims=True)
    for value in (x, centred):
        graph = Graph((x,), (value, reduce("add", value, range(x.rank - 1))))
        values = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype.numpy)
        check(Case(graph, signature_of(graph), [values]))
