"""What `fw.describe` writes raises where the function would, or is refused."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.description.writer import write_description
from fusewright.graph.control import branch, counter, loop
from fusewright.graph.nodes import Graph, apply
from fusewright.graph.reductions import reduce
from fusewright.operators.products import matmul
from tests.support.building import tensor
from tests.support.random_graphs import signature_of

X = np.arange(1.0, 5.0)


def added_at(x, i):
    y = x.copy()
    np.add.at(y, i, 1.0)
    return y


@pytest.mark.parametrize("function", [lambda x, i: x[i], lambda x, i: np.take(x * 2, i), added_at])
@pytest.mark.parametrize("bad", [4, -5])
def test_an_index_out_of_range_raises(function, bad):
    kernel = fw.build(fw.describe(function, X, np.array([0, 1])))
    good = np.array([-4, 3])
    assert kernel(X, good)[0].tolist() == function(X, good).tolist()
    with pytest.raises(IndexError):
        kernel(X, np.array([0, bad]))


@pytest.mark.parametrize("mode", ["clip", "wrap"])
def test_an_index_that_numpy_mends_is_mended(mode):
    i = np.array([-7, 9])
    kernel = fw.build(fw.describe(lambda x, i: np.take(x, i, mode=mode), X, i * 0))
    assert kernel(X, i)[0].tolist() == np.take(X, i, mode=mode).tolist()


def test_a_failed_call_leaves_its_arguments():
    def update(x, i):
        x += x[i]

    x = X.copy()
    with pytest.raises(IndexError):
        fw.build(fw.describe(update, X, np.arange(4)))(x, np.arange(1, 5))
    assert x.tolist() == X.tolist()


@pytest.mark.parametrize(
    ("function", "least"),
    [
        (lambda x: x * 2, 0),
        (lambda x: x.max(0), 1),
        (lambda x: np.squeeze(x).sum(0), 2),
        (lambda x: x[2] * x, 3),
        (lambda x: x[3:].max(0), 4),
    ],
)
def test_a_size_below_the_examples_is_right_or_raises(function, least):
    kernel = fw.build(fw.describe(function, np.ones((4, 2)), also=[(np.ones((5, 2)),)]))
    for rows in range(5):
        x = np.arange(2.0 * rows).reshape(rows, 2)
        if rows < least:
            with pytest.raises((ValueError, IndexError, fw.FusewrightError)):
                kernel(x)
        else:
            assert kernel(x)[0].tolist() == function(x).tolist()


def test_control_flow_is_refused_by_name():
    x, state = tensor(4), tensor(4)
    made = {
        "a loop": loop(counter(0, 100), [state], [x], [apply("tanh", state)]),
        "a branch": branch(reduce("add", x, [0]) > 0, [matmul(x, x) + x], [apply("exp", x)]),
    }
    for construct, outputs in made.items():
        graph = Graph((x,), tuple(outputs))
        with pytest.raises(fw.FusewrightError, match=f"cannot hold {construct}"):
            write_description(graph, signature_of(graph), "cpu", {})


def test_a_counted_loop_is_unrolled_and_another_is_refused():
    def counted(x):
        for _ in range(20):
            x = np.tanh(x) + 1
        return x

    def halved(x):
        while x.max() > 1:
            x = x / 2
        return x

    np.testing.assert_allclose(fw.build(fw.describe(counted, X))(X)[0], counted(X))
    with pytest.raises(fw.FusewrightError, match="loop"):
        fw.describe(halved, X)


def test_a_complex_result_is_not_given_as_pairs_of_floats():
    with pytest.raises(fw.FusewrightError, match=r"complex|computed arrays"):
        fw.describe(lambda x: x * 1j, X)
