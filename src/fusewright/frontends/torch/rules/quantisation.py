"""Integer products, and the operators that PT2E quantisation puts into a graph.

Those are defined by formulas in `torch.ao.quantization.fx._decomposed`. Each rule rounds where its
formula does, since a last bit can move a quantised value by a whole step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.rules.products import product
from fusewright.frontends.torch.rules.registry import Site, Value, as_node, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, cast, constant, where
from fusewright.graph.views import reshape, transpose
from fusewright.operators.arithmetic import clip, widen
from fusewright.operators.quantisation import (
    along_axis,
    centred,
    dequantise,
    range_with_zero,
    saturate,
)


@rule("_int_mm", has_library=True)
def integer_product(site: Site, a: Node, b: Node) -> Node:
    return product(site, centred(a, None), centred(b, None))


@rule("_weight_int8pack_mm", has_library=True)
def product_with_integer_weights(site: Site, x: Node, weights: Node, scales: Node) -> Node:
    real = cast(transpose(weights, (1, 0)), DType.float32)
    return product(site, x, real) * widen(scales)


def _pt2e_rule(name: str) -> Callable[[Any], Any]:
    return rule(f"quantized_decomposed::{name}")


def _limits(site: Site, least: Value, greatest: Value) -> tuple[int, int]:
    """PyTorch raises for limits that the type cannot hold."""
    if not isinstance(least, int) or not isinstance(greatest, int):
        raise UnsupportedError("its limits are tensors")
    low, high = site.dtype.limits
    if not (site.dtype.is_integer and low <= least <= greatest <= high):
        raise UnsupportedError(f"{site.dtype} does not span {least} to {greatest}")
    return least, greatest


def _scalar(x: Value, dtype: DType) -> Node:
    return reshape(as_node(x, dtype), ())


def _times_inverse(x: Node, scale: Node) -> Node:
    dtype = DType.float64 if DType.float64 in (x.dtype, scale.dtype) else DType.float32
    return cast(x, dtype) * cast(1 / scale, dtype)


@_pt2e_rule("quantize_per_tensor")
def quantise_tensor(
    site: Site, x: Node, scale: Value, zero_point: Value, least: Value, greatest: Value, _: object
) -> Node:
    inverse = cast(1 / _scalar(scale, DType.float64), x.dtype.widened)
    limits = _limits(site, least, greatest)
    return saturate(widen(x) * inverse, _scalar(zero_point, DType.int64), site.dtype, limits)


@_pt2e_rule("quantize_per_channel")
def quantise_channels(
    site: Site,
    x: Node,
    scales: Node,
    zero_points: Node,
    axis: int,
    least: int,
    greatest: int,
    _: object,
) -> Node:
    scales, zero_points = (along_axis(y, x.shape, axis) for y in (scales, zero_points))
    limits = _limits(site, least, greatest)
    return saturate(_times_inverse(x, scales), zero_points, site.dtype, limits)


@_pt2e_rule("quantize_per_token")
def quantise_tokens(
    site: Site, x: Node, scales: Node, zero_points: Node, least: int, greatest: int, *_: object
) -> Node:
    if x.dtype.is_half:
        raise UnsupportedError("it rounds to a half type at each step")
    scaled = _times_inverse(x, scales)
    moved = scaled + cast(zero_points, scaled.dtype)
    return saturate(moved, None, site.dtype, _limits(site, least, greatest))


@_pt2e_rule("dequantize_per_tensor")
def dequantise_tensor(
    site: Site, x: Node, scale: Value, zero_point: Value, *_: object, **__: object
) -> Node:
    real = site.dtype.widened
    difference = DType.int32 if x.dtype.bits <= 16 else real
    return dequantise(x, _scalar(scale, real), _scalar(zero_point, difference))


@_pt2e_rule("dequantize_per_channel")
def dequantise_channels(
    site: Site, x: Node, scales: Node, zero_points: Node | None, axis: int, *_: object, **__: object
) -> Node:
    zero_points = zero_points and along_axis(zero_points, x.shape, axis)
    return dequantise(x, along_axis(scales, x.shape, axis), zero_points)


@_pt2e_rule("dequantize_per_token")
def dequantise_tokens(site: Site, x: Node, scales: Node, zero_points: Node, *_: object) -> Node:
    _check_difference(x, zero_points)
    return dequantise(x, scales, zero_points)


@_pt2e_rule("dequantize_per_channel_group")
def dequantise_groups(
    site: Site,
    x: Node,
    scales: Node,
    zero_points: Node | None,
    least: int,
    greatest: int,
    dtype: object,
    group_size: int = 128,
    *_: object,
) -> Node:
    _check_difference(x, zero_points or constant(0, x.dtype))
    zero_points = zero_points and along_axis(zero_points, x.shape, -1, group_size)
    return dequantise(x, along_axis(scales, x.shape, -1, group_size), zero_points)


def _check_difference(x: Node, zero_points: Node) -> None:
    if zero_points.dtype.bits < 32:
        raise UnsupportedError(f"it subtracts {zero_points.dtype} from {x.dtype}, which may wrap")


def _observed(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    if x.dtype is not DType.float32:
        raise UnsupportedError(f"it observes {x.dtype}")
    return range_with_zero(x, axes)


@_pt2e_rule("choose_qparams")
def choose_parameters(
    site: Site, x: Node, lowest: int, highest: int, eps: float, _: object
) -> tuple[Node, Node]:
    least, greatest = _observed(x, range(x.rank))
    scale = apply("max", (greatest - least) / (highest - lowest), eps)
    return scale, clip(lowest - apply("round", least / scale), lowest, highest)


@_pt2e_rule("choose_qparams_symmetric")
def choose_symmetric_parameters(
    site: Site, x: Node, lowest: int, highest: int, eps: float, dtype: torch.dtype
) -> tuple[Node, Node]:
    least, greatest = _observed(x, range(x.rank))
    scale = apply("max", apply("max", -least, greatest) / ((highest - lowest) / 2), eps)
    return scale, constant(128 if dtype == torch.uint8 else 0, DType.int64)


@_pt2e_rule("choose_qparams_per_token_asymmetric")
def choose_token_parameters(site: Site, x: Node, _: object) -> tuple[Node, Node]:
    least, greatest = _observed(x, [-1])
    lowest, highest = DType.int8.limits
    scale = apply("max", (greatest - least) / (highest - lowest), torch.finfo(torch.float32).eps)
    below, above = least / scale, greatest / scale
    zero_point = where((lowest + below) + (highest + above) > 0, lowest - below, highest - above)
    return scale, apply("round", clip(zero_point, lowest, highest))
