"""Long scans run in all lanes and on all threads, and still behave like running totals."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import cast, parameter
from fusewright.graph.reductions import scan
from fusewright.graph.views import flip
from tests.support.building import compiled
from tests.support.processors import RUNNABLE, kernel_of

LENGTH = 1_000_003


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("shape", [(LENGTH,), (LENGTH // 3, 3), (Symbol(0, 0, LENGTH),)], ids=str)
def test_a_running_sum_of_weights_rises_only_where_they_are_positive(shape, processor):
    """Else a draw from the distribution could pick an element that has no weight."""
    x, rng = parameter(shape, DType.float32), np.random.default_rng(0)
    kernel = kernel_of([x], [cast(scan("add", x, 0), DType.float64)], processor=processor)
    sizes = [n if isinstance(n, int) else LENGTH for n in shape]
    weights = rng.random(sizes, np.float32) * (rng.random(sizes) < 0.3)
    results = []
    for threads in (1, 2, 7):
        with fw.num_threads(threads):
            results.append(kernel(weights)[0])
    np.testing.assert_array_equal(results[1:], results[:-1])
    rises = np.diff(results[0], axis=0)
    assert (rises >= 0).all() and not rises[weights[1:] == 0].any()
    exact = weights.cumsum(0, np.float64)
    assert abs(results[0] - exact).max() <= abs(weights.cumsum(0) - exact).max()


@pytest.mark.parametrize("dtype", [DType.int32, DType.int64, DType.float64], ids=str)
@pytest.mark.parametrize(("reducer", "meaning"), [("add", np.add), ("max", np.maximum)])
def test_long_scans_of_any_length(reducer, meaning, dtype):
    x = parameter([2, Symbol(0, 0, LENGTH)], dtype)
    kernel = kernel_of([x], [scan(reducer, flip(x, 1), 1)])
    for length in (0, 1, 17, 4096, 4097, 300_001):
        array = np.random.default_rng(length).integers(-999, 999, (2, length)).astype(dtype.numpy)
        expected = meaning.accumulate(array[:, ::-1], 1, dtype.numpy)
        np.testing.assert_array_equal(kernel(array)[0], expected)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_a_special_value_changes_only_what_follows_it(special):
    x, array = parameter([LENGTH], DType.float32), np.full(LENGTH, -0.0, np.float32)
    array[777_777] = special
    (found,) = kernel_of([x], [scan("add", x, 0)])(array)
    np.testing.assert_array_equal(found, array.cumsum())
    assert np.signbit(found[:777_777]).all()


@pytest.mark.parametrize("length", [1000, LENGTH])
def test_differences_add_up_as_accurately_as_in_order(length):
    """Their running sums are exact or nearly so, and the sums of groups of them are not."""
    steps = np.diff(np.sin(np.arange(length + 1) / 1000).astype(np.float32))
    x, exact = parameter([length], DType.float32), steps.cumsum(dtype=np.float64)
    (found,) = kernel_of([x], [scan("add", x, 0)])(steps)
    assert (abs(found - exact) <= abs(steps.cumsum() - exact)).all()


def test_a_running_sum_does_not_overflow_where_only_a_group_of_terms_does():
    x, array = parameter([1000], DType.float32), np.zeros(1000, np.float32)
    array[63:67] = [-3e38, 3e38, 3e38, -3e38]
    np.testing.assert_array_equal(kernel_of([x], [scan("add", x, 0)])(array)[0], array.cumsum())


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("shape", [(LENGTH,), (3, 1001), (9, 1001)], ids=str)
def test_a_running_sum_of_float64_has_the_bits_of_numpys(shape, processor):
    x, array = parameter(shape, DType.float64), np.random.default_rng(0).standard_normal(shape)
    kernel = kernel_of([x], [scan("add", x, len(shape) - 1)], processor=processor)
    np.testing.assert_array_equal(kernel(array)[0], array.cumsum(-1))


def test_a_long_sum_is_shared_out_and_a_product_keeps_its_order():
    x = parameter([LENGTH], DType.float32)
    *_, last = compiled([x], [scan("add", x, 0)]).scheduled.schedules
    assert last.lanes > 1 and last.blocks >= 64
    array = np.full(LENGTH, 2, np.float32)
    array[0] = 0
    assert not kernel_of([x], [scan("mul", x, 0)])(array)[0].any()
