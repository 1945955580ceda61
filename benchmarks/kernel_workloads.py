"""The kernels that `fused_kernels.py` times. `xp` is `numpy`, `torch` or `jax.numpy`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fusewright as fw

SIZES = {"small": (32, 128), "medium": (256, 1024), "large": (8192, 1024)}
DTYPES = ("float32", "float16")
ROWS = {"axis": -1, "keepdims": True}


def softmax(xp, x):
    e = xp.exp(x - xp.amax(x, **ROWS))
    return (e / e.sum(**ROWS),)


def softmax_gradient(xp, y, dy):
    return (y * (dy - (y * dy).sum(**ROWS)),)


def _standardised(xp, x):
    centred = x - x.mean(**ROWS)
    scale = 1 / xp.sqrt((centred * centred).mean(**ROWS) + 1e-5)
    return centred * scale, scale


def layer_norm(xp, x, gain, bias):
    return (_standardised(xp, x)[0] * gain + bias,)


def layer_norm_gradient(xp, x, dy, gain):
    normal, scale = _standardised(xp, x)
    g = dy * gain
    dx = (g - g.mean(**ROWS) - normal * (g * normal).mean(**ROWS)) * scale
    return dx, (dy * normal).sum(0), dy.sum(0)


def rms_norm(xp, x, gain):
    return (x / xp.sqrt((x * x).mean(**ROWS) + 1e-5) * gain,)


def gelu(xp, x):
    return (0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),)


def adam(xp, weights, gradient, mean, square):
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    return weights - 1e-3 * mean / (xp.sqrt(square) + 1e-8), mean, square


def transpose(xp, x):
    return (x.T,)


def column_sum(xp, x):
    return (x.sum(0),)


def _astype(x, dtype):
    return x.astype(dtype)


class Workload(NamedTuple):
    """`arguments` has a letter for each: a matrix, a positive matrix, or a row."""

    function: Callable
    arguments: str
    computes: bool = True

    def inputs(self, size, dtype):
        rng, shape = np.random.default_rng(0), SIZES[size]
        return [
            (rng.random(shape[kind == "r" :], "f") + (0.5 if kind == "p" else -0.5)).astype(dtype)
            for kind in self.arguments
        ]

    def written_in(self, xp, cast=_astype):
        """Halves are computed in float32, as mixed-precision training does."""

        def program(*arrays):
            if not self.computes or arrays[0].dtype == xp.float32:
                return self.function(xp, *arrays)
            results = self.function(xp, *(cast(x, xp.float32) for x in arrays))
            return tuple(cast(result, xp.float16) for result in results)

        return program

    def description(self, inputs):
        return fw.describe(self.written_in(np), *inputs)


WORKLOADS = {
    workload.function.__name__: workload
    for workload in (
        Workload(softmax, "m"),
        Workload(softmax_gradient, "pm"),
        Workload(layer_norm, "mrr"),
        Workload(layer_norm_gradient, "mmr"),
        Workload(rms_norm, "mr"),
        Workload(gelu, "m"),
        Workload(adam, "mmmp"),
        Workload(transpose, "m", computes=False),
        Workload(column_sum, "m"),
    )
}
