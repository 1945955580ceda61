"""Each of NumPy's functions that has a rule. `agree` is strict, so none may fall back."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusewright as fw
from fusewright.frontends.numpy.rules.formulas import SCIPY
from tests.support.jitting import agree, assert_same, integers, normal

UFUNCS = sorted(
    {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature} - {np.isnat},
    key=str,
)
EDGES = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-40, 1e-310, 7e4, -11.25, np.inf, -np.inf, np.nan]


def operands(dtype):
    if np.dtype(dtype).kind == "f":
        values = np.array(EDGES)
    else:
        values = np.array([0, 1, -1, 2, 3, -7, 12, 55, 89, 100, -128, 127])
    with np.errstate(over="ignore"):
        return [grid.ravel().astype(dtype) for grid in np.meshgrid(values, values)]


@pytest.mark.parametrize("dtype", ["?", "b", "H", "q", "e", "f", "d"])
def test_every_ufunc_at_its_edges(dtype):
    a, b = operands(dtype)
    second = {np.ldexp: np.arange(len(a), dtype=np.int32) * 13 - 1200}
    if dtype in "bq":
        second[np.power] = b & 15
    usable, expected = [], []
    for ufunc in UFUNCS:
        inputs = (a, second.get(ufunc, b))[: ufunc.nin]
        try:
            with np.errstate(all="ignore"):
                expected.append(ufunc(*inputs))
        except TypeError:
            continue
        usable.append((ufunc, inputs))
    results = fw.jit(lambda calls: [f(*inputs) for f, inputs in calls], strict=True)(usable)
    for (ufunc, _), got, wanted in zip(usable, results, expected, strict=True):
        got, wanted = (x if ufunc.nout > 1 else (x,) for x in (got, wanted))
        for x, y in zip(got, wanted, strict=True):
            assert x.dtype == y.dtype, ufunc
            if ufunc is np.reciprocal and y.dtype.kind != "f":  # of 0, it depends on the processor
                x, y = x[a != 0], y[a != 0]
            tolerance = 8 * np.finfo(y.dtype).eps if y.dtype.kind == "f" else 0
            tiny = 2 * np.finfo(y.dtype).smallest_subnormal if y.dtype.kind == "f" else 0
            np.testing.assert_allclose(1 * x, 1 * y, tolerance, tiny, err_msg=str(ufunc))


def test_scipy_functions():
    special = pytest.importorskip("scipy.special")
    functions = [getattr(special, name) for name in SCIPY]
    x = np.linspace(0.01, 0.99, 50)
    agree(lambda a, b: [f(*(a, b)[: f.nin]) for f in functions], x, x[::-1].copy())


SLIDING = list(itertools.product((np.convolve, np.correlate), (3, 4), ("valid", "same", "full")))
CASES = [
    lambda x: (x.sum(), x.sum(1), np.sum(x, (0, 2), keepdims=True), x.sum(-1, dtype=np.float64)),
    lambda x: (x.prod(2), np.add.reduce(x), np.maximum.reduce(x, 1), x.min(initial=-0.5)),
    lambda x: (x.sum(1, where=x > 0), x.max(0, where=x < 0, initial=-9), x.mean(2, where=x < 2)),
    lambda x: ((x > 0).sum(1), (x > 0).mean(), (x > 1).any(0), np.all(x, 2), (x > 0).cumsum(1)),
    lambda x: (x.var(), x.std(1, ddof=1), np.var(x, (0, 1), keepdims=True), np.ptp(x, 0)),
    lambda x: (x.argmax(), x.argmin(1), np.argmax(x.T, keepdims=True), np.count_nonzero(x, 1)),
    lambda x: (x.cumsum(), np.cumprod(x, 0), np.maximum.accumulate(x, 2), x.T.cumsum(1)),
    lambda x: [f(np.log(x), 1) for f in (np.nansum, np.nanmean, np.nanmax, np.nanmin, np.nanstd)],
    lambda x: (np.average(x, 1, x[0, :, 0] ** 2), np.average(x, weights=x * x), x[0].trace()),
    lambda x: [np.linalg.norm(x, order, 1) for order in (None, 1, 2, np.inf)],
    lambda x: (np.where(x > 0, x, 0), np.where(x, 1, 2.5), x.clip(-1, 1), np.clip(x, None, x[0])),
    lambda x: (x.round(2), np.round(x), np.nan_to_num(np.log(x)), np.isclose(x, 1, atol=0.5)),
    lambda x: (np.sinc(x), np.select([x < 0, x > 1], [x, 2 * x], 5), divmod(x, 0.5), +x, -abs(x)),
    lambda x: (x.astype(np.float16), (x * 9).astype(np.int8), x.astype(x.dtype, copy=False)),
    lambda x: (x.reshape(-1), x.reshape(20, 3), x.T.reshape(4, 15), x.reshape(6, 10, order="F")),
    lambda x: (x.ravel(), x.T.ravel(), x.flatten(), x[:, :, ::2].reshape(12, 3), x[::2].ravel()),
    lambda x: (x.transpose(1, 0, 2), x.swapaxes(0, 2), np.moveaxis(x, 0, -1), np.flip(x, 1)),
    lambda x: (np.expand_dims(x, (0, 2)), x[:1].squeeze(), np.atleast_2d(x[0, 0]), x.real),
    lambda x: (np.broadcast_to(x[0], (2, 4, 5)), x.diagonal(1, 1, 2), np.split(x, 2, 1)),
    lambda x: (sliding_window_view(x, 3, 2).sum(-1), np.array_split(x, [1, 3], 2)),
    lambda x: (x[1], x[-1, 2, 3], x[..., None, 1:], x[::-1, 1:9, -2::-3], x[0, 0, 0, ...]),
    lambda x: (x[[2, 0]], x[:, [1, -1], [0, 4]], x[[0, 1], :, [[1], [2]]], x[1, :, [0, 2]]),
    lambda x: (x[x[:, 0, 0].argmax(), 1, 1], x.take([1, 59]), np.take(x, x.argmax(0), 2)),
    lambda x: (np.logaddexp.reduce(x, 2), np.fmax.reduce(x, None), np.subtract.reduce(x, 1)),
    lambda x: (np.logical_xor.reduce(x > 0), np.bitwise_or.reduce(abs(x * 9).astype("u1"), (0, 2))),
    lambda x: (np.diag(x[0]), np.diag(x[0, 0]), np.fill_diagonal(x[1], 9), np.eye(5)[x.argmax(2)]),
    lambda x: (np.gradient(x, 0.5), np.gradient(x[0, 0]), np.polyval([1, 2.5, 3], x)),
    lambda x: np.take_along_axis(x, x.argmax(1, keepdims=True), 1),
    lambda x: (np.concatenate([x, x[:1] > 0]), np.stack([x, -x], -1), np.append(x, [1, 2])),
    lambda x: [f([x[0], x[1]]) for f in (np.hstack, np.vstack, np.dstack, np.column_stack)],
    lambda x: [np.pad(x, (1, 2), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
    lambda x: (
        np.pad(x, 1, constant_values=2),
        np.pad(x[0], [(0, 1), (2, 0)], constant_values=(1, 2)),
    ),
    lambda x: (np.roll(x, 7), np.roll(x, (1, -2), (0, 2)), np.roll(x, 4, 1), np.roll(x, -13, 2)),
    lambda x: (np.diff(x), np.diff(x, 2, 1), np.diff(x > 0, axis=0), np.diff(x, prepend=0)),
    lambda x: (np.tile(x, (2, 1)), x.repeat(2, 1), np.meshgrid(x[0, 0], x[:, 0, 0]), np.triu(x, 1)),
    lambda x: (
        np.zeros_like(x),
        np.ones_like(x, int),
        np.full_like(x, 2.5),
        np.full((2, 3), x.max()),
    ),
    lambda x: (np.asarray(x), np.array(x), np.ascontiguousarray(x.T), np.array([x.max(), 1.0])),
    lambda x: (x.ravel() * np.arange(60), np.arange(90, 30, -1) + x.ravel(), x * [1, 2, 3, 4, 5]),
    lambda x: (
        x @ x[0].T,
        x[0, 0] @ x[0].T,
        x @ x[0, 0],
        x[:1] @ x.swapaxes(1, 2),
        (x > 0) @ (x[0].T > 1),
    ),
    lambda x: (np.dot(x, x[0].T), x[0, 0].dot(x[1, 1]), np.inner(x, x), np.vdot(x, x)),
    lambda x: (
        np.outer(x[0], x[1, 0]),
        np.tensordot(x, x, ([0, 2], [0, 2])),
        np.cross(x.T, x.T[::-1]),
    ),
    lambda x: (
        np.einsum("bij,bkj->bik", x, x),
        np.einsum("...j,...j", x, x[:1]),
        np.einsum("ijk->kji", x),
    ),
    lambda x: (
        np.einsum("ii", x[0, :, :4]),
        np.einsum("ij,kj,kl->il", x[0], x[1], x[2]),
        np.einsum("ijk->j", x),
    ),
    lambda x: (
        np.subtract.outer(x[0, 0], x[:, 0]),
        np.add(x, 1, dtype=np.float64),
        x.shape,
        len(x),
    ),
    lambda x: (x.take([-3, 99], mode="clip"), x.take([-70, 9], 1, mode="wrap"), np.rot90(x, 3)),
    lambda x: [np.nanvar(np.log(x), ddof=1), np.nancumsum(np.log(x)), np.nanargmax(np.log(x))],
    lambda x: (np.linalg.norm(x, 3, 1), np.mean([x, x * x], 0), np.fix(x), np.asfortranarray(x)),
    lambda x: (np.put_along_axis(x, x.argmax(1)[:, None], 0, 1), np.fill_diagonal(x[0], x[1, 0])),
    lambda x: (np.subtract.at(x, [0, 0], 1), np.modf(x[0], out=(x[1], x[2]))),
    lambda x: (x.sum(1, out=np.zeros((3, 5))), np.einsum("ijk,ijk->jk", x, x, out=x[0])),
    lambda x: [f(x[0].ravel(), x[1, 0, :n], mode) for f, n, mode in SLIDING],
    lambda x: (np.convolve([1, 2], x[0, 0]), np.take_along_axis(x[:1], x.argmax(1)[:, None], 1)),
    lambda x: [np.pad(x[:1, :2], 3, mode) for mode in ("wrap", "reflect", "symmetric")],
]


def label(case):
    return f"line{case.__code__.co_firstlineno}"


@pytest.mark.parametrize("case", CASES, ids=label)
def test_function(case):
    agree(case, normal(3, 4, 5))


@pytest.mark.parametrize("case", CASES[::3], ids=label)
def test_function_of_a_strided_array(case):
    agree(case, make=lambda: [normal(5, 8, 4).T[:3, ::-2]])


@pytest.mark.skipif(not hasattr(np, "trapezoid"), reason="new in NumPy 2")
def test_trapezoid():
    def areas(y):
        return np.trapezoid(y, dx=0.5), np.trapezoid(y, y[0, :, 0], axis=1), np.trapezoid(y, y * y)

    agree(areas, normal(3, 4, 5))


def test_an_infinite_tap_does_not_meet_the_padding():
    agree(np.convolve, np.arange(1.0, 6), np.array([1, np.inf]), strict=False)


def test_python_scalars_are_weak_and_numpy_scalars_promote_as_numpy_has_it():
    def mix(single, small):
        return (
            (
                single * 0.1,
                single == 0.3,
                small + 200,
                small / 2,
                small * 1.5,
                2**small,
                small > -1,
            ),
            (single * np.float64(2), single / single.sum(dtype=float), single.sum() * 2.0),
        )

    agree(lambda x: x.clip(3, 300), integers(0, 7, 9, dtype=np.uint8))
    agree(mix, np.float32([0.3, 1.1, 2]), integers(0, 7, 9, dtype=np.uint8))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x + x[:, :2],
        lambda x: x.sum(2),
        lambda x: x[3],
        lambda x: x[[0, 3]],
        lambda x: x ** (x - 5),
        lambda x: x**-1,
        lambda x: np.add(x, 0.5, out=x),
        lambda x: x.reshape(5, -1),
        lambda x: x[:0].max(),
        lambda x: -(x > 0),
        lambda x: x @ x,
        lambda x: x.sum([0, 1]),
        lambda x: np.add.accumulate(x, None),
        lambda x: np.clip(x, 1),
        lambda x: np.clip(x, 1, 2, min=0),
        lambda x: x.clip(a_min=1),
        lambda x: np.array([x.sum() * np.nan], int),
        lambda x: np.array([[x.sum() + 1e30], [x[0, 0]]], int),
    ],
    ids=label,
)
def test_errors_are_numpys(wrong):
    agree(wrong, integers(0, 5, 3, 4))


def test_float16_is_rounded_after_every_step():
    def steps(h):
        return h / 3 * 3 == h, np.isinf(h * 3000 / 3000), h + 0.01 - h == 0, h.round(1) == h

    agree(steps, normal(99, dtype=np.float16) * 30)


def test_integers_that_no_common_type_holds():
    def compare(signed, unsigned):
        return signed < unsigned, unsigned == signed, unsigned > -1, np.where(signed, unsigned, -1)

    agree(compare, np.int64([-1, 2**53 + 1, 0, 2**63 - 1]), np.uint64([2**64 - 1, 2**53, 0, 2**63]))


def test_a_row_at_a_computed_index_is_a_view():
    def clear(x):
        row = x[x[:, 0].argmax()]
        x[:, row > 0] = 0
        return row, row + 1

    agree(clear, normal(4, 5), whole=False)


def test_empty_arrays():
    agree(lambda x: (x.sum(0), x * 2, np.zeros(x.shape), x.T @ x), normal(0, 3), whole=False)
    agree(lambda x: (x[2:2].sum(0), np.diff(x[:1], axis=0)), normal(4, 3), whole=False)


def test_picks_and_einsum_are_laid_out_as_numpys():
    def layouts(f, c, k):
        picks = c[:, [0, 2]], f[[1, 0]], c[..., k], c[k.T, k.T, 0], f[:, k, ::2], f[k, :, k]
        return *picks, np.einsum("ijk,ijk->ij", f, f), np.einsum("ijk,ijl->lk", c, c)

    args = normal(5, 4, 3).T, normal(3, 4, 5), integers(0, 3, 2, 3)
    assert_same(
        [x.strides for x in agree(layouts, *args)(*args)], [x.strides for x in layouts(*args)]
    )


def test_results_are_laid_out_as_numpys():
    def layouts(f, c):
        joined = np.concatenate([f, f], 1)
        return f * 2, f + c, f.sum(1), f.copy(), np.copy(f), np.zeros_like(f), joined, np.pad(f, 1)

    args = normal(5, 4, 3).T, normal(3, 4, 5)
    assert_same(
        [x.strides for x in agree(layouts, *args)(*args)], [x.strides for x in layouts(*args)]
    )
