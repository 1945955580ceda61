"""Fourier transforms, as products with a table of sines and cosines that is computed once."""

from __future__ import annotations

import math

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, cast, iota, where
from fusewright.graph.views import narrow, normal_axis
from fusewright.operators.arithmetic import equal, widen
from fusewright.operators.products import labelled_product
from fusewright.operators.shapes import expand_dims, move_axis, stack
from fusewright.operators.windows import Slide, sliding_windows


def _transform(site: Site, x: Node, length: int, is_inverse: bool, is_onesided: bool) -> Node:
    """Along the axis before the last, which holds the real part and maybe the imaginary one."""
    if not 0 < length <= limits.FOURIER_LENGTH:
        raise UnsupportedError(f"its length must be from 1 to {limits.FOURIER_LENGTH}")
    if (parts := site.sizes.fixed(x.shape[-1])) not in (1, 2):
        raise GraphError("its last axis must have one or two elements")
    half, is_real = length // 2 + 1, is_inverse and is_onesided
    read = site.sizes.clamped(x.shape[-2], 0, half if is_real else length)
    shape = [read, half if is_onesided and not is_inverse else length]
    turns = apply("rem", iota(shape, 0) * iota(shape, 1), length)
    angles = cast(turns, DType.float64) * (math.tau / length * (1 if is_inverse else -1))
    cos, sin = (apply(name, angles) / (length if is_inverse else 1) for name in ("cos", "sin"))
    # At quarter turns one part is exactly 0, on whose sign a phase may depend.
    sin = where(equal(apply("rem", turns * 2, length), 0), 0, sin)
    cos = where(equal(apply("rem", turns * 4, length * 2), length), 0, cos)
    table = stack([stack([cos, sin], 2), stack([-sin, cos], 2)][:parts], 1)
    if is_real:  # each frequency but the first and the middle one stands for its mirror image too
        frequency = iota([read, 1, 1, 1], 0)
        table = narrow(
            where(equal(frequency, 0) | equal(frequency * 2, length), table, table * 2), 3, 0, 1
        )
    batch, signal = range(x.rank - 2), narrow(narrow(widen(x), -2, 0, read), -1, 0, parts)
    table = cast(table, signal.dtype)
    y = labelled_product(signal, [*batch, *"tp"], table, "tpfq", [*batch, *"fq"])
    return cast(y, x.dtype)


@rule("DFT")
def fourier(
    site: Site,
    x: Node,
    length: Node | None = None,
    axis: Node | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    given = (-2 if site.opset >= 20 else 1) if axis is None else axis
    along = normal_axis(site.fixed(given)[0] if isinstance(given, Node) else given, x.rank)
    if along == x.rank - 1:
        raise GraphError("the last axis holds the parts of a complex number")
    own = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    count = site.fixed(length)[0] if length else site.sizes.fixed(own)
    y = _transform(site, move_axis(x, along, -2), count, bool(inverse), bool(onesided))
    return move_axis(y, -2, along)


@rule("STFT")
def short_time_fourier(
    site: Site,
    x: Node,
    step: Node,
    window: Node | None = None,
    length: Node | None = None,
    *,
    onesided: int = 1,
) -> Node:
    x = expand_dims(x, 2) if x.rank == 2 else x
    size = (
        site.fixed(length)[0]
        if length
        else site.sizes.fixed((window or x).shape[0 if window else 1])
    )
    slide = Slide(1, size, *site.fixed(site.scalar(step)))
    site.sizes.require(size, x.shape[1], "its window is longer than the signal")
    frames = move_axis(sliding_windows(x, [slide]), -1, -2)
    if window:
        frames = frames * expand_dims(site.sizes.conform(window, [size]), 1)
    return _transform(site, frames, size, False, bool(onesided))
