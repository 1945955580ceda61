"""Resizing, and sampling at positions that come from data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.rules.indexing import checked
from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, exact_quotient
from fusewright.graph.nodes import Node, apply, cast, constant, iota, size_value, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import reshape, take
from fusewright.operators import resizing, sampling
from fusewright.operators.arithmetic import clip, widen
from fusewright.operators.indexing import in_range
from fusewright.operators.quantisation import saturate
from fusewright.operators.shapes import expand_dims, move_axis, select, stack

_REAL = DType.float32  # ONNX Runtime finds positions in this type, whatever the tensor's
_RADII = {"linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}


@dataclass(frozen=True)
class _Resize:
    """The attributes of Resize that bear on one axis."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    def positions(self, length: Size, count: Size, scale: Node, region: Sequence[Node]) -> Node:
        at, old, new = iota([count], 0, _REAL), size_value(length, _REAL), size_value(count, _REAL)
        centred = (at + 0.5) / scale - 0.5
        match self.coordinate_transformation_mode:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + old / 2 * (1 - new / (scale * old))
            case "pytorch_half_pixel":
                return where(new > 1, centred, 0)
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "asymmetric":
                return at / scale
            case "align_corners":
                return where(new > 1, at * (old - 1) / (new - 1), 0)
            case "tf_crop_and_resize":
                start, end = region
                span = (end - start) * (old - 1)
                return start * (old - 1) + where(new > 1, at * span / (new - 1), span / 2)
        raise GraphError(f"{self.coordinate_transformation_mode!r} is no way to map coordinates")

    def repeats(self, times: Size | None) -> bool:
        """Whether a whole factor gives each element that many copies."""
        way = self.coordinate_transformation_mode, self.nearest_mode.partition("_")[0]
        ways = ("asymmetric", "floor"), ("half_pixel", "round"), ("pytorch_half_pixel", "round")
        return self.mode == "nearest" and isinstance(times, int) and times > 0 and way in ways

    def along(self, site: Site, x: Node, axis: int, at: Node, scale: Node) -> Node:
        if self.mode == "nearest":
            rounding, shift = {
                "round_prefer_floor": ("ceil", -0.5),
                "round_prefer_ceil": ("floor", 0.5),
                "floor": ("floor", 0),
                "ceil": ("ceil", 0),
            }[self.nearest_mode]
            return take(x, cast(apply(rounding, at + shift), DType.int64), axis)
        stretch = max(1.0, 1 / float(site.trace.numbers(scale))) if self.antialias else 1
        if stretch > limits.PIECES / 16:
            raise UnsupportedError(f"it smooths over more than {limits.PIECES // 16} elements")
        taps = resizing.Filter(_RADII[self.mode], self.cubic_coeff_a, stretch).taps(at)
        if self.exclude_outside:
            taps = [(i, where(in_range(i, x.shape[axis]), weight, 0)) for i, weight in taps]
        is_uneven = self.exclude_outside or self.antialias
        return resizing.resample(x, axis, resizing.normalised(taps) if is_uneven else taps)


@rule("Resize", since=11)
def resize(
    site: Site,
    x: Node,
    region: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **settings: Any,
) -> Node:
    way, dtype = _Resize(**settings), x.dtype
    chosen = site.axes(range(x.rank) if axes is None else axes, x.rank)
    targets = _targets(site, [x.shape[k] for k in chosen], scales, sizes, keep_aspect_ratio_policy)
    is_cropped = way.coordinate_transformation_mode == "tf_crop_and_resize"
    if way.mode != "nearest":
        x = widen(x) if dtype.is_float else cast(x, _REAL)
    for number, axis in reversed(list(enumerate(chosen))):
        (count, scale), length = targets[number], x.shape[axis]
        times, known = exact_quotient(count, length), site.trace.known(scale)
        is_whole = known is not None and known == times
        if is_whole and not is_cropped and (times == 1 or way.repeats(times)):
            x = resizing.repeat(x, axis, site.sizes.fixed(times or 1))
            continue
        places = (number, number + len(chosen)) if is_cropped else ()
        ends = [cast(select(region, 0, k), _REAL) for k in places if region]
        at = way.positions(length, count, scale, ends)
        x = way.along(site, x, axis, at, scale)
        if is_cropped:
            is_outside = (at < 0) | (at > size_value(length - 1, _REAL))
            x = where(resizing.along(is_outside, x, axis), way.extrapolation_value, x)
    return cast(x, dtype) if dtype.is_float or x.dtype is dtype else saturate(x, None, dtype)


