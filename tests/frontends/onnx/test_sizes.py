"""Shape arithmetic is symbolic, and sizes that come from data compile nothing anew."""

import numpy as np
import pytest

from fusewright.frontends.onnx.whole import read_model
from fusewright.graph.nodes import Contract
from tests.frontends.onnx.modelling import assert_agrees, model_of, normal, onnx_runtime


def test_attention_with_exported_shape_arithmetic_compiles_once():
    model = model_of(
        """g (int64[b, s] ids, float[?, ?] mask) => (float[b, s, 8] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}, int64[2] middle = {1, 2}> {
            length = Shape<start = 1>(ids)
            places = Slice(table, zero, length, zero)
            words = Gather(table, ids)
            x = Add(words, places)
            both = Shape(ids)
            two = Add(one, one)
            split = Concat<axis = 0>(both, two, rest)
            heads = Reshape(x, split)
            q = Transpose<perm = [0, 2, 1, 3]>(heads)
            k = Transpose<perm = [0, 2, 3, 1]>(heads)
            scores = MatMul(q, k)
            bias = Unsqueeze(mask, middle)
            masked = Add(scores, bias)
            shares = Softmax(masked)
            mixed = MatMul(shares, q)
            back = Transpose<perm = [0, 2, 1, 3]>(mixed)
            joined = Concat<axis = 0>(zero, zero, rest)
            y = Reshape(back, joined)
        }""",
        table=normal(200, 8),
    )
    shapes = (1, 1), (3, 7), (2, 2), (1, 40)
    calls = [(np.arange(b * s).reshape(b, s) - 9, normal(b, s)) for b, s in shapes]
    assert assert_agrees(model, *calls) == [1]


def test_a_dimension_that_turns_out_to_be_1_or_0_gets_a_plan_of_its_own():
    model = model_of("g (float[n] a, float[m] b) => (float[?] y) { y = Add(a, b) }")
    sizes = (3, 3), (1, 5), (5, 5), (4, 1), (1, 7), (0, 0), (2, 1)
    assert len(assert_agrees(model, *[(normal(n), normal(m, seed=1)) for n, m in sizes])) == 4


def test_one_name_for_two_dimensions_that_differ():
    model = model_of("g (float[n] a, float[n] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }")
    assert_agrees(model, (normal(2), normal(2)), (normal(3), normal(5)), (normal(0), normal(2)))


def test_sizes_that_pass_through_floats_stay_symbolic():
    model = model_of(
        """g (float[n] x) => (float[?] y)
            <float three = {3}, float half = {0.5}, int64[1] zero = {0}> {
            size = Shape(x)
            real = Cast<to = 1>(size)
            more = Mul(real, half)
            third = Div(more, three)
            whole = Ceil(third)
            end = Cast<to = 7>(whole)
            y = Slice(x, zero, end)
        }"""
    )
    assert assert_agrees(model, *[[normal(n)] for n in (6, 7, 12, 13, 600)]) == [1]


def test_results_whose_size_depends_on_data():
    model = model_of(
        """g (float[n, 3] x) => (float[?] y, int64[?] counting, float[n, 3] z)
        <float zero = {0}, int64 start = {0}, int64 step = {1}> {
            chosen = Greater(x, zero)
            places = NonZero(chosen)
            rows = Transpose(places)
            picked = GatherND(x, rows)
            y = Sqrt(picked)
            z = ScatterND(x, rows, y)
            total = ReduceSum<keepdims = 0>(y)
            end = Cast<to = 7>(total)
            counting = Range(start, end, step)
        }"""
    )
    calls = [normal(1, 3)], [normal(9, 3)], [-abs(normal(2, 3))], [normal(500, 3)]
    assert assert_agrees(model, *calls, reference=onnx_runtime) == [3]


