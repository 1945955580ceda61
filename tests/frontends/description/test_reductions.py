import numpy as np
import pytest

from tests.support.describing import Writer, interpreted

f32, i32 = np.float32, np.int32
X = (np.arange(24, dtype=f32).reshape(2, 3, 4) * 7 % 5) - 1


@pytest.mark.parametrize(
    ("name", "function"),
    [("ReduceSum", np.sum), ("ReduceProd", np.prod), ("ReduceMax", np.max), ("ReduceMin", np.min)],
)
def test_reductions(expect, name, function):
    expect(function(X, 0), name, X, axis=0)
    expect(function(X, (0, 2), keepdims=True), name, X, [-1, 0], keep_dims=True)
    expect(function(X).reshape(1), name, X, axis=[])


@pytest.mark.parametrize("expect", ["static"], indirect=True)
def test_skip_mode_copies(expect):
    expect(X, "ReduceSum", X, [0, 1, 2], skip_mode=True)
    expect(X.sum(1), "ReduceSum", X, [1], skip_mode=True)


def test_halves_are_summed_in_float32(expect):
    expect(np.float16([40000]), "ReduceSum", np.ones(40000, np.float16), axis=[0])


def test_truth_reductions(expect):
    expect((X > 2).any(1), "ReduceAny", X > 2, axis=1)
    expect((X > -1).all(2), "ReduceAll", X > -1, axis=2)
    expect(f32([1]), "ElemAny", X > 2, dst_type="float32")
    expect(f32([0]), "ElemAny", f32([-1, 0]))
    expect(f32([0]), "ElemAll", X)
    expect(f32([1]), "ElemAll", X + 0.5)


def test_the_first_extreme_wins_and_nan_beats_all(expect):
    x = f32([[1, 3, 3, 1], [2, np.nan, 9, np.nan], [-np.inf] * 4])
    expect(i32([1, 1, 0]), "Argmax", x, axis=-1)
    expect(x.argmin(0).astype(i32), "Argmin", x, axis=0)


def test_scans(expect):
    x = f32([[1, 2, 3], [4, 5, 6]])
    expect(x.cumsum(0), "CumSum", x)
    expect(f32([[5, 3, 0], [11, 6, 0]]), "CumSum", x, [1], exclusive=True, reverse=True)
    expect(f32([[1, 1, 2], [1, 4, 20]]), "CumProd", x, axis=-1, exclusive=True)


def test_noise_is_normal_and_each_draw_is_independent(build):
    def draws(build, seed):
        d = Writer()
        noise = [d.op("StandardNormal", shape=[100, 400], dtype="float32", seed=seed) for _ in "ab"]
        return [x.ravel() for x in build(d.finish(*noise))()]

    a, b = draws(build, 1)
    assert abs(a.mean()) < 0.02 and abs(a.std() - 1) < 0.02 and abs((a**4).mean() - 3) < 0.15
    for other in (b, np.roll(a, 1), draws(interpreted, 2)[0]):
        assert abs(np.corrcoef(a, other)[0, 1]) < 0.02