def _targets(
    site: Site, lengths: Sequence[Size], scales: Node | None, sizes: Node | None, policy: str
) -> list[tuple[Size, Node]]:
    """The new length and the scale of each axis."""
    olds = [size_value(length, _REAL) for length in lengths]
    if sizes is None or sizes.size == 0:
        if scales is None or not all(0 < x < math.inf for x in site.trace.numbers(scales).flat):
            raise GraphError("it needs sizes, or scales that are positive")
        factors = [constant(x, _REAL) for x in site.trace.numbers(scales).tolist()]
        counts = [
            cast(old * factor, DType.int64) for old, factor in zip(olds, factors, strict=True)
        ]
        return list(zip(map(site.trace.count, counts), factors, strict=True))
    wanted = site.lengths(sizes)
    factors = [
        size_value(new, _REAL) / old
        if (times := exact_quotient(new, length)) is None
        else size_value(times, _REAL)
        for new, old, length in zip(wanted, olds, lengths, strict=True)
    ]
    if policy == "stretch":
        return list(zip(wanted, factors, strict=True))
    factor = reduce({"not_larger": "min", "not_smaller": "max"}[policy], stack(factors, 0), [0])
    return [(site.trace.count(cast(old * factor + 0.5, DType.int64)), factor) for old in olds]


@rule("Upsample", since=9)
def upsample(site: Site, x: Node, scales: Node, *, mode: str = "nearest") -> Node:
    way = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", "mode": mode}
    return resize(site, x, None, scales, None, axes=None, keep_aspect_ratio_policy="stretch", **way)


@rule("GridSample")
def grid_sample(
    site: Site,
    x: Node,
    grid: Node,
    *,
    mode: str = "linear",
    padding_mode: sampling.Padding = "zeros",
    align_corners: int = 0,
) -> Node:
    if padding_mode not in get_args(sampling.Padding) or not 2 < x.rank < 7:
        raise GraphError("its padding is unknown, or its input has too few or too many axes")
    grid = site.sizes.conform(grid, [x.shape[0], *[None] * (x.rank - 2), x.rank - 2])
    smoothing = None if mode == "nearest" else resizing.Filter(_RADII[mode])
    real = x if x.dtype.is_float else cast(x, DType.float64)
    return cast(
        sampling.grid_sample(real, grid, smoothing, padding_mode, bool(align_corners)), x.dtype
    )


@rule("RoiAlign")
def pool_regions(
    site: Site,
    x: Node,
    boxes: Node,
    images: Node,
    *,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    mode: str = "avg",
    coordinate_transformation_mode: str | None = None,
) -> Node:
    if mode != "avg":
        raise UnsupportedError(f"its mode {mode!r} is not supported")
    way = coordinate_transformation_mode or ("half_pixel" if site.opset >= 16 else "")
    boxes = widen(site.sizes.conform(boxes, [*images.shape, 4])) * spatial_scale
    boxes = reshape(
        boxes - 0.5 if way == "half_pixel" else boxes, [1, *images.shape, 1, 1, 1, 1, 4]
    )
    images = reshape(checked(site, images, x.shape[0]), boxes.shape[:-1])
    taps, one = [[(images, constant(1, boxes.dtype))]], constant(1, boxes.dtype)
    for k, bins in enumerate(site.lengths([output_height, output_width])):
        start, end = (select(boxes, -1, 1 - k + corner) for corner in (0, 2))
        width = end - start if way == "half_pixel" else apply("max", end - start, 1)
        width /= size_value(bins, width.dtype)
        samples = one * sampling_ratio if sampling_ratio > 0 else apply("ceil", width)
        most = reduce("max", cast(samples, DType.int64), range(samples.rank))
        shape: list[Size] = [1] * 6
        shape[2 + k], shape[4 + k] = bins, site.trace.count(apply("max", most, 0))
        sample, length = iota(shape, 4 + k, one.dtype), size_value(x.shape[2 + k], one.dtype)
        at = start + (iota(shape, 2 + k, one.dtype) + (sample + 0.5) / samples) * width
        is_counted = (sample < samples) & (at >= -1) & (at <= length)
        own = resizing.Filter(1).taps(clip(at, 0, length - 1))
        taps.append([(index, where(is_counted, weight / samples, 0)) for index, weight in own])
    values = sampling.mix(expand_dims(move_axis(x, 0, 1), 0), taps)
    return cast(move_axis(select(reduce("add", values, [4, 5]), 0, 0), -1, 1), x.dtype)
