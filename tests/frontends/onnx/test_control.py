"""Branches, loops, recurrent layers and functions."""

import numpy as np
import pytest

from fusewright import FusewrightError
from tests.frontends.onnx.modelling import (
    assert_agrees,
    model_of,
    normal,
    onnx_runtime,
    session_of,
)

BRANCH = """g (float[n] x, int64 at) => (float[?] y) <float zero = {0}> {
    total = ReduceSum<keepdims = 0>(x)
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = a () => (float[?] r) { one = Gather(x, at)  r = Add(x, one) },
        else_branch = b () => (float[?] r) { r = %s }
    >
}"""


def test_a_branch_on_data_is_one_native_call():
    calls = [(sign * abs(normal(n)), 1) for sign, n in [(1, 3), (-1, 5), (1, 9)]]
    assert assert_agrees(model_of(BRANCH % "Neg(x)"), *calls) == [1]


def test_branches_of_different_shapes_get_a_plan_each():
    calls = [(sign * abs(normal(n)), 1) for sign, n in [(1, 3), (-1, 5), (1, 9), (-1, 2)]]
    assert assert_agrees(model_of(BRANCH % "Concat<axis = 0>(x, x)"), *calls) == [2, 2]


def test_only_the_branch_that_runs_checks_its_indices():
    session, x = session_of(BRANCH % "Neg(x)"), np.ones(3, np.float32)
    assert session.run(None, {"x": -x, "at": np.array(7)})[0].tolist() == [1, 1, 1]
    with pytest.raises(FusewrightError, match="Gather 'one': an index is out of range"):
        session.run(None, {"x": x, "at": np.array(7)})


LOOP = """g (float[n] x, int64 most, float limit) => (%s) <bool yes = {1}, float two = {2}> {
    y, rows = Loop(most, yes, x) <body = b (int64 k, bool on, float[?] v)
        => (bool next, float[?] w, float row) {
        w = %s
        row = ReduceMax<keepdims = 0>(w)
        next = Less(row, limit)
    }>
}"""
ROUNDS = [(abs(normal(3)), 50, 100), (abs(normal(5)), 2, 100), (abs(normal(2)), 9, 0)]


@pytest.mark.parametrize("body", ["Mul(v, two)", "Concat<axis = 0>(v, x)"])
def test_a_loop_that_its_count_or_its_condition_ends(body):
    calls = [(x, min(n, 9), np.float32(limit)) for x, n, limit in ROUNDS]
    model = model_of(LOOP % ("float[?] y, float[?] rows", body))
    plans = assert_agrees(model, *calls, reference=onnx_runtime)
    assert len(plans) == 1 or "Concat" in body


def test_a_loop_of_no_rounds():
    model = model_of(LOOP % ("float[?] y, float[?] rows", "Mul(v, two)"))
    assert_agrees(
        model, (normal(3), 0, np.float32(1)), (normal(3), -4, np.float32(1)), reference=onnx_runtime
    )


def test_nested_loops_over_a_dimension_index_with_their_counters():
    model = model_of(
        """g (float[n, m] x) => (float total, float[n, m] sums)
        <float zero = {0}, int64 first = {0}, int64 second = {1}> {
            shape = Shape(x)
            n = Gather(shape, first)
            m = Gather(shape, second)
            total, sums = Loop(n, "", zero) <body = a (int64 i, bool p, float s)
                => (bool q, float t, float[m] r) {
                q = Identity(p)
                row = Gather(x, i)
                t, r = Loop(m, "", s) <body = b (int64 j, bool c, float u)
                    => (bool d, float v, float w) {
                    d = Identity(c)
                    item = Gather(row, j)
                    v = Add(u, item)
                    w = Identity(v)
                }>
            }>
        }"""
    )
    assert assert_agrees(
        model, [normal(3, 4)], [normal(1, 1)], [normal(6, 2)], reference=onnx_runtime
    ) == [1]


def test_a_scan_backwards_along_an_inner_axis():
    model = model_of(
        """g (float[n] s, float[n, t] x) => (float[n] last, float[n, t] y) {
            last, y = Scan(s, x)
                <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
                scan_input_directions = [1], body = b (float[n] a, float[n] c)
                    => (float[n] d, float[n] e) {
                d = Sub(c, a)
                e = Mul(d, d)
            }>
        }"""
    )
    calls = [(normal(n), normal(n, t)) for n, t in [(2, 5), (4, 1)]]
    assert assert_agrees(model, *calls, reference=onnx_runtime) == [1]


def test_a_sequence_that_a_loop_fills():
    model = model_of(
        """g (float[3, n] x) => (float[?] y) <int64 count = {3}> {
            parts = SplitToSequence<keepdims = 0>(x)
            none = SequenceEmpty()
            all = Loop(count, "", none) <body = b (int64 k, bool p, seq(float[?]) s)
                => (bool q, seq(float[?]) t) {
                q = Identity(p)
                part = SequenceAt(parts, k)
                turned = Neg(part)
                t = SequenceInsert(s, turned)
            }>
            y = ConcatFromSequence<axis = 0>(all)
        }"""
    )
    assert assert_agrees(model, [normal(3, 2)], [normal(3, 5)], reference=onnx_runtime) == [1]


LAYERS = [
    ("RNN", 1, 'activations = ["LeakyRelu", "Tanh"], activation_alpha = [0.3]'),
    ("GRU", 3, "linear_before_reset = 0"),
    ("GRU", 3, "linear_before_reset = 1, clip = 0.8"),
    ("LSTM", 4, "input_forget = 0"),
]


@pytest.mark.parametrize(("layer", "gates", "settings"), LAYERS)
def test_recurrent_layers_in_both_directions_with_rows_of_different_lengths(layer, gates, settings):
    model = model_of(
        f"""g (float[t, n, 3] x, int32[n] lengths, float[2, n, 5] h)
            => (float[t, 2, n, 5] y, float[2, n, 5] z) {{
            y, z = {layer}<hidden_size = 5, direction = "bidirectional", {settings}>(
                x, w, r, b, lengths, h)
        }}""",
        w=normal(2, gates * 5, 3) / 2,
        r=normal(2, gates * 5, 5) / 2,
        b=normal(2, gates * 10),
    )
    rows = [np.int32([4]), np.int32([7, 2, 0, 5])]
    calls = [(normal(max(n), len(n), 3), n, normal(2, len(n), 5)) for n in rows]
    assert assert_agrees(model, *calls, reference=onnx_runtime) == [1]


def test_functions_call_functions_and_pass_on_attributes():
    model = model_of(
        """g (float[n] x) => (float[n] y) { a = local.Outer<rate = 0.25>(x)  y = local.Outer(a) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <rate: float = 2.0> (x)
            => (y) { a = local.Inner<slope: float = @rate>(x)  y = Add(a, x) }
        <domain: "local", opset_import: ["" : 18]>
        Inner <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""
    )
    assert_agrees(model, [normal(9)], reference=onnx_runtime)
