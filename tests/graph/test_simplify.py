import numpy as np
import pytest

from fusewright.graph import views
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import (
    Constant,
    Elementwise,
    Graph,
    apply,
    broadcast_to,
    cast,
    constant,
    parameter,
)
from fusewright.graph.primitives import compute
from fusewright.graph.simplify import simplify
from fusewright.reference.interpreter import interpret

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -7.0, 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan]
X = parameter([len(SPECIAL)], DType.float32)


def simplified(node):
    return simplify(Graph((X,), (node,)))


def primitives(graph):
    return [node.primitive for node in graph.nodes() if isinstance(node, Elementwise)]


def value(graph):
    return interpret(graph, [np.array(SPECIAL, np.float32)]).outputs[0]


def test_equal_nodes_are_shared():
    assert primitives(simplified((X * 3 + 1) - (3 * X + 1))) == ["mul", "add", "sub"]


def test_constants_fold():
    (result,) = simplified(constant(2, DType.float32, X.shape) * 3 + 1).outputs
    assert isinstance(result, Constant)
    assert result.value == 7


def test_the_two_zeros_stay_apart():
    assert primitives(simplified(X + -0.0)) == primitives(simplified(X - 0.0)) == []
    assert primitives(simplified((X * 0.0) + (X * -0.0) + 0.0)) == ["mul", "mul", "add", "add"]


@pytest.mark.parametrize("divisor", [4.0, 0.125, -2.0, 3.0, 2.0**-140, 2.0**127])
def test_division_keeps_its_bits(divisor):
    assert value(simplified(X / divisor)).tobytes() == value(Graph((X,), (X / divisor,))).tobytes()


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 5, 6, -1, -3, 0.5, -0.5, 1.5])
def test_constant_powers_keep_their_special_cases(exponent):
    graph = simplified(apply("pow", X, exponent))
    with np.errstate(all="ignore"):
        base = np.array(SPECIAL, np.float32).astype(np.float64)
        expected = np.power(base, np.full_like(base, exponent)).astype(np.float32)
    assert "pow" not in primitives(graph)
    np.testing.assert_allclose(value(graph), expected, rtol=3e-7)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(
        np.signbit(value(graph))[is_number], np.signbit(expected)[is_number]
    )


def test_a_narrowing_cast_stays():
    there_and_back = cast(cast(X, DType.float16), DType.float32)
    assert primitives(simplified(there_and_back)) == ["cast", "cast"]
    assert primitives(simplified(cast(cast(X, DType.float64), DType.float32))) == []


def test_work_moves_in_front_of_a_broadcast():
    graph = simplified(apply("exp", broadcast_to(X, [50, *X.shape])))
    assert [node.shape for node in graph.nodes() if isinstance(node, Elementwise)] == [X.shape]


def test_a_slice_of_a_concatenation_drops_the_other_pieces():
    joined = views.concatenate([apply("exp", X), -X], 0)
    assert primitives(simplified(views.narrow(joined, 0, len(SPECIAL), 4))) == ["neg"]


@pytest.mark.parametrize("primitive", ["add", "mul", "div", "pow", "lt"])
def test_bfloat16_constants_fold_as_numpy_computes_them(primitive):
    arrays = [np.array(SPECIAL, DType.bfloat16.numpy), np.array([1.3], DType.bfloat16.numpy)]
    expected = compute(primitive, arrays, DType.bool if primitive == "lt" else DType.bfloat16)
    for value, result in zip(SPECIAL, expected.astype(float), strict=True):
        node = apply(primitive, constant(value, DType.bfloat16), constant(1.3, DType.bfloat16))
        np.testing.assert_equal(float(simplified(node).outputs[0].value), result)
