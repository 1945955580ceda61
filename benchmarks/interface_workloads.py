"""The features that `interfaces.py` times, on shapes that no schedule was tuned for.

`xp` is `numpy`, `torch`, `jax.numpy` or `mindspore.ops`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import fusewright as fw

SIZES = ("small", "large")
MATRICES = (37, 91), (3001, 1291)


def first(xp, x):
    return (x * x + x,)


def elementwise(xp, x, row, column):
    apart = (x - row) * column
    return (xp.exp(-apart * apart) * xp.log(2 + x) + xp.sqrt(xp.abs(apart)),)


def normalise_rows(xp, x):
    return (x / (xp.abs(x).sum(axis=-1, keepdims=True) + 1e-6),)


def reduce_columns(xp, x, y):
    error = x - y
    return ((error * error).sum(0),)


def transpose(xp, images):
    return ((images * 0.5 + 0.25).swapaxes(1, 2).reshape(images.shape[0], -1),)


def gather(xp, table, rows, positions):
    return (table[rows] * 1.5 + positions,)


def update(xp, average, x):
    average += 0.01 * (x * x - average)
    return (average,)


def matmul(xp, x, weights, bias):
    return (xp.clip(x @ weights + bias, 0, None),)


def convolve(xp, images, filters):
    windows = sliding_window_view(images, filters.shape[2:], (2, 3))
    return (xp.einsum("nchwij,ocij->nohw", windows, filters, optimize=True),)


def _convolve_in_jax(xp, images, filters):
    from jax import lax

    return (lax.conv(images, filters, (1, 1), "VALID"),)


def _convolve_in_library(xp, images, filters):
    return (xp.conv2d(images, filters),)


class Feature(NamedTuple):
    """`shapes` has the arguments' for each size. The one at `indices` picks rows."""

    function: Callable
    shapes: list[list[tuple[int, ...]]]
    indices: int | None = None
    updates: bool = False
    is_dynamic: bool = False
    spellings: Mapping[str, Callable] = {}

    def inputs(self, size, dtype):
        rng, shapes = np.random.default_rng(0), self.shapes[SIZES.index(size)]
        return [
            rng.integers(shapes[0][0], size=shape, dtype=np.int32)
            if k == self.indices
            else rng.random(shape, dtype) - 0.5
            for k, shape in enumerate(shapes)
        ]

    def earlier(self, inputs):
        """Calls of another shape, which come first and teach an interface that sizes change."""
        return [[x[:-3, :-5].copy() for x in inputs]] if self.is_dynamic else []

    def spelled_in(self, xp):
        return self.spellings.get(xp.__name__, self.function)

    def written_in(self, xp):
        function = self.spelled_in(xp)
        return lambda *arrays: function(xp, *arrays)

    def description(self, inputs):
        return fw.describe(self.written_in(np), *inputs, also=self.earlier(inputs))


class Convolution(Feature):
    def description(self, inputs):
        """One Conv2D, where `fw.describe` would spell NumPy's windows as a gather."""
        description = super().description(inputs)
        settings = {"data_format": "NCHW", "stride": [1] * 4, "dilation": [1] * 4}
        operator = {key: description[key] for key in ("input_desc", "output_desc")}
        attributes = [{"name": name, "value": value} for name, value in settings.items()]
        return description | {"op_desc": [{"name": "Conv2D", "attr": attributes, **operator}]}


FEATURES = {
    "first": Feature(first, [[(7,)]]),
    "elementwise": Feature(elementwise, [[(m, n), (n,), (m, 1)] for m, n in MATRICES]),
    "rows": Feature(normalise_rows, [[shape] for shape in MATRICES]),
    "columns": Feature(reduce_columns, [[shape, shape] for shape in MATRICES]),
    "transpose": Feature(transpose, [[(3, 49, 23)], [(19, 2209, 93)]]),
    "gather": Feature(
        gather,
        [[(101, 45), (3, 23), (23, 45)], [(20011, 301), (43, 299), (299, 301)]],
        indices=1,
    ),
    "update": Feature(update, [[shape, shape] for shape in MATRICES], updates=True),
    "matmul": Feature(matmul, [[(13, 53), (53, 41), (41,)], [(611, 739), (739, 523), (523,)]]),
    "convolution": Convolution(
        convolve,
        [[(1, 5, 13, 15), (7, 5, 3, 3)], [(3, 37, 59, 61), (45, 37, 3, 3)]],
        spellings={
            "jax.numpy": _convolve_in_jax,
            "torch": _convolve_in_library,
            "mindspore.ops": _convolve_in_library,
        },
    ),
    "dynamic": Feature(normalise_rows, [[shape] for shape in MATRICES], is_dynamic=True),
}
