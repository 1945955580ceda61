"""The math functions: their error bounds, and the values that users expect to be exact."""

import functools

import numpy as np
import pytest

from fusewright.graph.dtypes import DType

from .accuracy import BOUNDS, arguments, reference, ulp_errors
from .harness import FLOATS, RUNNABLE, assert_same, extremes, on_each_processor, run

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def assert_within_bound(name, operands):
    exact = reference(name, operands)
    for processor in RUNNABLE:
        errors = ulp_errors(run(name, *operands, processor=processor), exact)
        worst = errors.argmax()
        assert errors[worst] <= BOUNDS[name], (processor, [x[worst] for x in operands])


@each_float
@pytest.mark.parametrize("name", BOUNDS)
def test_error_bound(name, dtype):
    slow_reference = name in ("erf", "erfc") and dtype is DType.float64
    assert_within_bound(name, arguments(name, dtype, 300 if slow_reference else 3000))


@on_each_processor
@each_float
@pytest.mark.parametrize("exponent", [2, 5, 12, 63])
def test_powers_with_a_constant_whole_exponent(exponent, dtype, processor):
    info, rng = np.finfo(dtype.numpy), np.random.default_rng(exponent)
    sizes = np.exp2(rng.uniform(info.minexp - info.nmant - 2, info.maxexp + 2, 20_000) / exponent)
    x = np.concatenate([sizes, -sizes, extremes(dtype)]).astype(dtype.numpy)
    operands = [x, np.full_like(x, exponent)]
    found, exact = (
        run("pow", *operands, processor=processor, last=exponent),
        reference("pow", operands),
    )
    assert ulp_errors(found, exact).max() <= BOUNDS["pow"]
    assert_same(np.signbit(found[found == 0]), np.signbit(exact[found == 0]))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_floats_nearest_a_multiple_of_a_right_angle(name):
    multiples = np.arange(100_000) * (np.pi / 2)
    assert_within_bound(name, [np.float32([16367173 * 2.0**72, *multiples])])
    assert_within_bound(name, [np.float64([6381956970095103 * 2.0**797, *multiples])])


@pytest.mark.parametrize("processor", [name for name in RUNNABLE if name != "avx2"])
@each_float
@pytest.mark.parametrize("name", ["exp", "log", "erf", "sin", "rem"])
def test_result_depends_on_neither_lane_count_nor_neighbours(name, dtype, processor):
    operands = arguments(name, dtype, 200)
    order = np.random.default_rng(4).permutation(len(operands[0]))
    compute = functools.partial(run, name, processor=processor)
    alone = compute(*operands, lanes=1)[order]
    for lanes in (3, 32):
        assert_same(compute(*(x[order] for x in operands), lanes=lanes), alone)


@on_each_processor
@each_float
def test_whole_answers_are_exact(dtype, processor):
    def check(name, expected, *operands):
        operands = [np.array(x, dtype.numpy) for x in np.broadcast_arrays(*operands)]
        actual = run(name, *operands, processor=processor)
        assert_same(actual, np.array(expected, dtype.numpy), *operands)

    k, digits = np.arange(-126.0, 128), np.arange(11)
    check("exp2", 2**k, k)
    check("log2", k, 2**k)
    check("pow", 2**k, 2, k)
    check("log10", digits, 10**digits)
    check("pow", 10**digits, 10, digits)
    check("pow", k**3, k, 3)
    check("cbrt", k, k**3)
    check("hypot", abs(5 * k), 3 * k, 4 * k)
    for name in ("exp", "cos", "cosh", "erfc"):
        check(name, [1, 1], [0.0, -0.0])
    for name in ("tanh", "erf"):
        check(name, [-1, -1, 1, 1], [-np.inf, -20, 20, np.inf])
    check("expm1", [-1, -1], [-np.inf, -100])
    check("exp", [0, 0, np.inf], [-np.inf, -1e4, 1e4])
    check("erfc", [2, 0], [-np.inf, np.inf])


@on_each_processor
@each_float
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_results_never_pass_one(name, dtype, processor):
    x = np.linspace(-25, 25, 400_000, dtype=dtype.numpy)
    assert abs(run(name, x, processor=processor)).max() <= 1
