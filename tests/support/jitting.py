"""Compares a compiled function with the plain one: values, types, layout, writes and aliasing."""

import copy

import numpy as np

import fusewright as fw
from fusewright.frontends.numpy.trees import leaves


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic | float):
        got, expected = np.asanyarray(got), np.asanyarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "fc":
            tolerance = {2: 4e-3, 4: 2e-5}.get(expected.dtype.itemsize, 1e-11)
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, tolerance, tolerance * float(scale))
        else:
            np.testing.assert_array_equal(got, expected)
    else:
        assert got == expected


def outcome(function, args):
    """The result or the error's type, the arguments afterwards, and what aliases what."""
    try:
        with np.errstate(all="ignore"):
            result = function(*args)
    except (IndexError, ValueError, OverflowError, TypeError, ZeroDivisionError) as error:
        result = type(error)
    arrays = [x for x in leaves((result, args)) if isinstance(x, np.ndarray)]
    aliases = [(a is b, np.shares_memory(a, b)) for a in arrays for b in arrays]
    return result, args, aliases, [a.flags.writeable for a in arrays]


def is_whole(compiled):
    """Whether some call has been read from its start to its end."""
    return any(plan.graph_break is None for plan in compiled.site.plans)


def agree(function, *args, make=None, strict=True, whole=None, calls=2):
    """`make` gives fresh arguments where a copy would lose their strides or their overlap."""
    make = make or (lambda: copy.deepcopy(args))
    compiled = fw.jit(function, strict=strict)
    for _ in range(calls):
        expected = outcome(function, make())
        assert_same(outcome(compiled, make()), expected)
    if strict if whole is None else whole:
        assert is_whole(compiled) or isinstance(expected[0], type), str(
            fw.explain(compiled, *make())
        )[:600]
    return compiled
