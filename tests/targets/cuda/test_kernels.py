"""Each family of kernel: its values, and the shape of its code."""

import dataclasses
from itertools import chain

import numpy as np
import pytest

import fusewright as fw
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, evaluate
from fusewright.graph.nodes import apply, cast, parameter
from fusewright.graph.reductions import reduce, scan, scatter
from fusewright.graph.signature import Failure
from fusewright.graph.views import concatenate, take, transpose
from tests.support.describing import Writer
from tests.support.gpus import check, compilation, graph_of, launch_count, ptx_of, runnable
from tests.support.random_graphs import signature_of

F32 = DType.float32


def softmax(x, axis=-1):
    e = apply("exp", x - reduce("max", x, [axis], keepdims=True))
    return e / reduce("add", e, [axis], keepdims=True)


@pytest.mark.parametrize("dtype", [DType.float16, F32, DType.float64, DType.int32])
@pytest.mark.parametrize("rows", [300, 301])
def test_elementwise_code_moves_16_bytes_at_a_time_and_has_a_tail(target, dtype, rows):
    x, bias = parameter([rows, 67], dtype), parameter([67], dtype)
    compiled = check(graph_of(x * x + bias), target)
    assert launch_count(compiled) == 1
    assert any(f"st.global.{vector} " in ptx_of(compiled) for vector in ("v4.b32", "v2.b64"))


@pytest.mark.parametrize("length", [1, 3, 49, 128, 1000, 5000, 16384])
def test_softmax_reads_its_rows_once_in_one_launch(target, length):
    compiled = check(graph_of(softmax(parameter([9, length], F32))), target)
    (part,) = compiled.scheduled.parts[0]
    assert launch_count(compiled) == 1
    assert all(loop.tile >= length for loop in part.work.layout if loop.axis in part.step.inner)


@pytest.mark.parametrize("shape", [[3, 40000], [2, 40001], [900, 36]])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_rows_that_outgrow_the_registers(target, shape, axis):
    check(graph_of(softmax(parameter(shape, F32), axis)), target, sm_count=4)


def test_exchanges_share_memory_and_take_one_barrier_each(target):
    x = parameter([4, 4096], F32)
    ptx = ptx_of(check(graph_of(softmax(softmax(softmax(x)))), target))
    assert ptx.count("bar.sync") == 6
    assert "_shared[2048]" in ptx


