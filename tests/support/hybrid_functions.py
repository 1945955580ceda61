"""Describes hybrid functions, and runs them as plain Python to see what they should give."""

import functools
import inspect
import itertools
import math
import textwrap

import numpy as np

from tests.support.describing import Writer, tensor


def _allocate(shape, dtype="float32", scope=None):
    return np.zeros(shape, dtype)


_NUMPY_NAMES = (
    "sign floor ceil trunc round sqrt exp expm1 log power tanh sin cos isnan isinf isfinite "
    "int8 int32 int64 uint8 float16 float32 float64"
)
_LANGUAGE = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **dict.fromkeys(("serial", "parallel", "vectorize", "unroll", "reduce", "const_range"), range),
    "allocate": _allocate,
    "output_tensor": _allocate,
    "grid": lambda shape: itertools.product(*map(range, shape)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": math.erf,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "popcount": lambda x: int(x).bit_count(),
    "ceil_div": lambda a, b: -(-a // b),
    "block_realize": lambda tensor: np.errstate(),
}


def source_of(function):
    return function if isinstance(function, str) else inspect.getsource(function)


def in_python(function, *arrays, **attributes):
    """The results, as a tuple. The arrays are changed as the function says."""
    defined = {}
    exec(textwrap.dedent(source_of(function)), dict(_LANGUAGE), defined)
    with np.errstate(all="ignore"):
        results = functools.partial(*defined.values())(*arrays, **attributes)
    return results if isinstance(results, tuple) else (results,)


def described(function, inputs, outputs, dynamic=False, **attributes):
    """`inputs` and `outputs` are arrays like the kernel's. `dynamic` leaves sizes open."""

    def shape(array):
        return [f"s{n}" if dynamic and n > 1 else n for n in array.shape]

    d = Writer()
    operands = [d.input(shape(x), x.dtype) for x in inputs]
    settings = {"func_type": "hybrid", "func_source_str": source_of(function)} | attributes
    d.op("Custom", *operands, dtype="float32", **settings)
    results = [tensor(f"result_{k}", x.shape, x.dtype) for k, x in enumerate(outputs)]
    d.steps[-1]["output_desc"] = results
    return d.finish(*results)
