"""The dynamic, QDQ and QLinear forms of quantised models, and weights of a few bits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx.interface import working_type
from fusewright.frontends.onnx.rules import products, windows
from fusewright.frontends.onnx.rules.registry import MICROSOFT, RULES, Site, rule
from fusewright.frontends.onnx.values import (
    Narrow,
    Tensor,
    convert,
    numpy_type,
    plain_type,
    type_of,
    typed,
    values_of,
)
from fusewright.graph.dtypes import DType
from fusewright.graph.index import at_most
from fusewright.graph.nodes import Node, cast
from fusewright.graph.views import normal_axis, reshape
from fusewright.operators import quantisation
from fusewright.operators.arithmetic import widen
from fusewright.operators.quantisation import along_axis, centred
from fusewright.operators.shapes import move_axis
from fusewright.runtime.system import host_processor

_UINT8 = 2  # ONNX's number for the type
_MANY_ROWS = 48


def _padded(operands: Sequence[Any], count: int) -> list[Any]:
    """With None for the optional ones that are left out."""
    return [*operands, *[None] * (count - len(operands))]


def _real(x: Node, scale: Node, zero_point: Node | None, axis: int = 0) -> Node:
    scale, zero_point = along_axis(scale, x.shape, axis), _offset(zero_point, x, axis)
    return quantisation.dequantise(x, widen(scale), zero_point)


def _offset(zero_point: Node | None, x: Node, axis: int) -> Node | None:
    """One for each row or column of a matrix may come with the matrix's other dimensions."""
    if zero_point is None or (zero_point.rank > 1 and zero_point.size != 1):
        return zero_point
    return along_axis(zero_point, x.shape, axis)


def _spread(site: Site, values: Tensor, x: Node, axis: int, block: int) -> Node:
    """Scales or zero points. Their count says how long the axis is, if x's shape does not."""
    given = values_of(values)
    if given.rank == 1 and not block and not site.sizes.equal(given.size, 1):
        given = site.sizes.conform(given, [x.shape[normal_axis(axis, x.rank)]])
    return along_axis(given, x.shape, axis, block)


def _quantised(site: Site, x: Node, scale: Node, zero_point: Node | None, dtype: DType) -> Node:
    return quantisation.quantise(
        x, site.scalar(scale), zero_point and site.scalar(zero_point), dtype
    )


