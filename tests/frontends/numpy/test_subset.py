"""Each construct of the stated subset is read to the function's end, and agrees with Python."""

import cmath
import collections
import dataclasses
import itertools
import math

import numpy as np
import pytest

import fusewright as fw
from tests.support.jitting import agree, assert_same, integers, normal, outcome

Pair = collections.namedtuple("Pair", "low high")
WEIGHTS = {f"W{k}": normal(3, seed=k) for k in range(3)}


@dataclasses.dataclass
class State:
    values: object
    steps: int = 0


def quiet(x):
    with np.errstate(divide="ignore", invalid="ignore"):
        for _ in range(9):
            x = 1 / x + 1
    return x * 2


def imports(x):
    from math import sqrt

    import numpy.linalg

    return numpy.linalg.norm(x) * sqrt(2)


def keys_made_of_numbers(x):
    names = [f"W{0}", "W" + str(1), "W%d" % 2, "W{}".format(0)]  # noqa: UP031, UP032
    return sum(WEIGHTS[name] for name in names) * x[0]


def records(x):
    return dataclasses.replace(State(x), steps=2).values + Pair(x, x)._replace(high=x * 2).high


def combined_sequences(x):
    parts = [x, x + 1, x * 2]
    pairs = itertools.chain(list(itertools.pairwise(parts)), [(x, x)])
    return sum(a * b for a, b in pairs), sum(a - b for a, b in itertools.combinations(parts, 2))


def grids(x):
    m = x.reshape(5, 8)
    for i, j in itertools.product(range(1, 5), range(8)):
        m[i, j] += m[i - 1, j]
    for i, j in np.ndindex(m.shape):
        m[i, j] -= i * j
    for (i, j), value in np.ndenumerate(m):
        m[0, j] += value * i


def scalar_functions(x):
    total = 0j
    for k in range(len(x)):
        total += round(x[k], 1) * cmath.exp(-1j * k) + math.gcd(int(x[k] * 9), k)
    return total


def loop_over_nonzero(x):
    total = 0.0
    for limit in range(-2, 5):
        for k in np.nonzero(x > limit)[0]:
            total += x[k] * k
    return total


def folds(x):
    squares = sum(v * v for v in x if v > 0)
    pairs = sum(math.sin(a) * float(b) for a in x for b in x[:7])
    return squares, pairs, max(x), min(abs(v) for v in x), sum(x), sum(x * k for k in range(99))


def sieve(x):
    is_prime = np.ones(len(x) * 9, bool)
    for i in range(2, len(x)):
        if is_prime[i]:
            is_prime[i * i :: i] = False
            x[::i] += x[i::i].sum() / 99
    return is_prime


def rolls(x):
    for k, value in enumerate(x):
        x[:] = np.roll(x, int(value * 30)) + np.roll(x, 9 - k) / 9


def shrinks(x):
    for _ in range(40):
        x = x[x > x.min()] * 1.1
    return x


def writes_at_nonzero(x):
    x[np.where(x > 1)] = 0
    x[x < 0] = np.cumsum(x[x < 0])


def search_in_a_loop(x):
    table, total = np.cumsum(abs(x)), 0
    for value in x:
        total += np.searchsorted(table, value * 9) + table.searchsorted(table[3], "right")
    return total


@pytest.mark.parametrize(
    "function",
    [
        *(quiet, imports, keys_made_of_numbers, records, combined_sequences, grids),
        *(scalar_functions, loop_over_nonzero, search_in_a_loop, folds, sieve, rolls),
    ],
)
def test_python(function):
    agree(function, normal(40, dtype=float), strict=False, whole=True)


@pytest.mark.parametrize("values", [[1e16, 1.0, -1e16], [0.1] * 70, [math.inf, 1.0], [1e308] * 9])
def test_a_sum_of_python_floats_has_the_bits_of_pythons(values):
    def function(x):
        return x * sum(values), x + sum(float(v) for v in x)

    compiled, x = fw.jit(function, strict=True), np.array(values)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(compiled(x), function(x))


def test_arrays_that_shrink_in_a_loop():
    agree(shrinks, normal(60, dtype=float), whole=False)


SIZES_FROM_DATA = [
    *("np.nonzero(m > 0)", "x[np.nonzero(x > 0)].sum()", "(x > 0).nonzero()[0][0]"),
    *("np.flatnonzero(m > 0) * 2", "np.argwhere(m > 0)", "np.diff(x[x > 0]).sum()"),
    *("np.cumsum(x[x > 0])", "m[m[:, 0] > 0].mean(0)", "m[:, m[0] > 0].sum()"),
    *("x[x > 0].size, x[x > 0].shape, x[x > 0].argmax()", "x[x > 0] @ x[x > 0]"),
    *("np.bincount(i, x)", "np.bincount(i // 2).argmax()", "writes_at_nonzero(x)"),
]
FUNCTIONS = [
    *("np.histogram(x.astype('f4'), 7, (-1, 1.1))", "np.histogram(i, 5)", "np.digitize(x, edges)"),
    *("np.histogram(x, edges, weights=x)", "np.histogram(x, bins=7, density=True)"),
    *("np.cov(x, x * x), np.cov(x)", "np.corrcoef(m, rowvar=False)", "np.linspace(x[0], 2, 9)"),
    *("np.allclose(x, x + 1), np.array_equal(x, x)", "np.sin(z) + np.cos(z)"),
    *("np.linalg.norm(z), np.array([z[0], 1j])", "np.multiply(z, 2, out=z)"),
]


def arguments(shift=0.0):
    x, m = normal(40, dtype=float) + shift, normal(7, 9, dtype=float) + shift
    return x, m, integers(0, 9, 40), x + 1j * x[::-1], np.linspace(-1, 2, 6)


@pytest.mark.parametrize("expression", SIZES_FROM_DATA + FUNCTIONS)
def test_numpy(expression):
    if "'f4'" in expression and np.__version__ < "2":
        pytest.skip("NumPy 1 picks the type of a histogram's edges by value, so it makes them")
    function = eval(f"lambda x, m, i, z, edges: ({expression})")
    compiled = agree(function, *arguments())
    for shift in (9, -9) if expression in SIZES_FROM_DATA else ():
        assert_same(*(outcome(f, arguments(shift)) for f in (compiled, function)))


@pytest.mark.parametrize("table", [np.linspace(-2, 2, 40), np.geomspace(1e-3, 2, 40), np.ones(40)])
def test_many_keys_in_even_and_uneven_tables(table):
    def function(x, table):
        return np.searchsorted(table, x), np.digitize(x * 1, table), np.interp(x, table, table**2)

    agree(function, np.r_[normal(5000, dtype=float), table, np.nan, np.inf, -np.inf], table)


def test_a_short_loop_over_a_large_array_is_soon_left_to_python(monkeypatch):
    def bump(counts, picks):
        for k in picks:
            counts[k] += 1

    ticks = iter([0, 100, 101])  # the one try saves the array for 100 times as long as it loops
    monkeypatch.setattr("fusewright.frontends.numpy.rollback.perf_counter", ticks.__next__)
    compiled, counts = fw.jit(bump), np.zeros(100_000)
    for _ in range(9):
        compiled(counts, np.arange(30))
    assert counts.sum() == 270 and not list(ticks)
