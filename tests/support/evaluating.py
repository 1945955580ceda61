"""Writes a description and keeps each tensor's value, with seeded choices among its spellings."""

import math
import random
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

from tests.support.describing import Writer

FLOATS = [np.dtype(x) for x in ("f4", "f4", "f4", "f4", "f4", "f2", "f2", "f8", bfloat16)]
DTYPES = FLOATS * 2 + [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
LARGEST = 20_000  # elements of an input
TAME = 12  # sums of LARGEST products of such values are exact in float32
PANELS = {"sse": 12, "avx": 24, "avx512": 48}


@dataclass(eq=False)
class Tensor:
    desc: dict
    dtype: np.dtype
    value: np.ndarray  # float64 stands for every float type

    @property
    def shape(self):
        return self.value.shape

    @property
    def rank(self):
        return self.value.ndim


class Unsuitable(Exception):
    """The move does not fit its operand, or its result would be too large or not exact."""


def need(condition):
    if not condition:
        raise Unsuitable


class Builder:
    """Writes tensors down and keeps their values."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.feature = self.random.choice(list(PANELS))
        self.writer = Writer(target_info={"feature": self.feature})
        self.openness = self.random.choice(
            [0, 0, 0.4, 0.9]
        )  # of a size, to be known only at launch
        self.spellings, self.inputs, self.arguments, self.pool = {}, [], [], []
        self.fakes = {}  # from an Assign's output to its target

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        return self.random.choice(list(choices.items() if isinstance(choices, dict) else choices))

    def spelled(self, size):
        is_open = size > 1 and self.chance(self.openness)
        return self.spellings.setdefault(size, f"s{size}" if is_open else size)

    def given(self, array, dtype, fixed=False):
        need(array.size <= 4 * LARGEST)
        dtype, ones = np.dtype(dtype), "s1" if self.chance(self.openness / 4) else 1
        shape = [n if fixed else ones if n == 1 else self.spelled(n) for n in array.shape]
        self.arguments.append(array.astype(dtype))
        value = array.astype(np.float64 if dtype in FLOATS else dtype)
        self.inputs.append(Tensor(self.writer.input(shape, dtype), dtype, value))
        return self.inputs[-1]

    def input(self, shape, dtype, low=-3, high=4, fixed=False):
        need(math.prod(shape) <= 4 * LARGEST)
        return self.given(self.rng.integers(low, high, shape), dtype, fixed)

    def op(self, name, value, *operands, dtype=None, fixed=False, stated=None, **attributes):
        """`stated` are parameters, which are written as attributes or as further operands."""
        dtype, value = np.dtype(dtype or operands[0].dtype), np.atleast_1d(value)
        need(0 < value.size <= 4 * LARGEST and value.ndim <= 6)
        if dtype in FLOATS:
            value = value.astype(np.float64)
            need(np.isfinite(value).all() and (value.astype(dtype).astype(float) == value).all())
        else:
            value = value.astype(dtype)
        operands = [x.desc if isinstance(x, Tensor) else x for x in operands]
        if stated and self.chance(0.5):
            operands += [np.ravel(x).tolist() for x in stated.values()]
        else:
            attributes |= stated or {}
        shape = [n if fixed else self.spelled(n) for n in value.shape]
        self.writer.op(name, *operands, shape=shape, dtype=dtype)
        step = self.writer.steps[-1]
        step["attr"] = [{"name": key, "value": setting} for key, setting in attributes.items()]
        return Tensor(step["output_desc"][0], dtype, value)

    def tamed(self, x):
        is_tame = np.abs(x.value.astype(float)).max() <= TAME
        return x if is_tame else self.op("Mod", np.fmod(x.value, 7), x, 7)

    def converted(self, x, dtype):
        if x.dtype in FLOATS and np.dtype(dtype).kind == "u":
            x = self.op("Abs", np.abs(x.value), x)
        return x if x.dtype == dtype else self.tamed(self.op("Cast", x.value, x, dtype=dtype))

    def partner(self, x):
        """Another operand that broadcasts to x."""
        fitting = [
            y
            for y in self.pool
            if y.rank <= x.rank
            and all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        if fitting and self.chance(0.55):
            return self.converted(self.tamed(self.pick(fitting)), x.dtype)
        shape = [n if self.chance(0.7) else 1 for n in x.shape]
        return self.input(shape[self.pick([0, self.pick(range(x.rank))]) :], x.dtype)

    def axis(self, x):
        return self.pick(range(-x.rank, x.rank))

    def reshaped(self, x, shape):
        value = x.value.reshape(shape)
        return self.op("Reshape", value, x, stated={"shape": list(value.shape)})

    def with_rank(self, x, rank):
        padded = (1,) * rank + x.shape
        return x if x.rank == rank else self.reshaped(x, (-1, *padded[len(padded) - rank + 1 :]))