@pytest.mark.parametrize("reducer", ["add", "max"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [([100_003], [0]), ([3000, 48], [0]), ([3000, 7], [0]), ([40, 6, 500], [0, 2])],
)
def test_long_reductions_use_many_blocks_and_no_atomics(target, reducer, shape, axes):
    compiled = check(graph_of(reduce(reducer, parameter(shape, F32), axes)), target)
    assert compiled.module[1].launches[0].grid[0] > 4
    assert "atom." not in ptx_of(compiled)


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
def test_float_atomics_only_where_the_destination_is_promised_to_be_zero(marked, asked, tmp_path):
    d, attrs = Writer(process="cuda"), {} if asked is None else {"enable_atomic_add": asked}
    x, total = d.input([2000, 64]), d.input([64])
    sums = d.op("ReduceSum", x, shape=[64], axis=[0], enable_atomic_add=marked)
    description = d.finish(d.op("Assign", total, sums))
    assert ("atom." in fw.explain(description, attrs, target="cuda")) == bool(asked)
    ptx, _ = fw.export_description(description, tmp_path, attrs, target="cuda")
    assert ("add.f32 " in ptx.read_text()) == (marked if asked is None else asked)
    values = np.random.default_rng(0).integers(0, 9, (2000, 64)).astype(np.float32)
    destination = np.full(64, 0 if asked else 5, np.float32)
    fw.build(description, attrs, target="cuda-sim")(values, destination)
    np.testing.assert_array_equal(destination, values.sum(0))


def test_a_row_value_is_overwritten_only_after_all_warps_have_read_it(target):
    x, old = parameter([4, 2048], F32), parameter([4, 1], F32)
    total = reduce("add", x, [1], keepdims=True)
    check(graph_of(x * (total - old), updates=((old, total),)), target)


@pytest.mark.parametrize("dtype", [DType.bool, DType.float16, F32, DType.float64])
@pytest.mark.parametrize("shape", [[2, 128, 192], [3, 169, 255], [50, 9, 64], [2, 3, 4000]])
@pytest.mark.parametrize("multiprocessors", [1, 108])
def test_transposes_go_through_shared_memory(target, dtype, shape, multiprocessors):
    x = parameter(shape, dtype)
    graph = graph_of(transpose(x, [0, 2, 1]), cast(x, DType.float32))
    assert "st.shared" in ptx_of(check(graph, target, sm_count=multiprocessors))


def test_independent_parts_share_a_launch(target):
    a, b, c = (parameter(shape, F32) for shape in ([5000], [30, 700], [64, 96]))
    assert launch_count(check(graph_of(a + 1, softmax(b), transpose(c, [1, 0])), target)) == 1


def test_the_pieces_of_a_concatenation_share_a_launch(target):
    pieces = [parameter([30, width], F32) + 1 for width in (40, 64, 17)]
    assert launch_count(check(graph_of(concatenate(pieces, 1)), target)) == 1


def test_more_arrays_than_one_launch_takes(target):
    graph = graph_of(*(-parameter([k + 1], F32) for k in range(260)))
    assert launch_count(check(graph, target)) == 2
    with pytest.raises(fw.FusewrightError, match="at most 512 arrays"):
        compilation(graph).export()


@pytest.mark.parametrize("dtype", [F32, DType.int64, DType.int8])
@pytest.mark.parametrize(("shape", "axis"), [([70, 300], 1), ([300, 70], 0), ([2, 90_000], 1)])
def test_scans(target, dtype, shape, axis):
    compiled = check(graph_of(scan("add", parameter(shape, dtype), axis) * 2), target)
    assert max(launch.grid[0] for launch in compiled.module[1].launches) > 2


def test_a_gather_of_rows_loads_vectors(target):
    table, indices = parameter([50, 64], F32), parameter([300], DType.int32)
    assert "ld.global.nc.v4" in ptx_of(check(graph_of(take(table, indices, 0)), target))


@pytest.mark.parametrize(
    ("reducer", "dtype", "is_atomic"),
    [(None, F32, False), ("add", F32, False), ("max", F32, False), ("add", DType.int32, True)],
)
def test_scatters_keep_their_order_unless_it_cannot_matter(target, reducer, dtype, is_atomic):
    base, updates = parameter([40, 24], dtype), parameter([500, 24], dtype)
    graph = graph_of(scatter(reducer, base, parameter([500], DType.int32), updates, 0))
    ptx = ptx_of(check(graph, target))
    assert ("atom." in ptx or "red." in ptx.replace("shared.", "")) == is_atomic


@pytest.mark.parametrize("reducer", [None, "add"])
@pytest.mark.parametrize(("count", "size", "width"), [(5000, 3000, 1), (700, 9, 5), (None, 300, 2)])
def test_sorted_scatters_have_the_bits_of_a_loop(target, reducer, count, size, width):
    length, rng = count or Symbol(0), np.random.default_rng(0)
    operands = parameter([size, width], F32), parameter([length], DType.int64)
    compiled = compilation(
        graph_of(scatter(reducer, *operands, parameter([length, width], F32), 0)), target
    )
    assert "grouped_scatter" in dict(compiled.stages())["schedules"]
    kernel = runnable(compiled)
    for n in [count] if count else [0, 1, 64, 1001]:
        base, updates = (rng.normal(size=(k, width)).astype(np.float32) for k in (size, n))
        indices = np.where(rng.random(n) < 0.2, 1, rng.integers(-3, size + 3, n))
        expected, result = base.copy(), np.empty_like(base)
        for index, update in zip(indices, updates, strict=True):
            if 0 <= index < size:
                expected[index] = expected[index] + update if reducer else update
        kernel(base, indices, updates, out=[result])
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("rows", "axis"), [(Symbol(0), 1), (3, 1), (Symbol(0), 0)])
def test_one_kernel_picks_its_tiling_at_launch(target, rows, axis):
    shape = [rows, Symbol(1)] if axis else [Symbol(1), rows]
    compiled = compilation(graph_of(softmax(parameter(shape, F32), axis)), target)
    kernel = runnable(compiled)
    for length in (0, 1, 67, 128, 129, 512, 2049, 8192, 8193, 8196):
        x = np.random.default_rng(0).random((3, length) if axis else (length, 3), np.float32)
        result = np.empty_like(x)
        kernel(x, out=[result])
        np.testing.assert_allclose(result, np.exp(x) / np.exp(x).sum(axis, keepdims=True), 2e-5)
        sizes = compiled.signature.sizes([x])
        chosen = [x for x in chain(*compiled.scheduled.parts) if evaluate(x.blocks, sizes)]
        if axis and 0 < length <= 8192:
            assert [part.work.holds_rows for part in chosen] == [True]


@pytest.mark.parametrize("length", [3000, Symbol(0)])
def test_a_failed_check_raises_and_leaves_the_inputs_alone(target, length):
    x = parameter([length], F32)
    graph = graph_of(updates=((x, x + 1),))
    graph = dataclasses.replace(graph, checks=(reduce("max", x < 0, [0]),))
    signature = dataclasses.replace(signature_of(graph), failures=(Failure(IndexError, "low"),))
    kernel, values = runnable(compilation(graph, target, signature)), np.zeros(3000, np.float32)
    kernel(values, out=[])
    values[77] = -1
    with pytest.raises(IndexError, match="low"):
        kernel(values, out=[])
    assert values.sum() == 2998


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_long_sums_do_not_drift(target, is_symbolic):
    x = parameter([Symbol(0), Symbol(1)] if is_symbolic else [3, 100_000], F32)
    graph = graph_of(reduce("add", x, [1]))
    values, sums = np.full((3, 100_000), 0.1, np.float32), np.empty(3, np.float32)
    values[2, 5] = np.inf
    runnable(compilation(graph, target, sm_count=1, bind_thread="32"))(values, out=[sums])
    np.testing.assert_allclose(sums, values.sum(1, np.float64), rtol=2e-7)
