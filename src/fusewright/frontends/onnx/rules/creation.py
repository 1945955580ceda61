"""Constants, shapes, ranges and random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.errors import GraphError
from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.frontends.onnx.values import Narrow, Tensor, plain_type, values_of
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape, Size, ceil_div, coordinates
from fusewright.graph.nodes import (
    Iota,
    Node,
    apply,
    broadcast_to,
    cast,
    constant,
    iota,
    size_value,
    where,
)
from fusewright.operators import noise
from fusewright.operators.arithmetic import equal, widen
from fusewright.operators.shapes import stack

_LISTED_TYPES = {"value_int": "i8", "value_ints": "i8", "value_float": "f4", "value_floats": "f4"}


@rule("Constant")
def literal(site: Site, **attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    if isinstance(value, Node | Narrow):
        return value
    return site.trace.weight(np.array(value, _LISTED_TYPES[name]))


@rule("ConstantOfShape")
def filled(site: Site, shape: Node, *, value: Tensor | None = None) -> Tensor:
    filler = site.scalar(values_of(value)) if value else constant(0, DType.float32)
    made = broadcast_to(filler, site.lengths(shape))
    return Narrow(made, value.dtype) if isinstance(value, Narrow) else made


@rule("Shape", narrow="taken")
def shape_of(site: Site, x: Tensor, *, start: int = 0, end: int | None = None) -> Node:
    sizes = values_of(x).shape[start:end]
    if not sizes:
        return constant(0, DType.int64, [0])
    if (key := ("shape", sizes)) not in site.trace.shared:
        site.trace.shared[key] = stack([size_value(size) for size in sizes], 0)
    made: Node = site.trace.shared[key]
    return made


@rule("Size", narrow="taken")
def size_of(site: Site, x: Tensor) -> Node:
    return size_value(values_of(x).size)


@rule("Range")
def arange(site: Site, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    dtype, trace = start.dtype, site.trace
    start, limit, delta = (widen(site.scalar(x)) for x in (start, limit, delta))
    first, end, step = (trace.known(x) if dtype.is_integer else None for x in (start, limit, delta))
    if first is not None and end is not None and step is not None:
        (by,) = site.fixed(delta)
        if not by:
            raise GraphError("its step is 0")
        span = (end.item() - first.item()) * (1 if by > 0 else -1)
        count: Size = ceil_div(span, abs(by)) if site.sizes.at_most(0, span) else 0
        index = first.item() + coordinates([count])[0] * by
        return cast(Iota((count,), DType.int64, (), index), dtype)
    steps = cast(limit - start, DType.float64) / cast(delta, DType.float64)
    count = trace.count(apply("max", cast(apply("ceil", steps), DType.int64), 0))
    return cast(start + iota([count], 0, start.dtype) * delta, dtype)


@rule("EyeLike")
def eye(site: Site, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    rows, columns = x.shape
    is_on = equal(iota([rows, 1], 0) + k, iota([1, columns], 1))
    return cast(is_on, plain_type(dtype) if dtype else x.dtype)


def _key(seed: float | None) -> Node:
    return noise.fresh_key([] if seed is None else [1, int(np.float64(seed).view(np.uint64))])


def _described(
    site: Site, like: Node | None, shape: Sequence[int], dtype: int | None
) -> tuple[Shape, DType]:
    kind = plain_type(dtype) if dtype else like.dtype if like else DType.float32
    return like.shape if like else tuple(site.lengths(shape)), kind


@rule("RandomNormal", "RandomNormalLike")
def normal(
    site: Site,
    like: Node | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Node:
    sizes, kind = _described(site, like, shape, dtype)
    return cast(cast(noise.normal(sizes, _key(seed)), kind.widened) * scale + mean, kind)


@rule("RandomUniform", "RandomUniformLike")
def uniform(
    site: Site,
    like: Node | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Node:
    sizes, kind = _described(site, like, shape, dtype)
    return cast(widen(noise.uniform(sizes, _key(seed), kind)) * (high - low) + low, kind)


@rule("Dropout", since=7)
def dropout(
    site: Site, x: Node, rate: Node | None = None, is_training: Node | None = None, **settings: Any
) -> list[Node]:
    if is_training is None or site.trace.known(is_training) == np.False_:
        return [x, constant(True, DType.bool if site.opset >= 10 else x.dtype, x.shape)]
    share = cast(site.scalar(rate), DType.float32) if rate else constant(0.5, DType.float32)
    share = where(site.scalar(is_training), share, 0)
    is_kept = noise.uniform(x.shape, _key(settings.get("seed")), DType.float32) >= share
    scaled = widen(x) / (1 - cast(share, x.dtype.widened))
    return [cast(where(is_kept, scaled, 0), x.dtype), is_kept]
