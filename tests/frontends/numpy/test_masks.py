"""What is read under a boolean mask, and written back under it."""

import numpy as np
import pytest

import fusewright as fw
from tests.support.jitting import agree, assert_same, normal


def piecewise(x):
    out, low = np.empty_like(x), x <= 0.5
    out[low] = x[low] / 12.92
    out[~low] = np.where(x[~low] > 1, np.log(x[~low]), x[~low].astype(np.int8))
    return out


def in_place(x):
    x[x > 0] += x.mean()
    x[x < 0] **= 2


def swapped(x):
    y, mask = x * 2, x > 0
    x[mask], y[mask] = y[mask], x[mask]
    return y


def whole_rows(x):
    x[x[..., 0] > 0] *= np.array([1, 2, 3], x.dtype)
    x[x[..., 1] > 1] = [7, 8, 9]


@pytest.mark.parametrize("function", [piecewise, in_place, swapped, whole_rows])
def test_it_compiles(function):
    agree(function, normal(4, 5, 3))
    agree(function, make=lambda: [normal(3, 5, 4).T])


def test_a_threshold_that_changes():
    def halve_above(x, limit):
        x[x > limit] = x[x > limit] / 2
        return x

    def pinned(x, limit):
        return halve_above(x, float(limit))

    for function in (halve_above, pinned):
        compiled = fw.jit(function, strict=True)
        for limit in (0.5, 0.25, -1.0):
            assert_same(compiled(normal(9), limit), function(normal(9), limit))


def outlives_its_source(x):
    mask = x > 0
    picked = x[mask]
    alias = np.asarray(picked)
    x[...], mask[0] = 0, True
    picked += 1
    return picked, alias, len(picked)


def under_another_mask(x):
    x[x[::-1] > 0] = x[x > 0]


def with_a_short_operand(x):
    return x[x > 0] * np.arange((x > 0).sum()), x[x > 0] + x[::-1][x[::-1] > 0]


def with_a_long_operand(x):
    x[x > 0] += x


def of_other_lengths(x):
    x[x[:2] > 0] += 1


def of_none(x):
    x[x > 99] = x[x > 99] * 2
    return x[x > 99].max()


@pytest.mark.parametrize(
    "function",
    [
        *(outlives_its_source, under_another_mask, with_a_short_operand),
        *(with_a_long_operand, of_other_lengths, of_none),
    ],
)
def test_any_other_use_is_numpys(function):
    agree(function, normal(4, 5), strict=False)


def test_the_line_that_selects_is_named():
    def total(x):
        picked = x[x > 0] * 2
        return picked.sum()

    assert "picked = x[x > 0] * 2" in fw.explain(total, normal(5)).split("\n\n")[0]
    with pytest.raises(fw.FusewrightError, match="boolean mask"):
        fw.describe(lambda x: x[x > 0], normal(5))


@pytest.mark.parametrize(
    ("mask", "argument"),
    [
        (lambda x: x, np.ones((0, 4), bool)),
        (lambda x: x > 1, np.ones((0, 4))),
        (lambda x: (x > 1)[:0], np.ones((3, 4))),
        (lambda x: x[x[:, 0] > 5] > 1, np.ones((3, 4))),
    ],
)
def test_an_empty_mask_indexes_an_array_that_is_not_traced(mask, argument):
    agree(lambda x: np.frombuffer(b"").reshape(0, 4)[mask(x)], argument, strict=False)
