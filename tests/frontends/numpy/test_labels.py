"""pandas and xarray objects compile element by element, and keep their labels."""

import subprocess
import sys

import numpy as np
import pytest

import fusewright as fw
from tests.support.jitting import is_whole, normal

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")


def margin(price, cost):
    return np.log(price / cost) * (price - cost) / (1 + cost**2), (price > cost) & ~(cost > 2)


def series(seed, dtype=float, **labels):
    return pd.Series(abs(normal(6, dtype=dtype, seed=seed)) + 1, **labels)


def frame(seed):
    return pd.DataFrame(abs(normal(4, 3, dtype=float, seed=seed)) + 1, [*"abcd"], [*"xyz"])


def data_array(seed, name="t", times=(1, 2, 3)):
    values = abs(normal(4, 3, dtype=float, seed=seed)) + 1
    return xr.DataArray(values, {"time": list(times), "height": 2.0}, ("place", "time"), name)


def assert_alike(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, xr.DataArray):
        xr.testing.assert_allclose(got, expected)
        xr.testing.assert_identical(got.copy(data=expected.data), expected)
        assert got.dtype == expected.dtype
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(got, expected)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(got, expected)
    else:
        assert got == pytest.approx(expected)


SAME_LABELS = [
    (series(0, name="a"), series(1, name="a")),
    (series(0, name="a", index=[*"abcdef"]), series(1, name="b", index=[*"abcdef"])),
    (series(0, np.float32), series(1, np.float32)),
    (frame(0), frame(1)),
    (data_array(0), data_array(1)),
    (data_array(0), data_array(1, "u")),
]


@pytest.mark.parametrize("args", SAME_LABELS)
def test_identical_labels(args):
    compiled = fw.jit(margin, strict=True)
    for _ in range(2):
        assert_alike(compiled(*args), margin(*args))
    assert is_whole(compiled)


def test_the_library_does_all_else():
    def spread(a, b):
        return (a - b) * 2 + 1

    noted = series(1)
    noted.attrs["unit"] = "m"
    others = [
        (series(0), series(1, index=range(2, 8))),
        (series(0), series(1).astype("Float64")),
        (series(0), noted),
        (series(0), series(1)[::-1]),
        (frame(0), frame(1).astype({"x": int})),
        (frame(0), frame(1).T),
        (frame(0), frame(1).iloc[0]),
        (data_array(0), data_array(1, times=(2, 3, 4))),
        (data_array(0), data_array(1).T),
        (data_array(0), data_array(1).assign_attrs(unit="m")),
    ]
    compiled = fw.jit(spread)
    for args in (*SAME_LABELS, *others):
        assert_alike(compiled(*args), spread(*args))


def test_columns_methods_and_writes():
    def function(table):
        ratio = table["x"] / table["y"] + 1
        table["w"] = ratio * 2 - table["z"]
        ratio += 1
        return ratio, (ratio * table["w"]).sum(), (table * 2 + 1).mean(), len(table)

    compiled = fw.jit(function)
    for seed in range(3):
        ours, theirs = frame(seed), frame(seed)
        assert_alike((compiled(ours), ours), (function(theirs), theirs))


def test_neither_library_is_imported():
    program = "import sys, numpy, fusewright; fusewright.jit(lambda x, o: x + len(o))"
    program += "(numpy.ones(3), 'a'); assert not {'pandas', 'xarray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
