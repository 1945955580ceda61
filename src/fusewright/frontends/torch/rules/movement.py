"""Operators that copy elements to fixed places. Views need no rules: see `region.Traced`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.rules.registry import Site, Value, as_node, rule
from fusewright.frontends.torch.tensors import Strided
from fusewright.graph import views
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, at_most, coordinates, flatten, maximum, minimum, unflatten
from fusewright.graph.nodes import Iota, Node, constant, view, where
from fusewright.graph.reductions import scatter
from fusewright.operators import shapes
from fusewright.operators.arithmetic import equal


@rule("view_copy")
def reshape(site: Site, x: Node, size: Any) -> Node:
    if not isinstance(size, list):
        raise UnsupportedError("it reads the bits as another type")
    if x.size == site.result.span:
        return views.reshape(x, site.shape)
    return view(x, site.shape, unflatten(flatten(coordinates(site.shape), site.shape), x.shape))


@rule("cat")
def concatenate(site: Site, parts: Sequence[Node], dim: int = 0) -> Node:
    others = [1 if k == dim % len(site.shape) else size for k, size in enumerate(site.shape)]
    filled = [site.aligned(as_node(x, site.dtype), others) for x in parts if x.size != 0]
    return views.concatenate(filled, dim)


@rule("stack")
def stack(site: Site, parts: Sequence[Node], dim: int = 0) -> Node:
    shape = [size for k, size in enumerate(site.shape) if k != dim % len(site.shape)]
    return shapes.stack([site.aligned(as_node(x, site.dtype), shape) for x in parts], dim)


@rule("pixel_shuffle")
def pixel_shuffle(site: Site, x: Node, factor: int) -> Node:
    """PyTorch's decompositions of both shuffles have sizes that divide by quotients of symbols."""
    *batch, channel, row, column = coordinates(site.shape)
    source = (channel * factor + row % factor) * factor + column % factor
    return view(x, site.shape, [*batch, source, row // factor, column // factor])


@rule("pixel_unshuffle")
def pixel_unshuffle(site: Site, x: Node, factor: int) -> Node:
    *batch, channel, row, column = coordinates(site.shape)
    place = row * factor + channel // factor % factor, column * factor + channel % factor
    return view(x, site.shape, [*batch, channel // factor**2, *place])


@rule("repeat")
def repeat(site: Site, x: Node, repeats: Sequence[Size]) -> Node:
    return shapes.tile(x, repeats)


@rule("flip")
def flip(site: Site, x: Node, dims: Sequence[int]) -> Node:
    for dim in dims if x.rank else ():
        x = views.flip(x, dim)
    return x


@rule("constant_pad_nd")
def pad(site: Site, x: Node, widths: Sequence[Size], value: Value = 0) -> Node:
    """The widths come in pairs from the last dimension. A negative one crops."""
    unpadded: list[Size] = [0] * (x.rank - len(widths) // 2)
    before, after = ([*unpadded, *widths[side::2][::-1]] for side in (0, 1))
    return shapes.pad_or_crop(x, before, after, as_node(value, x.dtype))


def _from_start(position: Size, length: Size) -> Size:
    if at_most(0, position):
        return position
    if at_most(position, -1):
        return position + length
    raise UnsupportedError(f"the sign of the position {position} is unknown")


@rule("slice_scatter")
def slice_scatter(
    site: Site,
    base: Node,
    value: Node,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Node:
    if not isinstance(step, int):
        raise UnsupportedError("its step varies")
    length = base.shape[dim]
    starts: list[Size] = [0] * base.rank
    steps = [1] * base.rank
    starts[dim], steps[dim] = minimum(maximum(_from_start(start or 0, length), 0), length), step
    return views.overwrite(base, as_node(value, base.dtype), starts, steps)


@rule("select_scatter")
def select_scatter(site: Site, base: Node, value: Node, dim: int, index: Size) -> Node:
    return slice_scatter(site, base, shapes.expand_dims(value, dim), dim, index)


@rule("diagonal_scatter")
def diagonal_scatter(
    site: Site, base: Node, value: Node, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Node:
    """The diagonal is the last axis of `value`."""
    if value.size == 0:
        return base
    at, rows, columns = coordinates(base.shape), dim1 % base.rank, dim2 % base.rank
    others = [i for k, i in enumerate(at) if k not in (rows, columns)]
    along = minimum(at[rows if offset >= 0 else columns], value.shape[-1] - 1)
    distance = Iota(base.shape, DType.int64, (), at[columns] - at[rows])
    spread = view(as_node(value, base.dtype), base.shape, [*others, along])
    return where(equal(distance, offset), spread, base)


@rule("slice_backward")
def slice_gradient(site: Site, gradient: Node, sizes: Sequence[Size], *place: Any) -> Node:
    return slice_scatter(site, constant(0, site.dtype, site.shape), gradient, *place)


@rule("select_backward")
def select_gradient(site: Site, gradient: Node, sizes: Sequence[Size], *place: Any) -> Node:
    return select_scatter(site, constant(0, site.dtype, site.shape), gradient, *place)


@rule("as_strided_scatter", has_library=True)
def strided_scatter(
    site: Site,
    base: Node,
    value: Node,
    size: Sequence[Size],
    stride: Sequence[Size],
    storage_offset: Size | None = None,
) -> Node:
    whole = site.result
    if (
        not whole.is_dense
        or not isinstance(start := site.examples[0].storage_offset(), int)
        or start
    ):
        raise UnsupportedError("its tensor is a part of a larger one")
    part = Strided(base.dtype, tuple(size), tuple(stride))
    offsets = Iota(part.shape, DType.int64, (), part.offsets() + (storage_offset or 0))
    flat = views.reshape(whole.store(base), [base.size])
    written = scatter(None, flat, offsets, as_node(value, base.dtype), 0)
    return whole.load(views.reshape(written, whole.stored_shape))
