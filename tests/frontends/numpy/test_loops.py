"""Long loops and branches on data, which take several kernels."""

import tracemalloc

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.numpy import pace
from tests.support.jitting import agree, assert_same, normal, outcome


@pytest.fixture
def short_kernels(monkeypatch):
    monkeypatch.setattr(pace, "_LONGEST_KERNEL", 12)


def diffuse(u, steps=20):
    start, weights = u.copy(), np.linspace(0, 1, 150)
    for step in range(steps):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2]) * weights + step / 64
    return start, u[1:] * 2


def test_a_long_loop_reuses_its_kernels(compiles):
    def iterate(x):
        for step in range(1500):
            x = x * 0.999 + step
        return x

    agree(iterate, normal(200, dtype=float))
    assert len(compiles) <= 4


def test_a_long_loop_is_replayed_at_any_size(short_kernels, traces):
    compiled = fw.jit(diffuse, strict=True)
    for rows in (5, 5, 6, 9, 4, 7):
        assert_same(*(outcome(f, [normal(rows, 150, dtype=float)]) for f in (compiled, diffuse)))
    assert len(traces) == 2


def test_a_replay_keeps_few_of_its_steps(short_kernels):
    compiled, u = fw.jit(diffuse), normal(20, 150)
    tracemalloc.start()
    compiled(u, 200)
    before = tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    compiled(u, 200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - before < 8 * u.nbytes


def test_an_error_late_in_a_loop_leaves_numpys_writes(short_kernels):
    def walk(x, at):
        for _ in range(9):
            x += x[at]
            at = at + 1

    compiled = fw.jit(walk)
    for first in (0, 0, 195):
        at = np.full(200, first)
        assert_same(*(outcome(f, (normal(200), at)) for f in (compiled, walk)))


def test_a_loop_over_elements_is_left_to_numpy(compiles):
    def running(x):
        for k in range(1, len(x)):
            x[k] += x[k - 1]

    agree(running, normal(500), replays=False, calls=1)
    assert not compiles


def test_long_loops_of_small_steps_are_left_to_numpy(monkeypatch, compiles):
    def over_rows(x):
        for row in range(1, len(x)):
            x[row] += 0.5 * x[row - 1]

    def endless(x):
        for _ in range(3000):
            x *= 0.999

    monkeypatch.setattr(pace, "_BYTES_FOR_A_STEP", 1_000_000)
    monkeypatch.setattr(pace, "_MOST_REPLAYED_STEPS", 2000)
    for function in (over_rows, endless):
        agree(function, normal(400, 150), strict=False)
    assert not compiles


def test_each_way_of_a_branch_is_traced_once(traces):
    def clipped(x, total):
        if not np.isfinite(x).all():
            raise ArithmeticError
        total += x
        unit, length = x * 2, np.linalg.norm(x)
        return (unit / length if length > 1 else unit), total.sum()

    compiled = fw.jit(clipped)
    for scale in (1, 0.01, 2, 0.02, 0.03, 3):
        assert_same(*(outcome(f, (normal(9) * scale, normal(9))) for f in (compiled, clipped)))
    assert len(traces) == 2
    with pytest.raises(ArithmeticError):
        compiled(normal(9) * np.inf, normal(9))


def test_a_loop_until_convergence():
    def root(x):
        guess = x.copy()
        while abs(guess * guess - x).max() > 1e-3:
            guess += (x / guess - guess) / 2
        return guess

    compiled = fw.jit(root)
    for largest in (1, 1.1, 1, 900, 1.1, 2):
        x = np.linspace(1, largest, 9)
        assert_same(compiled(x), root(x))