@rule("QuantizeLinear", f"{MICROSOFT}QuantizeLinear", narrow="taken")
def quantise(
    site: Site,
    x: Node,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = type_of(zero_point) if zero_point else numpy_type(output_dtype or _UINT8)
    step = _spread(site, scale, x, axis, block_size)
    zero = _spread(site, zero_point, x, axis, block_size) if zero_point else None
    x = cast(x, plain_type(precision) if precision else step.dtype)
    working = DType.of(working_type(dtype))
    if working.is_float:
        ratio = cast(x / cast(step, x.dtype), DType.float32)
        return convert(ratio + zero if zero else ratio, dtype, bool(saturate))
    return typed(quantisation.quantise(x, step, zero, working, Narrow.limits(dtype)), dtype)


@rule("DequantizeLinear", f"{MICROSOFT}DequantizeLinear", narrow="taken")
def dequantise(
    site: Site,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    codes = values_of(x)
    step = _spread(site, scale, codes, axis, block_size)
    zero = _spread(site, zero_point, codes, axis, block_size) if zero_point else None
    dtype = plain_type(output_dtype) if output_dtype else step.dtype
    if codes.dtype.is_float:
        return cast((codes - zero if zero else codes) * cast(step, codes.dtype), dtype)
    return cast(quantisation.dequantise(codes, widen(step), zero), dtype)


@rule("DynamicQuantizeLinear")
def quantise_by_range(site: Site, x: Node) -> list[Node]:
    return list(quantisation.quantise_by_range(x))


@rule("MatMulInteger")
def integer_product(
    site: Site, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return products.product(
        site, centred(a, _offset(a_zero, a, -2)), centred(b, _offset(b_zero, b, -1))
    )


@rule("ConvInteger")
def integer_convolution(
    site: Site,
    x: Node,
    weights: Node,
    x_zero: Node | None = None,
    weights_zero: Node | None = None,
    **settings: Any,
) -> Node:
    x, weights = (
        centred(x, _offset(x_zero, x, 1)),
        centred(weights, _offset(weights_zero, weights, 0)),
    )
    return move_axis(windows.convolve(site, x, weights, **settings), -1, 1)


@rule("QLinearMatMul")
def quantised_product(site: Site, *operands: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = operands
    y = products.product(site, _real(a, a_scale, a_zero, -2), _real(b, b_scale, b_zero, -1))
    return _quantised(site, y, scale, zero_point, zero_point.dtype)


@rule("QLinearConv")
def quantised_convolution(site: Site, *operands: Node, **settings: Any) -> Node:
    x, x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero_point, *bias = operands
    x, weights = _real(x, x_scale, x_zero, 1), _real(weights, weights_scale, weights_zero)
    addend = _real(bias[0], site.scalar(x_scale) * weights_scale, None) if bias else None
    y = windows.channels_first(site, windows.convolve(site, x, weights, **settings), addend)
    return _quantised(site, y, scale, zero_point, zero_point.dtype)


@rule(f"{MICROSOFT}QGemm")
def quantised_layer(site: Site, *operands: Any, alpha: float = 1.0, **flags: int) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero_point = _padded(operands, 9)
    a, b = _real(a, a_scale, a_zero), _real(b, b_scale, b_zero, 0 if flags.get("transB") else 1)
    addend = bias and cast(bias, a.dtype) * (site.scalar(a_scale) * b_scale)
    y = products.multiply_and_add(site, a, b, addend, alpha=alpha, beta=alpha, **flags)
    return _quantised(site, y, scale, zero_point, (zero_point or operands[0]).dtype) if scale else y


@rule(f"{MICROSOFT}MatMulIntegerToFloat")
def rescaled_product(site: Site, *operands: Any) -> Node:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _padded(operands, 7)
    y = products.product(site, _real(a, a_scale, a_zero, -2), _real(b, b_scale, b_zero, -1))
    return cast(y + widen(bias) if bias else y, a_scale.dtype)


@rule(f"{MICROSOFT}DynamicQuantizeMatMul")
def dynamic_product(site: Site, x: Node, b: Node, b_scale: Node, *rest: Node | None) -> Node:
    a, a_scale, a_zero = quantisation.quantise_by_range(x)
    return rescaled_product(site, a, b, a_scale, b_scale, a_zero, *rest)


@rule(f"{MICROSOFT}MatMulNBits")
def packed_product(
    site: Site,
    x: Node,
    packed: Node,
    scales: Node,
    zero_points: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    **settings: int,
) -> Node:
    """An `accuracy_level` of 3 or more allows bfloat16, which pays only for many rows."""
    if groups is not None:
        raise UnsupportedError("its blocks are reordered")
    outputs, depth, block, bits = (
        {"bits": 4, **settings}[k] for k in ("N", "K", "block_size", "bits")
    )
    if min(outputs, depth, block, bits) < 1:
        raise GraphError("its sizes must be positive")
    x = site.sizes.conform(x, [*[None] * (x.rank - 1), depth])
    packed = reshape(packed, [outputs, -(-depth // block), block * bits // 8])
    may_round = settings.get("accuracy_level", 0) >= 3 and at_most(_MANY_ROWS * depth, x.size)
    has_dot = not host_processor().features.isdisjoint(("avx512bf16", "bf16"))
    precision = DType.bfloat16 if may_round and has_dot else None
    y = quantisation.packed_matmul(x, packed, scales, zero_points, bits, precision)
    return cast(y + widen(bias) if bias else y, x.dtype)


def _between_quantisers(name: str, site: Site, *operands: Any, **settings: Any) -> Node:
    """The operands are each tensor with its scale and zero point, and then those of the result."""
    count = (len(operands) - 1) // 3
    scale, zero_point = _padded(operands[3 * count :], 2)
    reals = [_real(*operands[3 * k : 3 * k + 3]) for k in range(count)]
    is_last = settings.pop("channels_last", 0)
    reals = [move_axis(x, -1, 1) if is_last else x for x in reals]
    own = replace(site, opset=settings.pop("opset", 13))
    y = RULES["", name].function(own, *reals, **settings)
    return _quantised(
        site, move_axis(y, 1, -1) if is_last else y, scale, zero_point, operands[0].dtype
    )


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"):
    rule(f"{MICROSOFT}QLinear{_name}")(functools.partial(_between_quantisers, _name))


@rule(f"{MICROSOFT}QLinearConcat")
def quantised_join(site: Site, scale: Node, zero_point: Node, *parts: Node, axis: int) -> Node:
    return _between_quantisers("Concat", site, *parts, scale, zero_point, axis=axis)
