"""The operator cases that ship in the `onnx` package: none is wrong, and few are refused."""

import os
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from fusewright import FusewrightError
from fusewright.onnx import InferenceSession
from tests.frontends.onnx.modelling import normal, session_of

RANDOM = "bernoulli", "training_dropout"  # their expected values are one generator's draws


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_right(case):
    inputs, expected = case.data_sets[0]
    feeds = {port.name: plain(x) for port, x in zip(case.model.graph.input, inputs, strict=False)}
    try:
        results = InferenceSession(case.model.SerializeToString()).run(None, feeds)
    except FusewrightError:
        return False
    for got, value in zip(results, map(np.asarray, map(plain, expected)), strict=True):
        assert (got.shape, got.dtype) == (value.shape, value.dtype), case.name
        if "float" in value.dtype.name:
            relative = max(case.rtol, {"float16": 4e-3, "bfloat16": 2e-2}.get(got.dtype.name, 0))
            got, value = got.astype(float), value.astype(float)
            absolute = 1e-6 * np.abs(value[np.isfinite(value)]).max(initial=1)
            np.testing.assert_allclose(got, value, relative, absolute, err_msg=case.name)
        else:
            np.testing.assert_array_equal(got, value, err_msg=case.name)
    return True


@pytest.mark.slow
def test_a_case_of_each_operator_and_a_sample_of_the_rest():
    """ONNX_CASES=all tries every one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [x for x in collect_testcases(None) if not any(k in x.name for k in RANDOM)]
    if os.environ.get("ONNX_CASES") != "all":
        last = {case.model.graph.node[0].op_type: case for case in cases}
        cases = [*last.values(), *cases[::20]]
    right = sum(map(is_right, cases))
    print(f"{right} of {len(cases)} cases are right, and the others are refused")
    assert right > 0.8 * len(cases)


@pytest.mark.parametrize("is_fed", [False, True])
def test_an_infinite_weight_of_a_transposed_convolution_reaches_only_where_its_tap_does(is_fed):
    w = np.array([[[np.inf, 1, 2]]], np.float32)
    text = f"""g (float[1, 1, 2] x{", float[1, 1, 3] w" * is_fed}) => (float[1, 1, 5] y) {{
        y = ConvTranspose<strides = [2]>(x, w)
    }}"""
    feeds, weights = ({"w": w}, {}) if is_fed else ({}, {"w": w})
    (y,) = session_of(text, **weights).run(None, {"x": np.array([[[1, 3]]], np.float32), **feeds})
    assert y.tolist() == [[[np.inf, 1, np.inf, 3, 6]]]


def test_a_real_signal_has_no_imaginary_part_at_its_highest_frequency():
    text = "g (float[1, 8, 1] x) => (float[1, 5, 2] y) { y = DFT<onesided = 1>(x) }"
    (y,) = session_of(text).run(None, {"x": normal(1, 8, 1)})
    assert y[0, 4, 1] == 0
