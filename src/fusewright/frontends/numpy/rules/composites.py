"""Functions that are a few lines of NumPy over others that have rules."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusewright.frontends.numpy.rules.common import axes_of, require, rule
from fusewright.frontends.numpy.rules.creation import count, eye
from fusewright.frontends.numpy.rules.views import along
from fusewright.frontends.numpy.scalars import is_host_number
from fusewright.frontends.numpy.trace import Trace

_FOLDED = (
    *(np.fmax, np.fmin, np.logaddexp, np.logaddexp2, np.hypot, np.gcd, np.lcm),
    *(np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)


def _reduce_by_halves(
    ufunc: Any, trace: Trace, a: Any, axis: Any = 0, *, keepdims: Any = False
) -> Any:
    """For a commutative ufunc that is none of the graph's reducers."""
    a = trace.lazy(a)
    axes = axes_of(axis, a.ndim)
    require(axes, "no axis")
    a = a.astype(ufunc.reduce(np.ones(2, a.dtype)).dtype)
    if ufunc.identity is not None and all(a.shape[k] == 1 for k in axes):
        a = ufunc(ufunc.reduce(np.ones(0, a.dtype)), a)  # which may drop a sign
    for k in axes:
        while (length := operator.index(a.shape[k])) > 1:
            half = length // 2
            joined = ufunc(a[along(k, slice(half))], a[along(k, slice(half, 2 * half))])
            a = np.concatenate([joined, a[along(k, slice(-1, None))]], k) if length % 2 else joined
    return (
        a if keepdims else a[tuple(0 if k in axes else slice(None) for k in range(a.ndim))].copy()
    )


for _ufunc in _FOLDED:
    rule(_ufunc.reduce)(functools.partial(_reduce_by_halves, _ufunc))


@rule(np.subtract.reduce)
def subtract_all(trace: Trace, a: Any, axis: Any = 0, *, keepdims: Any = False) -> Any:
    (k,) = axes_of(operator.index(axis), a.ndim)
    rest = a[along(k, slice(1, None))].sum(k, a.dtype, keepdims=keepdims)
    return a[along(k, slice(1) if keepdims else 0)] - rest


@rule(np.diag)
def diagonal(trace: Trace, v: Any, k: Any = 0) -> Any:
    if v.ndim == 2:
        return v.diagonal(k)
    require(v.ndim == 1 and k == 0, "this diagonal")
    return np.where(eye(trace, len(v), dtype=bool), v, np.zeros_like(v))


@rule(np.fill_diagonal)
def fill_diagonal(trace: Trace, a: Any, val: Any) -> None:
    require(a.ndim == 2, "this diagonal")
    if is_host_number(val):
        a[eye(trace, a.shape[0], a.shape[1], dtype=bool)] = val
        return
    a, values = trace.lazy(a), trace.lazy(val).flatten()
    along_both = count(trace, min(a.shape))
    a[along_both, along_both] = np.take(values, along_both, mode="wrap")


@rule(np.gradient)
def gradient(trace: Trace, f: Any, *spacings: Any, axis: Any = None) -> Any:
    axes = axes_of(axis, f.ndim)
    steps = spacings * len(axes) if len(spacings) == 1 else spacings or (1.0,) * len(axes)
    require(all(map(is_host_number, steps)) and f.dtype != bool, "this spacing")
    f, slopes = f if f.dtype.kind == "f" else f.astype(float), []
    for k, step in zip(axes, steps, strict=True):
        require(trace.sizes.at_most(3, f._shape[k]), "so short an axis")
        slope, part = np.empty_like(f), functools.partial(along, k)
        slope[part(slice(1, -1))] = (f[part(slice(2, None))] - f[part(slice(-2))]) / (2.0 * step)
        slope[part(0)] = (f[part(1)] - f[part(0)]) / step
        slope[part(-1)] = (f[part(-1)] - f[part(-2)]) / step
        slopes.append(slope)
    sequence: Any = type(np.gradient(np.ones((2, 2))))  # a list before NumPy 2
    return slopes[0] if len(slopes) == 1 else sequence(slopes)


def trapezoid(trace: Trace, y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = trace.lazy(y)
    (k,) = axes_of(operator.index(axis), y.ndim)
    if x is not None:
        x = trace.lazy(x)
        dx = np.diff(x)[(..., *[None] * (y.ndim - k - 1))] if x.ndim == 1 else np.diff(x, axis=axis)
    return (dx * (y[along(k, slice(1, None))] + y[along(k, slice(-1))]) / 2.0).sum(axis)


if hasattr(np, "trapezoid"):
    rule(np.trapezoid)(trapezoid)


@rule(np.convolve)
def convolve(trace: Trace, a: Any, v: Any, mode: Any = "full") -> Any:
    a, v = trace.lazy(a), trace.lazy(v)
    require(a.ndim == v.ndim == 1, "this rank")
    if not trace.sizes.at_most(v._shape[0], a._shape[0]):
        a, v = v, a
    return correlate(trace, a, v[::-1], mode)


@rule(np.correlate)
def correlate(trace: Trace, a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = trace.lazy(a), trace.lazy(v)
    taps = len(v)
    require(a.ndim == v.ndim == 1, "this rank")
    require(trace.sizes.at_most(taps, a._shape[0]), "a shorter first operand")
    require(mode in ("valid", "same", "full"), "this mode")
    if mode == "valid":
        return sliding_window_view(a, taps) @ v
    # NumPy multiplies no tap with the zeros beyond the ends, which would make NaN of an infinity.
    trace.refuse_if(trace.read(~np.isfinite(v)))
    widths = (taps // 2, (taps - 1) // 2) if mode == "same" else taps - 1
    return sliding_window_view(np.pad(a, widths), taps) @ v


@rule(np.corrcoef)
def correlation(trace: Trace, x: Any, y: Any = None, rowvar: Any = True) -> Any:
    products = covariance(trace, x, y, rowvar)
    require(products.ndim, "a single variable")
    deviations = np.sqrt(products.diagonal())
    return np.clip(products / deviations[:, None] / deviations[None, :], -1, 1)


@rule(np.cov)
def covariance(
    trace: Trace, m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None
) -> Any:
    tables = [trace.lazy(x) for x in (m, y) if x is not None]
    require(all(x.ndim in (1, 2) for x in tables) and type(ddof) in (int, type(None)), "this case")
    require(all(trace.sizes.at_most(2, n) for x in tables for n in x._shape), "so small a matrix")
    parts = [np.atleast_2d(x if rowvar else x.T).astype(float) for x in tables]
    rows = parts[0] if y is None else np.vstack(parts)
    freedom = rows.shape[1] - (int(not bias) if ddof is None else ddof)
    require(freedom > 0, "so few observations")
    centred = rows - rows.mean(1, keepdims=True)
    return (np.dot(centred, centred.T) * (1 / freedom)).squeeze()


@rule(np.polyval)
def polynomial(trace: Trace, p: Any, x: Any) -> Any:
    x = trace.lazy(x)
    total = np.zeros_like(x)
    for coefficient in trace.lazy(p):
        total = total * x + coefficient
    return total


@rule(np.rot90)
def rotate(trace: Trace, m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes_of(axes, m.ndim)
    m = m[...]
    for _ in range(operator.index(k) % 4):
        m = np.flip(m, second).swapaxes(first, second)
    return m
