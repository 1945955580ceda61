"""Operators on the way that floats are represented."""

from __future__ import annotations

import math

import numpy as np

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, bitcast, cast, constant, where
from fusewright.operators.arithmetic import clip, equal, isfinite, isinf, isnan

_FRACTION_BITS, _BIAS = 52, 1023  # of float64, which holds every narrower float as a normal number


def _bits(x: Node) -> Node:
    return bitcast(x, DType[f"int{x.dtype.bits}"])


def sign_bit(x: Node) -> Node:
    return _bits(x) < 0


def next_after(x: Node, towards: Node) -> Node:
    """The neighbour of x. Floats of one sign are in the order of their bits."""
    bits = _bits(x)
    grows = equal(x < towards, x > 0)
    stepped = bitcast(where(grows, bits + 1, bits - 1), x.dtype)
    from_zero = apply("copysign", bitcast(constant(1, bits.dtype), x.dtype), towards)
    moved = where(equal(x, towards), towards, where(equal(x, 0), from_zero, stepped))
    return where(isnan(x) | isnan(towards), math.nan, moved)


def spacing(x: Node) -> Node:
    """`numpy.spacing`: the step away from zero, but for float16 the step up."""
    upwards = constant(math.inf, x.dtype)
    towards = upwards if x.dtype is DType.float16 else where(x < 0, -upwards, upwards)
    return where(isinf(x), math.nan, next_after(x, towards) - x)


def _power_of_two(exponent: Node) -> Node:
    return bitcast(apply("shl", exponent + _BIAS, _FRACTION_BITS), DType.float64)


def split_exponent(x: Node) -> tuple[Node, Node]:
    """`frexp`: a fraction in [0.5, 1) and an int32 exponent, or x and 0 if it has none."""
    wide = cast(x, DType.float64)
    is_tiny = apply("abs", wide) < float(np.finfo(np.float64).tiny)
    bits = _bits(where(is_tiny, wide * 2.0**64, wide))
    field = apply("shr", bits, _FRACTION_BITS) & 0x7FF
    fraction = bitcast(bits + apply("shl", _BIAS - 1 - field, _FRACTION_BITS), DType.float64)
    exponent = field - (_BIAS - 1) - cast(is_tiny, DType.int64) * 64
    is_ordinary = isfinite(x) & ~equal(x, 0)
    return (
        where(is_ordinary, cast(fraction, x.dtype), x),
        cast(where(is_ordinary, exponent, 0), DType.int32),
    )


def scale_by_exponent(x: Node, exponent: Node) -> Node:
    """`ldexp`. Of the two steps from x's fraction, only the second can round."""
    fraction, own = split_exponent(cast(x, DType.float64))
    total = clip(clip(exponent, -4096, 4096) + cast(own, DType.int64), -1200, 1200)
    half = apply("shr", total, 1)
    return cast(fraction * _power_of_two(half) * _power_of_two(total - half), x.dtype)
