"""Convolution and pooling over images."""

from __future__ import annotations

from dataclasses import replace

from fusewright.errors import GraphError
from fusewright.frontends.description.layouts import Layout
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.frontends.description.schema import quoted
from fusewright.graph.index import Size, volume
from fusewright.graph.nodes import Node, cast, size_value
from fusewright.graph.reductions import reduce
from fusewright.graph.views import reshape, transpose
from fusewright.operators.arithmetic import widen
from fusewright.operators.products import labelled_product
from fusewright.operators.shapes import merge_axes, move_axis, to_blocks
from fusewright.operators.windows import Slide, convolution, pool, sliding_windows


def _pair(op: Operation, name: str, default: list[int] | None = None) -> list[int]:
    """A setting for height and width: one number for both, or the last two of a list."""
    values = op.integers(name, default)
    if not values:
        raise GraphError(f"{name} is empty")
    return (values * 2)[-2:]


def _widths(op: Operation, name: str) -> list[int]:
    values = op.integers(name, [0])
    if len(values) not in (1, 4):
        raise GraphError(f"{name} needs four widths, not {values}")
    return (values * 4)[:4]


def _slides(
    op: Operation, axes: tuple[int, int], kernel: tuple[Size, ...], pad: str
) -> list[Slide]:
    top, bottom, left, right = _widths(op, pad)
    settings = _pair(op, "stride", [1]), _pair(op, "dilation", [1]), (top, left), (bottom, right)
    return [Slide(*row) for row in zip(axes, kernel, *settings, strict=True)]


@operator(
    "Conv2D",
    "x w",
    "correlation; `data_format` NHWC, NCHW or NC1HWC0, `stride`, `dilation`, `pad_list`, groups",
)
def convolve(op: Operation, x: Node, weights: Node) -> Node:
    # On a GPU, MindSpore turns the tensors to NHWC and leaves `format` as the user gave it.
    stated = "NHWC" if op.tensors[0].format == "NHWC" else op.setting("format", str, "NHWC")
    layout = op.setting("data_format", str, stated)
    weights = cast(weights, x.dtype)
    if (x.rank, weights.rank) == (5, 6):
        return _convolve_blocks(op, x, weights)
    if (x.rank, weights.rank) != (4, 4):
        raise GraphError(f"cannot convolve {x} with {weights}")
    if layout == "NCHW":
        return _convolve(op, x, weights, _slides(op, (2, 3), weights.shape[2:], "pad_list"), 1)
    slides = _slides(op, (1, 2), weights.shape[1:3], "pad_list")
    # MindSpore may leave `pad_list` in place after it has put a PadAkg in front.
    bare = [replace(slide, before=0, after=0) for slide in slides]
    counts = [[s.count(x.shape[s.axis]) for s in choice] for choice in (slides, bare)]
    if counts[0] != list(op.result.shape[1:3]) == counts[1]:
        slides = bare
    return _convolve(op, x, move_axis(weights, 3, 1), slides, 3)


def _convolve(op: Operation, x: Node, weights: Node, slides: list[Slide], axis: int) -> Node:
    """Fixed numbers of channels tell the groups. Others must agree with the attribute."""
    outputs, per_group = weights.shape[:2]
    if not all(isinstance(size, int) for size in (outputs, per_group, x.shape[axis])):
        groups = max(1, op.integer("groups", op.integer("group", 1)))
        message = f"the channels of the input and the weights do not make {groups} groups"
        x = op.sizes.conform_axis(x, axis, per_group * groups, message)
        weights = op.sizes.conform_axis(weights, 0, outputs // groups * groups, message)
    return convolution(x, weights, slides, axis)


def _convolve_blocks(op: Operation, x: Node, weights: Node) -> Node:
    """x is [N, C/c, H, W, c], and the weights are [O/o, C/c, KH, KW, c, o]."""
    slides = _slides(
        op, (2, 3), weights.shape[2:4], "pad" if op.integers("pad", []) else "pad_list"
    )
    if not op.flag("is_depth_wise"):
        return labelled_product(sliding_windows(x, slides), "nChwcyx", weights, "OCyxco", "nOhwo")
    outer, _, height, width, _, inner = weights.shape
    if inner != x.shape[4] and isinstance(inner, int):
        channels = merge_axes(transpose(x, (0, 2, 3, 1, 4)), 3)
        x = move_axis(to_blocks(channels, 3, inner), 3, 1)
    taps = reshape(weights, (outer, height, width, inner))
    return labelled_product(sliding_windows(x, slides), "nChwcyx", taps, "Cyxc", "nChwc")


@operator(
    "Pool2D",
    "x",
    "`pool_type` max, avg; `data_layout`, `global`, `kernel_size`, `strides`, `pad`, `round_mode`",
)
def pool_image(op: Operation, x: Node) -> Node:
    kind, layout = (
        op.setting("pool_type", str),
        Layout.parse(op.setting("data_layout", str, "NCHW")),
    )
    layout.check(x)
    if kind not in ("max", "avg") or not {"H", "W"} <= {*layout.axes} - {*layout.blocks}:
        raise GraphError(f"cannot take the {quoted(kind)} over the layout {layout.letters}")
    reducer, x = ("max", x) if kind == "max" else ("add", widen(x))
    axes = layout.letters.index("H"), layout.letters.index("W")
    if op.flag("global"):
        pooled, taps = reduce(reducer, x, axes, keepdims=True), volume(x.shape[k] for k in axes)
    else:
        kernel, widths = _pair(op, "kernel_size"), _widths(op, "pad")
        settings = axes, kernel, _pair(op, "strides", [1]), (1, 1), widths[:2], widths[2:]
        slides = [Slide(*row) for row in zip(*settings, strict=True)]
        if op.integer("round_mode", 0):
            slides = [slide.rounded_up(x.shape[slide.axis]) for slide in slides]
        pooled, taps = pool(reducer, x, slides), volume(kernel)
    return pooled if kind == "max" else pooled / size_value(taps, pooled.dtype)
