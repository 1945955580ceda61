"""Convolution and pooling. Convolutions give their results channels last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.rules.indexing import checked
from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape, Size, at_most, ceil_div, maximum, minimum, volume
from fusewright.graph.nodes import Node, apply, cast, constant, iota, size_value
from fusewright.graph.reductions import reduce, scatter
from fusewright.graph.views import reshape, take, transpose
from fusewright.operators import adjoints, pooling
from fusewright.operators.arithmetic import widen
from fusewright.operators.shapes import merge_axes, move_axis, split_axis
from fusewright.operators.statistics import mean
from fusewright.operators.windows import Slide, convolution, pool, sliding_windows

_PADDINGS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


@dataclass(frozen=True)
class Geometry:
    """The attributes that say how a window moves."""

    kernel_shape: Sequence[Size]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0

    @staticmethod
    def of_weights(weights: Node, settings: dict[str, Any]) -> Geometry:
        settings.pop("kernel_shape", None)
        return Geometry(weights.shape[2:], **settings)

    def given(self, first: int) -> list[Slide]:
        """As the attributes have them, for the axes from `first` on."""
        count = len(self.kernel_shape)
        pads = self.pads if self.pads and self.auto_pad == "NOTSET" else [0] * 2 * count
        if not count or self.auto_pad not in _PADDINGS or min(pads) < 0:
            raise GraphError("it has no window, or its padding is unknown or negative")
        settings = self.strides or [1] * count, self.dilations or [1] * count
        if max(map(max, settings)) > limits.PIECES:
            raise GraphError(f"a stride or a dilation is above {limits.PIECES}")
        rows = zip(self.kernel_shape, *settings, pads[:count], pads[count:], strict=True)
        return [Slide(axis, *row) for axis, row in enumerate(rows, first)]

    def shared_out(self, slide: Slide, padding: Size) -> Slide:
        before = padding // 2 if self.auto_pad == "SAME_UPPER" else padding - padding // 2
        return replace(slide, before=before, after=padding - before)

    def slides(self, site: Site, lengths: Shape, first: int) -> list[Slide]:
        """With the number of windows, and the padding that those need."""
        slides = []
        for slide, length in zip(self.given(first), lengths, strict=True):
            if self.auto_pad.startswith("SAME"):
                count = ceil_div(length, slide.stride)
                reach = (count - 1) * slide.stride + slide.span
                slides.append(
                    replace(self.shared_out(slide, maximum(reach - length, 0)), windows=count)
                )
                continue
            own = slide.rounded_up(length) if self.ceil_mode else slide
            slack = slide.slack(length) + (slide.stride - 1) * bool(self.ceil_mode)
            site.sizes.require(0, slack, "its window is larger than its input")
            count = slack // slide.stride + 1
            # A window that would start in the padding at the end is left out.
            if self.ceil_mode and not at_most(slide.stride + slide.after, slide.span):
                count -= site.sizes.at_most(length + slide.before, (count - 1) * slide.stride)
            slides.append(replace(own, windows=count))
        return slides


def convolve(site: Site, x: Node, weights: Node, group: int = 1, **settings: Any) -> Node:
    """The result has its channels last, and for halves is float32."""
    x = site.sizes.conform(x, [None, weights.shape[1] * group, *[None] * (weights.rank - 2)])
    geometry = Geometry.of_weights(weights, settings)
    slides = geometry.slides(site, x.shape[2:], 1)
    return convolution(move_axis(x, 1, -1), weights, slides, x.rank - 1)


def channels_first(site: Site, y: Node, bias: Node | None) -> Node:
    return move_axis(y + widen(site.sizes.conform(bias, y.shape[-1:])) if bias else y, -1, 1)


@rule("Conv")
def plain_convolution(
    site: Site, x: Node, weights: Node, bias: Node | None = None, **settings: Any
) -> Node:
    return cast(channels_first(site, convolve(site, x, weights, **settings), bias), x.dtype)


@rule("ConvTranspose")
def transposed_convolution(
    site: Site,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **settings: Any,
) -> Node:
    x = site.sizes.conform(x, [None, weights.shape[0], *[None] * (weights.rank - 2)])
    site.sizes.quotient(x.shape[1], *site.lengths([group]))
    geometry = Geometry.of_weights(weights, settings)
    extras, slides, lengths = site.lengths(output_padding or [0] * (x.rank - 2)), [], []
    for slide, size, extra in zip(geometry.given(1), x.shape[2:], extras, strict=True):
        site.sizes.require(1, size, "its input is empty")
        whole = (size - 1) * slide.stride + slide.span + extra
        length = whole - slide.before - slide.after
        if output_shape:
            length = output_shape[slide.axis + 1 - x.rank]
        elif geometry.auto_pad.startswith("SAME"):
            length = minimum(size * slide.stride, whole)
        is_implied = bool(output_shape) or geometry.auto_pad.startswith("SAME")
        site.sizes.require(1, length, "its result would be empty")
        slides.append(
            geometry.shared_out(slide, maximum(whole - length, 0)) if is_implied else slide
        )
        lengths.append(length)
    spread = adjoints.transposed_convolution
    if (known := site.trace.fixed(weights)) is not None and np.isfinite(known).all():
        spread = adjoints.finite_transposed_convolution
    y = spread(move_axis(widen(x), 1, -1), weights, slides, group, tuple(lengths))
    return cast(channels_first(site, y, bias), x.dtype)


@rule("MaxPool")
def max_pool(site: Site, x: Node, *, storage_order: int = 0, **settings: Any) -> list[Node]:
    slides, plane = Geometry(**settings).slides(site, x.shape[2:], 2), x.shape[2:]
    if site.outputs < 2:
        return [pool("max", x, slides)]
    greatest, places = pooling.max_pool(x, slides)
    if storage_order:
        by_columns = transpose(_counting(plane[::-1]), range(len(plane))[::-1])
        places = take(reshape(by_columns, [volume(plane)]), places, 0)
    planes = _counting((*x.shape[:2], *[1] * len(plane))) * size_value(volume(plane))
    return [greatest, planes + cast(places, DType.int64)]


def _counting(shape: Shape) -> Node:
    return reshape(iota([volume(shape)], 0), shape)


@rule("AveragePool")
def average_pool(site: Site, x: Node, *, count_include_pad: int = 0, **settings: Any) -> Node:
    geometry = Geometry(**settings)
    slides = geometry.slides(site, x.shape[2:], 2)
    padded = slides if geometry.auto_pad.startswith("SAME") else geometry.given(2)
    is_dilated = any(slide.dilation > 1 for slide in slides)
    if is_dilated and count_include_pad and geometry.ceil_mode:
        raise UnsupportedError("ONNX and ONNX Runtime count a partial, dilated window differently")
    margins = [(s.before, s.after) if count_include_pad else (0, 0) for s in padded]
    return cast(pool("add", widen(x), slides) / pooling.tap_counts(x, slides, margins), x.dtype)


@rule("LpPool", since=2)
def norm_pool(site: Site, x: Node, *, p: int = 2, **settings: Any) -> Node:
    slides = Geometry(**settings).slides(site, x.shape[2:], 2)
    powers = apply("pow", apply("abs", widen(x)), p)
    return cast(apply("pow", pool("add", powers, slides), 1 / p), x.dtype)


@rule("GlobalAveragePool")
def global_average(site: Site, x: Node) -> Node:
    return mean(x, range(2, x.rank), keepdims=True)


@rule("GlobalMaxPool")
def global_maximum(site: Site, x: Node) -> Node:
    return reduce("max", x, range(2, x.rank), keepdims=True)


@rule("GlobalLpPool", since=2)
def global_norm(site: Site, x: Node, *, p: int = 2) -> Node:
    return norm_pool(site, x, p=p, kernel_shape=x.shape[2:])


@rule("MaxUnpool")
def unpool(site: Site, x: Node, indices: Node, shape: Node | None = None, **settings: Any) -> Node:
    pairs = zip(Geometry(**settings).given(2), x.shape[2:], strict=True)
    plane = [(n - 1) * slide.stride + slide.size - slide.before - slide.after for slide, n in pairs]
    sizes = site.lengths(shape) if shape else [*x.shape[:2], *plane]
    for size in sizes:
        site.sizes.require(0, size, "its result has a negative size")
    places = checked(site, site.sizes.conform(indices, x.shape), volume(sizes))
    return reshape(scatter(None, constant(0, x.dtype, [volume(sizes)]), places, x, 0), sizes)


@rule("Col2Im")
def fold(site: Site, x: Node, image: Node, block: Node, **settings: Any) -> Node:
    plane, taps = tuple(site.lengths(image)), site.fixed(block)
    slides = Geometry(taps, **settings).slides(site, plane, 0)
    places = sliding_windows(_counting(plane), slides, -1)
    places = transpose(
        merge_axes(merge_axes(places, len(plane), len(plane)), 0, len(plane)), (1, 0)
    )
    channels = site.sizes.quotient(x.shape[1], places.shape[0])
    x = site.sizes.conform(x, [None, channels * places.shape[0], places.shape[1]])
    zeros = constant(0, x.dtype, [x.shape[0], channels, volume(plane)])
    columns = split_axis(x, 1, [channels, places.shape[0]])
    return split_axis(scatter("add", zeros, places, columns, 2), 2, plane)
