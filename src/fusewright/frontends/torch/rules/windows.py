"""Convolution and pooling, with their gradients. Convolutions give their results channels last."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.rules.registry import Site, rule
from fusewright.graph.index import Shape, Size, exact_quotient, volume
from fusewright.graph.nodes import Node, Operand
from fusewright.graph.reductions import reduce
from fusewright.graph.views import reshape
from fusewright.operators import adjoints, pooling
from fusewright.operators.arithmetic import widen
from fusewright.operators.shapes import merge_axes, move_axis
from fusewright.operators.windows import Slide, convolution, pool, sliding_windows

Numbers = Sequence[Size]


def _slides(first: int, *settings: Sequence[Size]) -> list[Slide]:
    """From the sizes, strides, paddings and dilations. A list of one stands for every axis."""
    count = len(settings[0])
    rows = zip(*(list(each) * (count // len(each)) for each in settings), strict=True)
    slides = []
    for axis, (size, stride, padding, dilation) in enumerate(rows, first):
        if not isinstance(stride, int) or not isinstance(dilation, int):
            raise UnsupportedError("its stride or dilation varies")
        slides.append(Slide(axis, size, stride, dilation, padding, padding))
    return slides


def _channels_last(x: Node) -> Node:
    return move_axis(x, 1, -1)


def _convolve(x: Node, weights: Node, slides: Sequence[Slide], counts: Shape) -> Node:
    pairs = zip(slides, counts, strict=True)
    counted = [replace(slide, windows=count) for slide, count in pairs]
    return convolution(x, weights, counted, x.rank - 1)


@rule("convolution", has_library=True)
def convolve(
    site: Site,
    x: Node,
    weights: Node,
    bias: Node | None,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    is_transposed: bool,
    output_padding: Numbers,
    groups: Size,
) -> Node:
    slides = _slides(1, weights.shape[2:], stride, padding, dilation)
    if is_transposed:
        y = adjoints.transposed_convolution(
            _channels_last(x), weights, slides, groups, site.shape[2:]
        )
    else:
        y = _convolve(_channels_last(x), weights, slides, site.shape[2:])
    return move_axis(y + site.operand(bias) if bias else y, -1, 1)


@rule("convolution_backward", has_library=True)
def convolution_gradients(
    site: Site,
    gradient: Node,
    x: Node,
    weights: Node,
    bias_sizes: object,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    is_transposed: bool,
    output_padding: Numbers,
    groups: Size,
    wanted: Sequence[bool],
) -> tuple[Node, Node, Node]:
    if gradient.size == 0:
        raise UnsupportedError("it has no elements")
    slides = _slides(1, weights.shape[2:], stride, padding, dilation)
    gradient, x = _channels_last(gradient), _channels_last(x)
    if is_transposed:
        of_x = _convolve(gradient, weights, slides, x.shape[1:-1])
        of_weights = adjoints.weight_gradient(x, gradient, slides, groups)
    else:
        of_x = adjoints.transposed_convolution(gradient, weights, slides, groups, x.shape[1:-1])
        of_weights = adjoints.weight_gradient(gradient, x, slides, groups)
    return move_axis(of_x, -1, 1), of_weights, reduce("add", gradient, range(x.rank - 1))


def _pool_slides(
    count: int,
    x: Node,
    pooled: Shape,
    ceil_mode: bool,
    size: Numbers,
    stride: Numbers,
    *settings: Numbers,
) -> list[Slide]:
    sizes = list(size) * (count // len(size))
    slides = _slides(x.rank - count, sizes, stride or sizes, *settings)
    if ceil_mode:
        slides = [slide.rounded_up(x.shape[slide.axis]) for slide in slides]
    return [replace(slide, windows=pooled[slide.axis]) for slide in slides]


def _max_pool(
    count: int,
    site: Site,
    x: Node,
    size: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    dilation: Numbers = (1,),
    ceil_mode: bool = False,
) -> tuple[Node, Node]:
    slides = _pool_slides(count, x, site.shape, ceil_mode, size, stride, padding, dilation)
    return pooling.max_pool(x, slides)


def _max_pool_gradient(
    count: int,
    site: Site,
    gradient: Node,
    x: Node,
    size: Numbers,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    ceil_mode: bool,
    chosen: Node,
) -> Node:
    slides = _pool_slides(count, x, gradient.shape, ceil_mode, size, stride, padding, dilation)
    is_tiled = all(
        s.span == s.stride and s.before == 0 and x.shape[s.axis] % s.stride == 0 for s in slides
    )
    # On a CPU a scatter is quicker, unless each element has one window at a regular place.
    if not is_tiled and site.examples[0].device.type == "cpu":
        chosen = site.aligned(chosen, gradient.shape)
        return pooling.max_pool_scatter(gradient, chosen, count, x.shape)
    return pooling.max_pool_gradient(gradient, chosen, slides, x.shape)


def _even_windows(count: int, x: Node, pooled: Shape) -> tuple[Shape, Shape]:
    """The sizes and strides of adaptive windows that neither overlap nor differ."""
    found = [exact_quotient(x.shape[k], pooled[k]) for k in range(-count, 0)]
    sizes = tuple(size for size in found if size is not None)
    if len(sizes) < count:
        raise UnsupportedError("its windows differ in size")
    pairs = zip(sizes, pooled[-count:], strict=True)
    return sizes, tuple(1 if n == 1 and not isinstance(size, int) else size for size, n in pairs)


def _adaptive_max_pool(count: int, site: Site, x: Node, size: Shape) -> tuple[Node, Node]:
    return _max_pool(count, site, x, *_even_windows(count, x, site.shape))


def _adaptive_max_pool_gradient(count: int, site: Site, y: Node, x: Node, chosen: Node) -> Node:
    sizes, strides = _even_windows(count, x, y.shape)
    return _max_pool_gradient(count, site, y, x, sizes, strides, [0], [1], False, chosen)


def _divisors(x: Node, slides: Sequence[Slide], counts_padding: bool, fixed: int | None) -> Operand:
    """Padding for a partial window never counts."""
    margins = [(slide.before, slide.before) if counts_padding else (0, 0) for slide in slides]
    return fixed or pooling.tap_counts(x, slides, margins)


def _average_pool(
    count: int,
    site: Site,
    x: Node,
    size: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    slides = _pool_slides(count, x, site.shape, ceil_mode, size, stride, padding, [1])
    return pool("add", widen(x), slides) / _divisors(x, slides, counts_padding, divisor)


def _average_pool_gradient(
    count: int,
    site: Site,
    gradient: Node,
    x: Node,
    size: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    slides = _pool_slides(count, x, gradient.shape, ceil_mode, size, stride, padding, [1])
    shares = widen(gradient) / _divisors(x, slides, counts_padding, divisor)
    return adjoints.spread_sum(shares, slides, x.shape)


def _adaptive_pool(count: int, site: Site, x: Node, size: Sequence[Size]) -> Node:
    return pooling.adaptive_average(x, site.shape[-count:])


def _adaptive_pool_gradient(count: int, site: Site, gradient: Node, x: Node) -> Node:
    return pooling.adaptive_average_gradient(gradient, x.shape[-count:])


_POOLS: dict[str, Callable[..., object]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_gradient,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_gradient,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_gradient,
    "_adaptive_avg_pool{}d": _adaptive_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_pool_gradient,
}
for _name, _function in _POOLS.items():
    for _count in (2, 3):
        rule(_name.format(_count))(functools.partial(_function, _count))


@rule("im2col")
def unfold(
    site: Site, x: Node, size: Shape, dilation: Numbers, padding: Numbers, stride: Numbers
) -> Node:
    windows = sliding_windows(x, _slides(x.rank - 2, size, stride, padding, dilation))
    columns = move_axis(move_axis(windows, -4, -1), -4, -1)
    return site.aligned(merge_axes(merge_axes(columns, x.rank), x.rank - 3, 3), site.shape)


@rule("col2im")
def fold(
    site: Site,
    x: Node,
    lengths: Shape,
    size: Shape,
    dilation: Numbers,
    padding: Numbers,
    stride: Numbers,
) -> Node:
    slides = _slides(x.rank - 1, size, stride, padding, dilation)
    if any(slide.dilation > 1 for slide in slides) or not x.dtype.is_float:
        raise UnsupportedError("its windows are dilated, or it adds no floats")
    counts = [slide.count(length) for slide, length in zip(slides, lengths, strict=True)]
    taps = [slide.size for slide in slides]
    x = site.aligned(widen(x), [site.shape[-3] * volume(taps), volume(counts)])
    windows = reshape(x, [*site.shape[:-2], *taps, *counts])
    return adjoints.overlap_add(move_axis(move_axis(windows, -4, -1), -4, -1), slides, site.shape)
