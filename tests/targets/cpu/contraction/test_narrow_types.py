"""Products of bfloat16, 8-bit and 4-bit operands, on every form of dot instruction."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, evaluate
from fusewright.graph.nodes import Graph, cast, parameter
from fusewright.graph.views import narrow, take, transpose
from fusewright.llvm.processor import PROCESSORS, Processor
from fusewright.operators.products import matmul
from fusewright.operators.quantisation import centred, packed_matmul
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.system import host_processor
from fusewright.runtime.threads import num_threads
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.processors import RUNNABLE
from tests.support.random_graphs import signature_of
from tests.targets.cpu.contraction.cases import LONG, Maker
from tests.targets.cpu.contraction.test_frozen import frozen_kernel
from tests.targets.cpu.export.calling import called_from_c

BF16, INT8, UINT8 = DType.bfloat16, DType.int8, DType.uint8


def having(name, *features):
    return replace(PROCESSORS[name], features=PROCESSORS[name].features.union(features))


TARGETS = {
    "sse": having("sse"),
    "avx2": having("avx2"),
    "avxvnni": having("avx2", "avxvnni"),
    "avx512": having("avx512"),
    "avx512vnni": having("avx512", "avx512vnni", "avx512bf16"),
    "neon": having("neon"),
    "dotprod": having("neon", "dotprod"),
    "i8mm": having("neon", "dotprod", "i8mm", "bf16"),
}


@dataclass(frozen=True)
class OnTarget(CpuCompilation):
    chosen: Processor = None

    @property
    def processor(self):
        return self.chosen


def compilation(graph, target):
    return OnTarget(graph, signature_of(graph), Options(), chosen=TARGETS[target])


def kernel_for(graph, target, folder):
    made = compilation(graph, target)
    if made.processor.features <= host_processor().features:
        return Kernel(made.artefact())
    if "neon" not in made.processor.features:
        pytest.skip(f"needs {target}")
    return called_from_c(made.export(), folder)


def instruction(graph, target):
    dot = compilation(graph, target).scheduled.schedules[-1].dot
    return dot and dot.instruction.name


class NarrowMaker(Maker):
    """Integer operands take any value of their types, and are multiplied in int32."""

    def operand(self, shape):
        if self.dtype is BF16:
            return self.input(shape)
        node = self.input(shape, self.random.choice([INT8, UINT8, INT8, UINT8, DType.int16]))
        self.arrays[node] = self.rng.integers(0, 1 << 16, self.arrays[node].shape).astype(
            node.dtype.numpy
        )
        return centred(node, None)


def narrow_case(seed, dtype):
    maker = NarrowMaker(seed, symbolic=seed % 3 == 0)
    maker.dtype = dtype
    return maker.convolution() if seed % 4 == 1 else maker.product()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("narrow")


def check_random(seed, folder):
    target = random.Random(seed).choice([*TARGETS, "avx512vnni", "avx512vnni", "i8mm"])
    takes_halves = TARGETS[target].features & {"bf16", "avx512bf16"}
    case = narrow_case(seed, BF16 if takes_halves and seed // 4 % 2 else DType.int32)
    case.check(kernel_for(case.graph, target, folder))


@pytest.mark.parametrize("seed", range(40))
def test_random_contractions(seed, folder):
    check_random(seed, folder)


@pytest.mark.parametrize("seed", range(8))
def test_random_contractions_with_a_frozen_operand(seed):
    case = narrow_case(seed * 3 + 1, BF16 if seed % 2 else DType.int32)
    case.check(frozen_kernel(case.graph, case.inputs, {1})[1])


def linear(rows, left, right, depth=256, columns=96):
    a, b = parameter((rows, depth), left), parameter((columns, depth), right)
    wide = DType.float32 if left.is_float else DType.int32
    return Graph((a, b), (matmul(cast(a, wide), transpose(cast(b, wide), (1, 0))),))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("left", "right"), [(INT8, INT8), (UINT8, INT8), (UINT8, UINT8)])
def test_extreme_bytes_do_not_saturate(left, right, target, folder):
    graph = linear(64, left, right)
    a, b = (np.resize(np.repeat(x.dtype.limits, 256), x.shape) for x in graph.inputs)
    found = np.empty((64, 96), np.int32)
    kernel_for(graph, target, folder)(a.astype(left.numpy), b.astype(right.numpy), out=(found,))
    np.testing.assert_array_equal(found, a @ b.T)


@pytest.mark.parametrize(
    ("target", "dtype", "name"),
    [
        ("avx512vnni", BF16, "vdpbf16ps"),
        ("avx512vnni", INT8, "vpdpbusd"),
        ("avx512vnni", DType.float16, None),
        ("avx512", BF16, None),
        ("avxvnni", UINT8, "vpdpbusd"),
        ("avx2", INT8, "vpmaddwd"),
        ("dotprod", INT8, "sdot"),
        ("i8mm", BF16, "bfdot"),
    ],
)
def test_large_products_use_the_dot_instruction(target, dtype, name):
    assert instruction(linear(512, dtype, dtype, 512, 512), target) == name


def test_float32_times_bfloat16_is_not_narrowed():
    assert instruction(linear(512, DType.float32, BF16), "avx512vnni") is None


@pytest.mark.parametrize("depth", [63, 64])
def test_neighbours_of_a_sliced_row_stay_out_of_its_sum(depth):
    maker = Maker(0)
    a, b = maker.input([70, 67], BF16), maker.input([67, 96], BF16)
    maker.arrays[a][:, [0, *range(depth + 1, 67)]] = np.nan
    maker.arrays[b][depth:] = np.inf
    case = maker.case(matmul(narrow(a, 1, 1, depth), narrow(b, 0, 0, depth)))
    case.check(Kernel(CpuCompilation(case.graph, case.signature, Options()).artefact()))


@pytest.mark.parametrize("side", [4, 70])
@pytest.mark.parametrize("dtype", [BF16, DType.int32])
def test_a_matrix_times_itself(dtype, side):
    maker = NarrowMaker(0)
    maker.dtype = dtype
    x = maker.operand([side, side])
    case = maker.case(matmul(x, x))
    case.check(Kernel(CpuCompilation(case.graph, case.signature, Options()).artefact()))


def test_gathered_rows_with_a_ragged_last_word():
    maker = Maker(0)
    table, indices = maker.input([3, 90], INT8), maker.input([101], DType.int64)
    rows = centred(take(table, indices, 0), None)
    case = maker.case(matmul(centred(maker.input([80, 101], INT8), None), rows))
    case.check(Kernel(CpuCompilation(case.graph, case.signature, Options()).artefact()))


@pytest.mark.parametrize("rows", [1, 20, 301, Symbol(0), Symbol(1)])
@pytest.mark.parametrize("bits", [4, 8])
def test_frozen_weights_stay_narrow(bits, rows):
    maker = Maker(0)
    maker.sizes |= {Symbol(0): 1, Symbol(1): 121}
    x, scales = maker.input([rows, 128], DType.float32), maker.input([192, 4], DType.float32)
    packed = maker.input([192, 4, 4 * bits], UINT8)
    case = maker.case(packed_matmul(x, packed, scales, bits=bits))
    constants, kernel = frozen_kernel(case.graph, case.inputs, {1, 2})
    assert sum(x.nbytes for x in constants) <= 1.4 * sum(x.nbytes for x in case.inputs[1:])
    case.check(kernel)


@pytest.mark.parametrize("dtype", [BF16, INT8])
def test_one_row_reads_live_weights_where_they_lie(dtype):
    graph = linear(1, DType.float32, dtype, 1024, 1024)
    assert evaluate(compilation(graph, "avx2").module.scratch, {}) < 8 << 10


def check_weights(seed):
    """Floats times weights of 2, 4 or 8 bits, live or frozen."""
    maker = Maker(seed, symbolic=True)
    choose = maker.random.choice
    rows, depth, columns = maker.size(choose([1, 1, 2, 7, 61])), choose([40, 64, 448]), choose(LONG)
    x = maker.input([rows, depth], choose([DType.float32, BF16, DType.float16]))
    bits, block = choose([2, 4, 4, 8, None, None]), choose([16, 32, 128])
    if bits:
        blocks = -(-depth // block)
        packed = maker.input([columns, blocks, block * bits // 8], UINT8)
        maker.arrays[packed] = maker.rng.integers(0, 256, packed.shape, np.uint8)
        scales = maker.input([columns, blocks], x.dtype)
        zero_points = choose([False, True]) and maker.input(
            [columns, -(-blocks * bits // 8)], UINT8
        )
        case = maker.case(packed_matmul(x, packed, scales, zero_points or None, bits))
    elif choose([False, True]):
        case = maker.case(matmul(x, cast(maker.input([depth, columns], INT8), x.dtype)))
    else:
        weights = cast(maker.input([columns, depth], INT8), x.dtype)
        case = maker.case(matmul(x, transpose(weights, (1, 0))))
    frozen = set(range(1, len(case.inputs))) if seed % 3 else set()
    options = Options(processor=choose(["host", "host", *RUNNABLE]))
    case.check(frozen_kernel(case.graph, case.inputs, frozen, options)[1])


@pytest.mark.parametrize("seed", range(16))
def test_random_narrow_weights(seed):
    check_weights(seed)


@pytest.mark.parametrize(
    ("target", "types", "rows", "depth", "columns"),
    [
        ("avx512vnni", (BF16, BF16), 1, 768, 768),
        ("avx512vnni", (BF16, BF16), 2, 1001, 555),
        ("avx512vnni", (INT8, INT8), 1, 2050, 700),
        ("avx512", (DType.float32, INT8), 4, 4099, 500),
        ("avx2", (DType.float16, DType.float16), 1, 3000, 250),
        ("i8mm", (BF16, BF16), 1, 900, 800),
    ],
)
def test_threads_take_whole_rows_of_a_narrow_matrix(target, types, rows, depth, columns, folder):
    maker, wide = Maker(depth), DType.float32 if types[0].is_float else DType.int32
    a, b = maker.input((rows, depth), types[0]), maker.input((depth, columns), types[1])
    case = maker.case(matmul(cast(a, wide), cast(b, wide)) + maker.input((columns,), wide))
    assert any("in runs" in str(x) for x in compilation(case.graph, target).scheduled.schedules)
    kernel = kernel_for(case.graph, target, folder)
    for threads in (1, 3, 40):  # with many, each has only some of a part's tiles
        with num_threads(threads):
            case.check(kernel)


@pytest.mark.parametrize(
    ("cpu", "rows", "streams", "bypasses"),
    [("znver4", 1, True, True), ("znver4", 1, False, False), ("znver4", 256, True, False),
     ("icelake-server", 1, True, False)],
)  # fmt: skip
def test_weights_that_outgrow_the_caches_are_kept_out_of_them(cpu, rows, streams, bypasses):
    graph, processor = linear(rows, BF16, BF16, 576, 1536), replace(TARGETS["avx512vnni"], cpu=cpu)
    made = OnTarget(graph, signature_of(graph), Options(streams_weights=streams), chosen=processor)
    assert ("prefetchnta" in dict(made.generated())["assembly"]) == bypasses


@pytest.mark.parametrize("depth", [768, 2048, 3000])
def test_a_panel_fits_the_first_cache(depth):
    made = compilation(linear(Symbol(0, hint=512), BF16, BF16, depth, 1024), "avx512vnni")
    (panel,) = {x.panel for _, x in made.scheduled.all_pairs() if getattr(x, "panel", None)}
    assert panel.nbytes <= made.processor.l1
