import json
import subprocess

import numpy as np
import pytest

import fusewright as fw

SCALES = np.float32([1, 2, 3, 4, 5])
WEIGHTS = np.linspace(-1, 1, 500, dtype=np.float32).reshape(5, 100)


def sample(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.fixture
def export(in_c, tmp_path):
    def load(function, *examples):
        paths = fw.export_function(function, tmp_path, *examples)
        return in_c({path.suffix: path.read_bytes() for path in paths})

    return load


def assert_alike(kernel, function, *arguments):
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
    expected = function(*arguments)
    expected = [] if expected is None else expected if type(expected) is tuple else [expected]
    arrays = [x for x in copies if isinstance(x, np.ndarray)]
    out = [np.zeros(np.shape(x), x.dtype) for x in expected]
    kernel(*arrays, out=out)
    for found, wanted in zip([*out, *copies], [*expected, *arguments], strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


@fw.jit
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def test_dimensions_that_differ_become_run_time_sizes(export, tmp_path):
    kernel = export(softmax, (sample(9, 40),), (sample(1, 40),))
    about = json.loads((tmp_path / "softmax.json").read_text())
    assert about["outputs"][0]["shape"] == ["s0", 40]
    assert_alike(kernel, softmax.__wrapped__, sample(57, 40))


def step(unused, weights, rate, gradient):
    weights -= rate * gradient


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda x, y: (y.T + 1, x.sum(), x[::-1], x), (sample(4, 5), sample(3, 2))),
        (lambda x: x * SCALES + np.array([0, -1, 0.5, np.inf, 9], "f"), (sample(4, 5),)),
        (lambda x, w: np.maximum(x @ w, 0), (sample(7, 5).T, sample(7, 3))),
        (step, (sample(2), sample(4, 5), 0.1, sample(5))),
    ],
)
def test_arrays_keep_their_order_and_are_row_major(function, arguments, export):
    assert_alike(export(function, arguments), function, *arguments)


@pytest.mark.parametrize(
    ("function", "has_file"),
    [
        (lambda x: np.tanh(x @ WEIGHTS) * SCALES[2], True),
        (lambda x: x[:, :1] + WEIGHTS.T[::-2, 3] + WEIGHTS[0, 0], True),
        (lambda x: x * SCALES, False),
    ],
)
def test_captured_arrays_go_into_the_weights_unless_all_are_small(
    function, has_file, export, tmp_path
):
    assert_alike(export(function, (sample(3, 5),), (sample(4, 5),)), function, sample(9, 5))
    assert (tmp_path / "lambda.weights").exists() == has_file


def settle(x, out):
    while np.abs(x).max() > 0.01:
        x = x / 2 if x.sum() > 0 else x / 3
    for k in range(1, len(out)):
        out[k] = out[k - 1] + x[k]
    return x


def test_loops_and_branches_run_in_the_library(export):
    kernel = export(settle, (sample(6), sample(6)), (sample(8), sample(8)))
    assert_alike(kernel, settle, sample(30) * 50, sample(30))


def test_a_bad_index_is_a_status(export):
    kernel = export(lambda x, i: x[i], (sample(5), np.array([1, 2])))
    with pytest.raises(subprocess.CalledProcessError, match="status 1"):
        kernel(sample(5), np.array([1, 5]), out=[sample(2)])


def accumulate(x):
    SCALES[...] += x


@pytest.mark.parametrize(
    ("function", "examples", "cause"),
    [
        (lambda x: x + np.random.rand(), [(sample(5),)], "rand is not compiled"),
        (lambda x: (x + 1, "text"), [(sample(5),)], "other than"),
        (lambda x, k: x * k, [(sample(5), 1.0), (sample(5), 2.0)], "a number differs"),
        (lambda x: -x, [(sample(5),), (sample(5, 2),)], "cannot serve"),
        (lambda x: x / 2 if len(x) > 5 else -x, [(sample(5),), (sample(6),)], "cannot serve"),
        (lambda x: None, [(sample(5),)], "neither returns"),
        (accumulate, [(sample(5),)], "not an argument"),
        (softmax, [(sample(0, 5),)], "empty array"),
        (softmax, [sample(5)], "a tuple of arguments"),
    ],
)
def test_what_no_kernel_can_do_is_refused(function, examples, cause, tmp_path):
    with pytest.raises(fw.FusewrightError, match=cause):
        fw.export_function(function, tmp_path, *examples)
    assert not [*tmp_path.iterdir()]
    assert list(SCALES) == [1, 2, 3, 4, 5]
