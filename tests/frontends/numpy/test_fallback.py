"""What has no rule runs in NumPy, between kernels."""

import hashlib

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.numpy import dispatch
from fusewright.frontends.numpy.trace import RULES
from tests.support.jitting import agree, assert_same, normal


def with_a_sort(x):
    shifted = np.exp(x) + 1
    ordered = np.sort(shifted)
    return ordered * 2 - shifted


def under_a_mask(x):
    return np.diff((x * 2)[x > 0]).sum() + 1


def with_a_library(x):
    ndimage = pytest.importorskip("scipy.ndimage")
    return ndimage.uniform_filter1d(x * 2, 3) + 1, hashlib.md5(x + 0).hexdigest()


def with_a_method_that_writes(x):
    y = x * 2
    head = y[:4]
    y.sort()
    head += 1
    x.flat[0] = 5
    return y, x + 1


def with_a_view_as_bits(x):
    y = x + 1
    bits = y.view(np.uint32)
    bits &= 0xFFFF0000
    return y * 2


def with_complex_numbers(x):
    return np.fft.ifft(np.fft.fft(x + 1) * 2).real.astype(np.float32) - 1


def with_a_python_number(x):
    return x / float(x.max()), x[: int((x > 0).sum())], x.tolist()[:2]


@pytest.mark.parametrize("function", [f for name, f in globals().items() if name[:5] == "with_"])
def test_the_result_is_right_and_strict_raises(function):
    agree(function, (normal(12) * 8).round(), strict=False)
    with pytest.raises(fw.FusewrightError, match=r"test_fallback.py:\d+: cannot compile"):
        fw.jit(function, strict=True)(normal(12))


def test_the_parts_around_it_fuse_and_are_reused(compiles):
    agree(with_a_sort, normal(12), strict=False, calls=4)
    assert len(compiles) == 2


def test_masks_of_any_length_share_kernels(compiles):
    compiled = fw.jit(under_a_mask)
    for seed in range(20):
        x = normal(50, dtype=float, seed=seed)
        assert_same(compiled(x), under_a_mask(x))
    assert len(compiles) <= 3


def test_explain_names_the_line_and_changes_nothing():
    x = normal(12)
    summary = fw.explain(fw.jit(with_a_sort), x).split("\n\n")[0]
    assert "sort is not compiled" in summary
    assert "ordered = np.sort(shifted)" in summary
    assert summary.count("1 kernel") == 2
    assert "skip the Python" in fw.explain(lambda a: a.__iadd__(1), x)
    assert_same(x, normal(12))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("subclass", [lambda a: np.ma.masked_less(a, 0), np.matrix])
def test_subclasses(subclass):
    def function(special, plain):
        return special * (plain + 1), (plain * 2) * special, special.sum()

    args = subclass(normal(3, 3)), normal(3, 3, seed=1)
    got, expected = fw.jit(function)(*args), function(*args)
    assert [repr(x) for x in got] == [repr(x) for x in expected]
    assert "subclass of ndarray" in fw.explain(fw.jit(function), *args)
    with pytest.raises(fw.FusewrightError, match="subclass"):
        fw.jit(function, strict=True)(*args)


def test_python_serves_values_that_would_be_read_again_and_again(monkeypatch, readings):
    monkeypatch.setattr(dispatch, "_MOST_PLANS", 4)
    compiled = fw.jit(lambda x, name: x * len(name.strip()))
    for k in range(9):
        assert_same(compiled(normal(12), "a" * k), normal(12) * k)
    assert len(readings) == 4


def test_the_base_of_a_view():
    agree(lambda x: x[::2].base is x, normal(4), strict=False)


def test_work_on_constants_is_no_fallback():
    agree(lambda x: x * np.sort([3.0, 1, 2, 0]) * np.hanning(4), normal(4))


def test_a_fault_in_a_rule_leaves_the_call_to_numpy(monkeypatch):
    monkeypatch.setitem(RULES, np.exp, divmod)
    agree(lambda x: np.exp(np.sort(x)) + 1, normal(5), strict=False)
    assert "exp is not compiled for these arguments" in fw.explain(lambda x: np.exp(x), normal(5))


def test_an_empty_slice_of_a_constant_is_writable():
    agree(lambda x: np.ones(x.shape)[1:], normal(1), strict=False)


def test_a_fault_in_the_hooks_leaves_the_call_to_python(monkeypatch):
    monkeypatch.setattr(dispatch.hooks, "hooked", lambda *_: {}["lost"])
    with pytest.warns(UserWarning, match="KeyError: 'lost'"):
        agree(with_a_sort, normal(12), strict=False)


def test_an_unknown_version_of_python(monkeypatch, readings):
    monkeypatch.setattr(dispatch, "IS_KNOWN_VERSION", False)
    with pytest.warns(UserWarning, match="run uncompiled"):
        agree(with_a_sort, normal(12), strict=False)
    with pytest.raises(fw.FusewrightError, match="CPython"):
        fw.jit(with_a_sort, strict=True)
    assert not readings
