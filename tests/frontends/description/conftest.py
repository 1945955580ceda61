import numpy as np
import pytest

import fusewright as fw
from tests.support.describing import Writer, interpreted


@pytest.fixture(params=["interpreted", "compiled"])
def build(request):
    return interpreted if request.param == "interpreted" else fw.build


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["static", "dynamic"])
def expect(request, build):
    """Asserts what one operator gives. Arrays are inputs, and other operands are literals."""
    is_dynamic = request.param == "dynamic"

    def declare(d, x, label):
        is_open = is_dynamic and x.ndim <= 4 and label == "DefaultFormat"
        return d.input([f"s{n}" if is_open and n > 1 else n for n in x.shape], x.dtype, label)

    def check(expected, name, *operands, formats=(), tolerance=None, top_level=(), **attributes):
        d, expected = Writer(**dict(top_level)), np.asarray(expected)
        labels = [*formats, *["DefaultFormat"] * (len(operands) + 1)]
        described = [
            declare(d, x, label) if isinstance(x, np.ndarray) else x
            for x, label in zip(operands, labels, strict=False)
        ]
        declared = {"shape": expected.shape, "dtype": expected.dtype}
        result = d.op(name, *described, format=labels[len(operands)], **declared, **attributes)
        (found,) = build(d.finish(result))(*(x for x in operands if isinstance(x, np.ndarray)))
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if tolerance:
            found, expected = found.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(found, expected)

    return check
