import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, coordinates
from fusewright.graph.nodes import apply, cast, parameter, view
from fusewright.graph.reductions import contract
from fusewright.graph.views import pad, transpose
from fusewright.operators.products import matmul
from fusewright.targets.cuda.codegen.abi import Multiplication
from tests.support.gpus import check, compilation, graph_of, launch_count, ptx_of, runnable

OURS = {"vendor_products": False}


def matrix(rows, columns, dtype, is_turned=False):
    if is_turned:
        return transpose(parameter([columns, rows], dtype), [1, 0])
    return parameter([rows, columns], dtype)


def layer(m, k, n, dtype, turned=(False, False)):
    product = cast(matmul(matrix(m, k, dtype, turned[0]), matrix(k, n, dtype, turned[1])), dtype)
    return apply("max", product + parameter([n], dtype), 0)


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16, DType.float32])
@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize(("m", "k", "n", "devices"), [(136, 72, 144, 1), (33, 45, 70, 108)])
def test_products_with_an_epilogue_take_one_launch(target, dtype, turned, m, k, n, devices):
    compiled = check(graph_of(layer(m, k, n, dtype, turned)), target, sm_count=devices, **OURS)
    assert launch_count(compiled) == 1
    assert ("mma.sync" in ptx_of(compiled)) == dtype.is_half


@pytest.mark.parametrize("dtype", [DType.float64, DType.int32, DType.int8])
def test_other_types(target, dtype):
    check(graph_of(layer(70, 19, 41, dtype)), target, **OURS)


def test_old_devices_multiply_halves_without_tensor_cores():
    compiled = check(
        graph_of(layer(40, 40, 40, DType.float16)), "cuda-sim", compute_capability="7.0"
    )
    assert "mma.sync" not in ptx_of(compiled)


@pytest.mark.parametrize("dtype", [DType.float16, DType.float32])
@pytest.mark.parametrize("k", [1000, 1001])
def test_a_long_sum_is_shared_among_blocks(target, dtype, k):
    compiled = check(graph_of(layer(24, k, 32, dtype)), target, **OURS)
    assert compiled.module[1].launches[0].grid[0] > 1


@pytest.mark.parametrize("shape", [(1, 300, 200), (200, 300, 1), (4, 70, 500)])
def test_thin_products(target, shape):
    check(graph_of(layer(*shape, DType.float32)), target)


@pytest.mark.parametrize("size", [0, 1, 70])
@pytest.mark.parametrize("vendor", [False, True])
def test_symbolic_sizes(target, size, vendor):
    graph = graph_of(layer(Symbol(0), Symbol(1), 48, DType.float16))
    check(graph, target, size=size, vendor_products=vendor)


def test_a_padded_convolution_runs_on_tensor_cores(target):
    image = pad(parameter([2, 9, 9, 16], DType.float16), [0, 1, 1, 0], [0, 1, 1, 0])
    weights, shape = parameter([24, 3, 3, 16], DType.float16), [2, 9, 9, 24, 3, 3, 16]
    n, h, w, o, i, j, c = coordinates(shape)
    sides = view(image, shape, [n, h + i, w + j, c]), view(weights, shape, [o, i, j, c])
    assert "mma.sync" in ptx_of(check(graph_of(contract(*sides, [4, 5, 6])), target))


@pytest.mark.parametrize("dtype", [DType.float16, DType.float32])
def test_the_vendors_product_is_followed_by_our_epilogue(target, dtype):
    a, b = parameter([3, 20, 30], dtype), transpose(parameter([3, 40, 30], dtype), [0, 2, 1])
    graph = graph_of(cast(matmul(a, b), dtype), layer(33, 45, 70, dtype))
    steps = check(graph, target, vendor_products=True).module[1].launches
    assert [isinstance(step, Multiplication) for step in steps] == [True, True, False]


def test_the_vendor_is_not_asked_for_what_it_would_round(target):
    graph = graph_of(matmul(matrix(32, 32, DType.float16), matrix(32, 32, DType.float16)))
    assert "mma.sync" in ptx_of(check(graph, target, vendor_products=True))


def product_of(left, right, target, **options):
    graph = graph_of(matmul(*(parameter(x.shape, DType.of(x.dtype)) for x in (left, right))))
    result = np.empty((len(left), right.shape[1]), np.float32)
    runnable(compilation(graph, target, **OURS, **options))(left, right, out=[result])
    return result


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16, DType.float32])
def test_long_sums_of_one_sign_do_not_drift(target, dtype):
    rng = np.random.default_rng(0)
    left, right = (rng.uniform(0.5, 1, x).astype(dtype.numpy) for x in ((16, 8192), (8192, 16)))
    left[0], right[:, 0] = 0.1, 1
    exact = left.astype(np.float64) @ right.astype(np.float64)
    np.testing.assert_allclose(product_of(left, right, target, sm_count=1), exact, rtol=5e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_simulated_tensor_cores_round_towards_zero(sign):
    left, right = np.zeros((2, 16, 16), np.float16)
    left[0, :3], right[:3, 0] = [sign * 4096, sign * 3 / 4096, sign / 8192], [1, 0.5, 0.5]
    left[1, 0], left[2, 0] = np.inf, np.nan
    found = product_of(left, right, "cuda-sim")[:4, 0]
    np.testing.assert_array_equal(found, [sign * 4096, np.inf, np.nan, 0])
