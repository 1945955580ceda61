"""Convolution and pooling in any number of dimensions, over a view of sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright.errors import GraphError
from fusewright.graph.dtypes import Number
from fusewright.graph.index import Size, at_most, coordinates, exact_quotient, maximum
from fusewright.graph.nodes import Node, view
from fusewright.graph.primitives import identity
from fusewright.graph.reductions import reduce
from fusewright.graph.views import pad
from fusewright.operators.products import labelled_product
from fusewright.operators.shapes import merge_axes, split_axis


@dataclass(frozen=True)
class Slide:
    """How a window of `size` taps moves along one axis, padded `before` and `after`.

    `windows` gives their count where the caller knows it, since a symbolic one has many spellings.
    """

    axis: int
    size: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0
    windows: Size | None = None

    def __post_init__(self) -> None:
        if any(at_most(number, 0) for number in (self.size, self.stride, self.dilation)):
            raise GraphError("a window's size, stride and dilation must be positive")

    @property
    def span(self) -> Size:
        """The elements from the first tap to the last."""
        return (self.size - 1) * self.dilation + 1

    def slack(self, length: Size) -> Size:
        """How far the window can move along an axis of this length."""
        return self.before + length + self.after - self.span

    def count(self, length: Size) -> Size:
        if self.windows is not None:
            return self.windows
        return maximum(self.slack(length) // self.stride + 1, 0)

    def rounded_up(self, length: Size) -> Slide:
        """With enough padding for a last window that only partly fits."""
        return replace(self, after=self.after + -self.slack(length) % self.stride)


def sliding_windows(x: Node, slides: Sequence[Slide], fill: Number = 0) -> Node:
    """Each slide's axis counts its windows, and a new last axis for each slide counts the taps."""
    before: list[Size] = [0] * x.rank
    after, shape = list(before), list(x.shape)
    for slide in slides:
        before[slide.axis], after[slide.axis] = slide.before, slide.after
        shape[slide.axis] = slide.count(x.shape[slide.axis])
    shape += [slide.size for slide in slides]
    position = list(coordinates(shape))
    for slide, tap in zip(slides, position[x.rank :], strict=True):
        position[slide.axis] = position[slide.axis] * slide.stride + tap * slide.dilation
    return view(pad(x, before, after, fill), shape, position[: x.rank])


def pool(reducer: str, x: Node, slides: Sequence[Slide]) -> Node:
    """Reduces each window. Padding does not count."""
    windows = sliding_windows(x, slides, identity(reducer, x.dtype))
    return reduce(reducer, windows, range(x.rank, windows.rank))


def convolution(x: Node, weights: Node, slides: Sequence[Slide], channel_axis: int = 1) -> Node:
    """Correlates x with `weights[outputs, channels of a group, *taps]`, and keeps x's layout.

    The number of groups follows from the channels. For halves the result is float32.
    """
    outputs, per_group = weights.shape[:2]
    groups = exact_quotient(x.shape[channel_axis], per_group)
    per_output = None if groups is None else exact_quotient(outputs, groups)
    if groups is None or per_output is None:
        raise GraphError(f"weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    windows = split_axis(sliding_windows(x, slides), channel_axis, (groups, per_group))
    before, after = range(channel_axis), range(channel_axis + 1, x.rank)
    taps = range(x.rank, x.rank + len(slides))
    product = labelled_product(
        windows,
        [*before, "group", "in", *after, *taps],
        split_axis(weights, 0, (groups, per_output)),
        ["group", "out", "in", *taps],
        [*before, "group", "out", *after],
    )
    return merge_axes(product, channel_axis)
