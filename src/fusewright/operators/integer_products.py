"""Takes zero points and scales out of a contraction, which leaves a product of 8-bit integers.

    sum((a - p) * (b - q)) = sum(a * b) - q * sum(a) - p * sum(b - q)

That holds in wrapping int32 arithmetic, if p and q do not vary along the sum.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusewright.graph.dtypes import DType
from fusewright.graph.index import at_most, axes_of, coordinates, volume
from fusewright.graph.nodes import (
    Constant,
    Elementwise,
    Mosaic,
    Node,
    View,
    broadcast_shapes,
    broadcast_to,
    cast,
    constant,
    size_value,
    view,
    with_operands,
)
from fusewright.graph.reductions import contract, reduce
from fusewright.graph.views import normal_axis, reshape

# No sum of this many products of differences of 8-bit integers overflows an int32.
_LONGEST_EXACT_SUM = (1 << 31) // (255 * 255)


@dataclass(frozen=True, eq=False, repr=False)
class Dequantised(Elementwise):
    """Integers times their scales. Unlike a user's own factor, a scale may move out of a sum."""


class _Quantised(NamedTuple):
    """`(integers - zero_point) * scale`, all of one shape. The last two are mostly broadcast."""

    integers: Node
    zero_point: Node
    scale: Node


def integer_contraction(a: Node, b: Node, axes: Sequence[int]) -> Node | None:
    """`contract(a, b, axes)`, if both are 8-bit integers with one zero point and scale a sum."""
    left, right = _as_quantised(a), _as_quantised(b)
    if left is None or right is None or a.dtype is not b.dtype or 0 in (a.size, b.size):
        return None
    shape = broadcast_shapes(a.shape, b.shape)
    left, right = (_Quantised(*(broadcast_to(x, shape) for x in side)) for side in (left, right))
    summed = [normal_axis(axis, len(shape)) for axis in axes]
    terms = volume(shape[axis] for axis in summed)
    p, left_scale, q, right_scale = factors = [_compact(x) for x in (*left[1:], *right[1:])]
    if any(x.shape[axis] != 1 for x, axis in itertools.product(factors, summed)):
        return None
    if a.dtype.is_float and not at_most(terms, _LONGEST_EXACT_SUM):
        return None
    wide = [_converted(side.integers, DType.int32) for side in (left, right)]
    left_sums, right_sums = (reduce("add", _compact(x, summed), summed, True) for x in wide)
    total = contract(wide[0], wide[1], summed, keepdims=True)
    if not _is_zero(q):
        total -= q * left_sums
        right_sums -= q * size_value(terms, DType.int32)
    if not _is_zero(p):
        total -= p * right_sums
    if a.dtype.is_float:
        total = cast(total, a.dtype) * (left_scale * right_scale)
    return reshape(total, [size for k, size in enumerate(shape) if k not in summed])


def _as_quantised(x: Node) -> _Quantised | None:
    if isinstance(x, View):
        inner = _as_quantised(x.operands[0])
        return inner and _Quantised(*(view(part, x.shape, x.position) for part in inner))
    if isinstance(x, Mosaic):
        return _padded(x)
    if is_a(x, "cast") and (x.operands[0].dtype, x.dtype) == (DType.float64, DType.float32):
        inner = _as_quantised(x.operands[0])
        return inner and inner._replace(scale=_converted(inner.scale, x.dtype))
    if isinstance(x, Dequantised):
        difference, scale = x.operands
        inner = _as_quantised(difference.operands[0]) if is_a(difference, "cast") else None
        return inner and inner._replace(scale=scale)
    if x.dtype is not DType.int32:
        return None
    wide, zero_point = x.operands if is_a(x, "sub") else (x, constant(0, x.dtype, x.shape))
    if not is_a(wide, "cast") or wide.operands[0].dtype not in (DType.int8, DType.uint8):
        return None
    return _Quantised(wide.operands[0], zero_point, constant(1, x.dtype, x.shape))


def _padded(x: Mosaic) -> _Quantised | None:
    """Zeros around a tensor become zero points around its integers."""
    pieces = [piece for piece in x.operands if not _is_zero(piece)]
    inner = _as_quantised(pieces[0]) if len(pieces) == 1 else None
    if inner is None:
        return None
    zero_point, scale, dtype = (
        _compact(inner.zero_point),
        _compact(inner.scale),
        inner.integers.dtype,
    )
    if zero_point.size != 1 or scale.size != 1 or not _fits(zero_point, dtype):
        return None
    filler = cast(zero_point, dtype)
    parts = (
        inner.integers if y is pieces[0] else broadcast_to(filler, y.shape) for y in x.operands
    )
    integers = replace(with_operands(x, parts), dtype=dtype)
    return _Quantised(integers, broadcast_to(zero_point, x.shape), broadcast_to(scale, x.shape))


def _fits(x: Node, dtype: DType) -> bool:
    """Whether all that x can hold are values of `dtype`."""
    if isinstance(x, Constant):
        return dtype.convert(x.value) == x.value
    is_passed_on = isinstance(x, View) or (is_a(x, "cast") and x.dtype is DType.int32)
    return x.dtype is dtype or (is_passed_on and _fits(x.operands[0], dtype))


def _converted(x: Node, dtype: DType) -> Node:
    """A cast that comes before any broadcast."""
    if isinstance(x, View):
        return view(cast(x.operands[0], dtype), x.shape, x.position)
    return cast(x, dtype)


def _compact(x: Node, kept: Sequence[int] = ()) -> Node:
    """With a dimension of 1 wherever x is broadcast, except along the `kept` axes."""
    if not isinstance(x, View | Constant):
        return x
    used = set().union(*map(axes_of, x.position)) if isinstance(x, View) else set()
    pairs = enumerate(zip(x.shape, coordinates(x.shape), strict=True))
    shape = [size if k in kept or axis in used else 1 for k, (size, axis) in pairs]
    return view(x, shape, coordinates(shape))


def is_a(x: Node, primitive: str) -> bool:
    return isinstance(x, Elementwise) and x.primitive == primitive


def _is_zero(x: Node) -> bool:
    if isinstance(x, View) or is_a(x, "cast"):
        return _is_zero(x.operands[0])
    return isinstance(x, Constant) and x.value == 0
