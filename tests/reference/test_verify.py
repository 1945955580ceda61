"""The checker must pass what is right, and notice the least that is wrong."""

import numpy as np
import pytest

from fusewright.frontends.description import read_description
from fusewright.reference.samples import choose_sizes
from fusewright.verify import Reference, description_inputs
from tests.support import ROOT
from tests.support.describing import Writer, interpreted

EXAMPLES = ROOT / "examples"


def verdict(description, function, inputs=None):
    read = read_description(description)

    def kernel(*inputs, out):
        for array, value in zip(out, function(*inputs), strict=False):
            array[...] = value

    inputs = inputs or description_inputs(read)
    return Reference(read.graph, read.signature, inputs).mismatch(kernel)


@pytest.mark.parametrize("name", ["softmax", "dynamic_softmax", "layer_norm", "adam"])
def test_an_error_of_a_thousandth_in_one_element_shows(name):
    path = EXAMPLES / f"{name}.json"

    def spoiled(*inputs):
        (y,) = interpreted(path)(*inputs)
        y[0, np.abs(y[0]).argmax()] *= 1.001
        return [y]

    assert verdict(path, interpreted(path)) is None
    assert ": 1 of " in verdict(path, spoiled)


def test_plain_arithmetic_is_checked_to_the_last_bit():
    d = Writer()
    description = d.finish(d.op("RealDiv", d.input([100]), 3.0))
    assert verdict(description, lambda x: [x / np.float32(3)]) is None
    assert verdict(description, lambda x: [x * np.float32(1 / 3)])
    assert verdict(description, lambda x: [np.nan])
    assert "100 of 100" in verdict(description, lambda x: [])
    assert "was changed" in verdict(description, lambda x: [np.divide(x, np.float32(3), out=x)])


def test_halves_may_or_may_not_be_rounded_between_steps():
    d = Writer()
    x = d.input([1000], "float16")
    description = d.finish(d.op("Sub", d.op("Add", x, 64.0), 64.0))
    assert verdict(description, lambda x: [x + np.float16(64) - np.float16(64)]) is None
    assert verdict(description, lambda x: [x.astype(np.float32) + 64 - 64]) is None
    assert verdict(description, lambda x: [x + np.float16(0.1)])


def test_a_jump_is_free_only_where_rounding_decides_it():
    d = Writer()
    description = d.finish(d.op("Floor", d.op("Exp", d.input([2]))))
    inputs = [np.log(np.float32([3, 3.5]))]
    assert verdict(description, lambda x: [[2, 3]], inputs) is None
    assert verdict(description, lambda x: [[3, 3]], inputs) is None
    assert verdict(description, lambda x: [[3, 2]], inputs)


def test_a_value_that_is_not_exact_is_still_no_nan():
    d = Writer()
    description = d.finish(d.op("IsNan", d.op("Exp", d.input([2])), dtype="bool"))
    assert verdict(description, lambda x: [False]) is None
    assert verdict(description, lambda x: [True])


def test_a_product_may_be_summed_in_any_order_but_needs_every_term():
    d = Writer()
    a, b = d.op("Tanh", d.input([8, 300])), d.input([300, 8])
    description = d.finish(d.op("MatMul", a, b, shape=[8, 8]))
    assert verdict(description, lambda a, b: [np.tanh(a)[:, ::-1] @ b[::-1]]) is None
    assert verdict(description, lambda a, b: [np.tanh(a)[:, 1:] @ b[1:]])


def test_chosen_sizes_meet_the_requirements():
    d = Writer()
    product = d.op("MatMul", d.input(["m", "k"]), d.input([5000, 2]), shape=["m", 2])
    read = read_description(d.finish(d.op("Reshape", product, shape=[10, -1])))
    rows, depth = choose_sizes(read.signature).values()
    assert rows % 5 == 0 and depth == 5000
