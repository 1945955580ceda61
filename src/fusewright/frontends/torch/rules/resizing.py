"""`interpolate` and `grid_sample`, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.resizing import CUBIC, LINEAR, NEAREST_EXACT
from fusewright.frontends.torch.rules.registry import Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, ceil_div, exact_quotient, maximum, minimum
from fusewright.graph.nodes import Node, apply, cast, constant, iota, size_value, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import reshape, take
from fusewright.operators import resizing, sampling
from fusewright.operators.arithmetic import equal, widen
from fusewright.operators.shapes import split_axis
from fusewright.operators.windows import Slide

_WIDEST_UNROLLED = 16  # taps of a gradient
_EXACT = 1 << 20  # rounding moves a position by less than the length of its axis over this


@dataclass(frozen=True)
class _Resizing:
    """One axis, from `old` elements to `new`. Positions are rounded as eager rounds them."""

    name: str
    old: Size
    new: Size
    align_corners: bool
    scale: float
    dtype: DType

    @property
    def radius(self) -> int:
        return 1 if self.name in LINEAR else 2 if self.name in CUBIC else 0

    @property
    def factor(self) -> int:
        """How many times longer the axis gets, if that is a whole number, and otherwise 0."""
        times = exact_quotient(self.new, self.old)
        is_even = self.scale in (0, times) and not self.align_corners
        return times if is_even and isinstance(times, int) else 0

    @property
    def repeats(self) -> bool:
        """Only a power of two is sure to give each element equally many copies."""
        return not self.radius and self.factor.bit_count() == 1

    @property
    def rounds_alike(self) -> bool:
        """Whether a step in float64 is sure to find the same nearest elements as one in float32."""
        if self.repeats or math.frexp(self.scale)[0] == 0.5:
            return True
        if not isinstance(self.old, int) or not isinstance(self.new, int):
            return False
        step = 1 / self.scale if self.scale > 0 else self.old / self.new
        at = np.arange(self.new) + 0.5 * (self.name in NEAREST_EXACT)
        wide, narrow = (at * step).astype(np.float32), at.astype(np.float32) * np.float32(step)
        return np.array_equal(np.floor(wide), np.floor(narrow))

    @property
    def step(self) -> Node:
        old, new = (size_value(n - self.align_corners, self.dtype) for n in (self.old, self.new))
        if self.scale > 0 and not self.align_corners:
            return constant(1 / self.scale, self.dtype)
        return where(new > 0, old / new, 0)

    def taps(self, results: Node) -> resizing.Taps:
        at = cast(results, self.dtype)
        if not self.radius:
            at = (at + 0.5 if self.name in NEAREST_EXACT else at) * self.step
            return [(cast(at, DType.int64), constant(1, self.dtype))]
        at = at * self.step if self.align_corners else (at + 0.5) * self.step - 0.5
        taps = resizing.Filter(self.radius).taps(at if self.radius > 1 else apply("max", at, 0))
        if self.radius > 1:
            return taps
        # Where the length stays, eager reads no neighbour, so an infinity does not spread.
        stays = equal(size_value(self.old), size_value(self.new))
        return [(where(stays, results, index), weight) for index, weight in taps]

    def forward(self, x: Node, axis: int) -> Node:
        if self.repeats:
            return resizing.repeat(x, axis, self.factor)
        taps = self.taps(iota([self.new], 0))
        return resizing.resample(widen(x), axis, taps) if self.radius else take(x, taps[0][0], axis)

    def backward(self, gradient: Node, axis: int) -> Node:
        if self.repeats:
            return reduce("add", split_axis(gradient, axis, [self.old, self.factor]), [axis + 1])
        if self.radius and 0 < self.factor * self.radius <= _WIDEST_UNROLLED // 2:
            margin = self.factor * self.radius - self.factor // 2
            size = self.factor + 2 * margin
            slide = Slide(axis, size, self.factor, before=margin, after=margin, windows=self.old)
            return resizing.periodic_gradient(gradient, slide, self.taps)
        # An element is read from the positions within the radius.
        width, highest = (
            max(2 * self.radius, 1),
            iota([self.old], 0, self.dtype) + max(self.radius, 1),
        )
        centre = 0.5 * (not self.align_corners and (self.radius > 0 or self.name in NEAREST_EXACT))
        end = (highest + centre * bool(self.radius)) / self.step - centre
        last = where(self.step > 0, cast(end, DType.int64) + 1, size_value(self.new))
        if self.scale > 0 and not self.align_corners:
            span: Size = math.floor(width * self.scale + 1 / 16) + self.new // (_EXACT // 16)
        else:
            old = maximum(self.old - self.align_corners, 1)
            span = (width * self.new + ceil_div(old * self.new, _EXACT)) // old
        depth = minimum(span + 1, self.new)
        return resizing.resample_gradient(gradient, axis, last, depth, self.taps)


@rule("fusewright::resize")
def resize(
    site: Site,
    x: Node,
    size: object,
    name: str,
    align_corners: bool,
    scales: Sequence[float],
    is_gradient: bool,
    is_ambiguous: bool,
) -> Node:
    if is_ambiguous:
        raise UnsupportedError("PyTorch's own kernels differ at its scale or its length")
    if not x.dtype.is_float and (name in LINEAR + CUBIC or x.dtype is not DType.uint8):
        raise UnsupportedError("PyTorch resizes integers in fixed point, or not at all")
    if is_gradient and name in CUBIC and x.shape == site.shape:
        return x
    dtype = DType.float64 if x.dtype is DType.float64 and name in LINEAR + CUBIC else DType.float32
    # The last axis needs gathers of single elements, so it goes where the tensor is smallest.
    olds, news = (site.shape, x.shape) if is_gradient else (x.shape, site.shape)
    axes = [
        (axis, _Resizing(name, olds[axis], news[axis], align_corners, scale, dtype))
        for axis, scale in enumerate(scales, 2)
    ]
    is_wide = x.dtype is DType.float64 and dtype is DType.float32 and not is_gradient
    if is_wide and not all(one.rounds_alike for _, one in axes):
        raise UnsupportedError("PyTorch's own kernels differ on which element is nearest")
    if is_gradient and all(one.repeats for _, one in axes):
        blocks = [size for _, one in axes for size in (one.old, one.factor)]
        copies = reshape(widen(x), [*x.shape[:2], *blocks])
        return reduce("add", copies, range(3, copies.rank, 2))
    for axis, one in axes if is_gradient else reversed(axes):
        x = one.backward(widen(x), axis) if is_gradient else one.forward(x, axis)
    return x


@rule("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    site: Site, x: Node, grid: Node, mode: int, padding: int, align_corners: bool
) -> Node:
    if not x.dtype.is_float or grid.dtype is not x.dtype or (mode == 2 and x.rank == 5):
        raise UnsupportedError("PyTorch refuses its arguments")
    smoothing = (resizing.Filter(1), None, resizing.Filter(2))[mode]
    grid = site.aligned(grid, [x.shape[0], *[1] * (grid.rank - 1)])
    return sampling.grid_sample(
        x, grid, smoothing, get_args(sampling.Padding)[padding], align_corners
    )


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward", has_library=True)
def grid_sample_gradients(
    site: Site,
    gradient: Node,
    x: Node,
    grid: Node,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: object,
) -> tuple[Node, Node]:
    if mode == 2:
        raise UnsupportedError("its filter is cubic")
    grid = site.aligned(grid, [x.shape[0], *[1] * (grid.rank - 1)])
    gradient = site.aligned(gradient, [*x.shape[:2], *grid.shape[1:-1]])
    return sampling.grid_sample_gradients(
        gradient, x, grid, mode == 0, get_args(sampling.Padding)[padding], align_corners
    )