def test_bounds_and_shapes_from_data_become_symbols():
    model = model_of(
        """g (float[n] x, int64[1] at, int64[2] shape) => (float[?] y, float[?, ?] z)
        <int64[1] width = {2}> {
            end = Add(at, width)
            y = Slice(x, at, end)
            z = Reshape(x, shape)
        }"""
    )
    x = normal(12)
    assert len(assert_agrees(model, *[(x, [k], [k, 12 // k]) for k in (2, 3, 4, 6)])) == 1
    assert_agrees(
        model, (x, [11], [-1, 3]), (x, [-5], [4, -1]), (x, [40], [0, 1]), (x, [1], [6, 2])
    )


def test_settings_from_data_are_compiled_for_each_value():
    model = model_of(
        """g (float[2, 3, 4] x, float[1] which) => (float[?, ?] y) {
            axis = Cast<to = 7>(which)
            y = ReduceSum<keepdims = 0>(x, axis)
        }"""
    )
    calls = [(normal(2, 3, 4), np.float32([k])) for k in (0, 2, 0, 1, 2)]
    assert len(assert_agrees(model, *calls)) == 3


def test_an_exported_assignment_to_a_slice():
    model = model_of(
        """g (float[n, 5] x, float[n, 2] v) => (float[n, 5] y)
        <int64 zero = {0}, int64 one = {1}, int64 four = {4}, int64 two = {2},
            int64[1] last = {-1}> {
            shape = Shape(x)
            n = Gather(shape, zero)
            down = Range(zero, n, one)
            across = Range(one, four, two)
            column = Unsqueeze(down, last)
            box = Shape(v)
            rows = Expand(column, box)
            columns = Expand(across, box)
            a = Unsqueeze(rows, last)
            b = Unsqueeze(columns, last)
            places = Concat<axis = -1>(a, b)
            y = ScatterND(x, places, v)
        }"""
    )
    assert assert_agrees(model, *[(normal(n, 5), normal(n, 2)) for n in (1, 4)]) == [1]


WINDOWS = [
    'Conv<auto_pad = "SAME_UPPER", strides = [2, 3]>(x, w)',
    "Conv<pads = [1, 0, 2, 1], dilations = [2, 1]>(x, w)",
    "ConvTranspose<strides = [2, 3], dilations = [2, 2], pads = [1, 0, 0, 1]>(x, w)",
    "MaxPool<kernel_shape = [3, 2], strides = [2, 3], ceil_mode = 1, pads = [1, 1, 1, 1]>(x)",
    'AveragePool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_LOWER">(x)',
    'Resize<mode = "linear">(x, "", scales)',
    'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", scales)',
    'Pad<mode = "reflect">(x, pads)',
]


@pytest.mark.parametrize("operator", WINDOWS)
def test_images_of_any_size(operator):
    model = model_of(
        f"g (float[n, 2, h, w] x) => (float[?, ?, ?, ?] y) {{ y = {operator} }}",
        w=normal(2, 2, 3, 2),
        scales=np.float32([1, 1, 2, 1.5]),
        pads=np.int64([0, 0, 2, 0, 0, 0, 1, 3]),
    )
    calls = [[normal(n, 2, h, w)] for n, h, w in [(1, 5, 4), (2, 8, 9), (1, 21, 20)]]
    assert len(assert_agrees(model, *calls, reference=onnx_runtime)) <= 1 + ("ceil" in operator) * 2


def test_sorting_and_suppression():
    model = model_of(
        """g (float[1, n, 4] boxes, float[1, 2, n] scores)
            => (int64[?, 3] kept, float[1, 2, 3] best,
            int64[1, 2, 3] order, float[?] values, int64[?] first, int64[?] groups, int64[?] counts)
        <int64[1] most = {9}, float[1] overlap = {0.1}, float[1] least = {0}, int64[1] k = {3}> {
            kept = NonMaxSuppression(boxes, scores, most, overlap, least)
            whole = Round(scores)
            best, order = TopK(whole, k)
            values, first, groups, counts = Unique<sorted = 0>(whole)
        }"""
    )
    calls = [(normal(1, n, 4), normal(1, 2, n) * 3) for n in (9, 17, 64, 300)]
    assert len(assert_agrees(model, *calls, reference=onnx_runtime)) == 1


def test_a_length_of_sound_is_tiled_as_a_long_one():
    text = """g (float[1, 1, n] x) => (float[1, 1, m] y) {
        y = Conv<strides = [100]>(x, w)
    }"""
    model = model_of(text, w=normal(1, 1, 100))
    (length,) = read_model(model.SerializeToString()).size_names
    assert length.hint // 100 >= 64
    assert assert_agrees(model, [normal(1, 1, 230)], [normal(1, 1, 9000)]) == [1]


def test_a_product_stores_its_heads_in_the_order_in_which_they_are_joined():
    model = model_of(
        """g (float[b, 3, s, 5] p, float[b, 3, 5, 16] v)
        => (float[b, s, 3, 16] y, float[b, 3, s, 16] z) {
            mixed = MatMul(p, v)
            positive = Relu(mixed)
            y = Transpose<perm = [0, 2, 1, 3]>(positive)
            z = Neg(mixed)
        }"""
    )
    graph = read_model(model.SerializeToString()).graph
    (product,) = (x for x in graph.nodes() if isinstance(x, Contract))
    assert [size for size in product.shape if size != 1][2:] == [3, 16]
    assert_agrees(model, [normal(2, 3, 7, 5), normal(2, 3, 5, 16)])
