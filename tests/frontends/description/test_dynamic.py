import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusewright as fw
from fusewright.frontends.description import read_description
from tests.support.describing import Writer, interpreted

f32, i32 = np.float32, np.int32


def counting(*shape):
    return np.arange(np.prod(shape), dtype=f32).reshape(shape) % 11


def product():
    d = Writer(symbol_calc_expr={"a": "a", "b": "b", "c": "c", "m": "ScalarMax(a, b)"})
    return d.finish(d.op("Mul", d.input(["a", 16]), d.input(["b", "c"]), shape=["m", 16]))


def test_either_side_may_turn_out_to_be_one(build):
    kernel = build(product())
    for a, b, c in [(3, 3, 16), (1, 5, 16), (40, 1, 1), (1, 1, 1), (0, 0, 16)]:
        x, y = counting(a, 16), counting(b, c) + 1
        assert_array_equal(kernel(x, y)[0], x * y, strict=True)


@pytest.mark.parametrize("other", [(2, 16), (3, 8), (3, 17), (3, 0), (0, 16)])
def test_sizes_that_do_not_broadcast_are_refused(other):
    with pytest.raises(fw.FusewrightError, match=r"Mul.*does not broadcast"):
        fw.build(product())(counting(3, 16), counting(*other))


def test_shapes_follow_the_operators(build):
    d = Writer(symbol_calc_expr={"t": "ScalarAdd(ScalarMul(s, 2), ScalarSub(s, 0))"})
    x = d.input(["s", 4])
    joined = d.op("Concat", d.op("Tile", x, [2, 1], shape=["u", 4]), x, shape=["t", 4], axis=0)
    pairs = d.op("Reshape", joined, [-1, 2], shape=["v", 2])
    cut = d.op("StridedSlice", pairs, [-2], [1], [-3], shape=[-1, 2])
    total = d.op("CumSum", cut, [0], exclusive=True)
    kernel = build(d.finish(total))
    for rows in (0, 1, 2, 7):
        given = counting(rows, 4)
        part = np.tile(given, (3, 1)).reshape(-1, 2)[-2:1:-3]
        assert_array_equal(kernel(given)[0], part.cumsum(0) - part, strict=True)


def unrelated_sizes():
    d = Writer()
    a, b = d.input([-1, -1]), d.input([-1, 4])
    return d.finish(d.op("Reshape", d.op("MatMul", a, b, shape=[-1, 4]), [3, -1], shape=[3, -1]))


def test_sizes_without_names(build):
    a, b = counting(6, 5), counting(5, 4)
    assert_array_equal(build(unrelated_sizes())(a, b)[0], (a @ b).reshape(3, 8))


@pytest.mark.parametrize(("a", "message"), [((6, 4), "be multiplied"), ((5, 5), "be reshaped")])
def test_contradicting_sizes_are_refused(a, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.build(unrelated_sizes())(counting(*a), counting(5, 4))


def test_an_operator_that_needs_an_element_refuses_an_empty_axis():
    d = Writer()
    kernel = fw.build(d.finish(d.op("Argmax", d.input([-1]), shape=[1], dtype="int32", axis=0)))
    with pytest.raises(fw.FusewrightError, match="an empty axis has no maximum"):
        kernel(counting(0))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("ScalarAdd(s, 1)", "is declared as"),
        ("print(s)", "unknown 'print'"),
        ("ScalarMax(s", "malformed"),
        ("s s", "malformed"),
        ("ScalarAdd(t, 1)", "circular"),
        ("ScalarDiv(s, 0)", "divided by 0"),
        ("ScalarMax(s," * 100 + "s" + ")" * 100, "nested too deeply"),
    ],
)
def test_bad_formulas(formula, message):
    d = Writer(symbol_calc_expr={"t": formula})
    with pytest.raises(fw.FusewrightError, match=message):
        read_description(d.finish(d.op("Neg", d.input(["s"]), shape=["t"])))


def example(**top_level):
    d = Writer(**top_level)
    x, indices, shared = d.input([2, 3]), d.input([4], "int32"), d.input([3])
    rows = d.op("Gather", d.op("Add", x, shared), indices, shape=[4, 3])
    sums = d.op("UnsortedSegmentSum", d.op("CumSum", rows), indices, [2], shape=[2, 3])
    padded = d.op("PadAkg", sums, shape=[3, 3], head=[1, 0], tail=[0, 0], pad_val=1)
    d.op("Assign", x, sums)
    return d.finish(d.op("ReduceSum", padded, [0], shape=[3]))


def test_a_batch_runs_each_example_on_its_own(build, rng):
    x, indices, shared = counting(10, 3), rng.integers(-1, 3, 20).astype(i32), counting(3)
    assigned = x.copy()
    examples = zip(np.split(assigned, 5), np.split(indices, 5), strict=True)
    expected = np.concatenate([interpreted(example())(*pair, shared)[0] for pair in examples])
    (found,) = build(example(dynamic_input_index="0,1"))(x, indices, shared, i32([5]))
    assert_array_equal(found, expected)
    assert_array_equal(x, assigned)


@pytest.mark.parametrize(("rows", "indices", "count"), [(4, 8, 3), (5, 8, 2), (4, 12, 2)])
def test_a_contradicting_batch_is_refused_with_nothing_written(rows, indices, count):
    kernel, x = fw.build(example(dynamic_input_index="0,1")), counting(rows, 3)
    with pytest.raises(fw.FusewrightError, match="batch"):
        kernel(x, np.zeros(indices, i32), counting(3), i32([count]))
    assert_array_equal(x, counting(rows, 3))
