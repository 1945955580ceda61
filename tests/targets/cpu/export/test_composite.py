import json

import numpy as np
import pytest

from fusewright import FusewrightError, composite
from tests.support.describing import Writer


def update():
    d = Writer()
    weights, change = d.input([4, 8]), d.input([4, 8])
    total = d.op("Add", weights, change)
    return d.finish(d.op("Assign", weights, total, shape=[1]), d.op("Neg", total))


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_a_module_takes_inputs_and_then_outputs(form):
    module = composite.build(form(update()), {"enable_auto_fuse": False}, True, False)
    weights, change, negated = np.ones((3, 4, 8), np.float32)
    fake = np.float32([7])
    assert module(weights, change, fake, negated) is None
    assert ({*weights.flat}, {*negated.flat}, fake) == ({2}, {-2}, 7)


def test_missing_outputs():
    module = composite.build(kernel_desc=update(), poly=False)
    with pytest.raises(FusewrightError, match="2 inputs and then 2 outputs, not 2"):
        module(*np.ones((2, 4, 8), np.float32))


def test_a_tiling_from_the_space_builds():
    d = Writer()
    description = json.dumps(d.finish(d.op("ReduceMax", d.input([64, 32]), shape=[64], axis=[1])))
    space = composite.get_tiling_space(kernel_desc=description, level=2, attr={})
    tiles = zip(space["index"], space["tuning_space"][-1], strict=True)
    dim = " ".join(f"{band} {axis} {size} 1" for (band, axis), size in tiles)
    x, maxima = np.random.default_rng(0).random((64, 32), np.float32), np.zeros(64, np.float32)
    composite.build(description, {"dim": dim})(x, maxima)
    np.testing.assert_array_equal(maxima, x.max(1))
