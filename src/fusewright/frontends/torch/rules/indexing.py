"""Operators whose positions come from data. An index out of range raises, as it does in eager.

On a GPU, scatters are left to PyTorch: ours fuse with nothing, and take their updates in order.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.rules.elementwise import scaled
from fusewright.frontends.torch.rules.registry import BadIndexError, Site, Value, as_node, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.layout import inverse
from fusewright.graph.nodes import Node, broadcast_to, cast, constant, size_value, where
from fusewright.graph.primitives import identity
from fusewright.graph.reductions import scatter
from fusewright.graph.views import normal_axis, reshape, take, transpose, window
from fusewright.operators.arithmetic import equal, floor_divide, widen
from fusewright.operators.indexing import as_positions, in_range, scatter_wide, take_along
from fusewright.operators.shapes import expand_dims, merge_axes, with_rank

_REDUCERS = {"add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul"}
_REDUCERS |= {"amax": "max", "amin": "min"}
_BOOL_REDUCERS = {"add": "max", "mul": "min"}


def _wrapped(indices: Node, size: Size) -> Node:
    """A negative index counts from the end."""
    indices = as_positions(indices)
    return where(indices < 0, indices + size_value(size), indices)


def checked(site: Site, indices: Node, size: Size) -> Node:
    indices = as_positions(indices)
    extent = f" for a dimension of size {size}" if isinstance(size, int) else ""
    site.refuse(~in_range(indices, size), BadIndexError, f"an index is out of range{extent}")
    return indices


def _scatter(
    reducer: str | None,
    base: Node,
    indices: Node,
    updates: Value,
    axis: int,
    is_elementwise: bool = False,
) -> Node:
    if reducer and base.dtype is DType.bool:
        reducer = _BOOL_REDUCERS.get(reducer, reducer)
    updates = as_node(updates, base.dtype)
    if reducer and not is_elementwise:
        return scatter_wide(reducer, base, indices, widen(updates), axis)
    return scatter(reducer, base, indices, updates, axis, is_elementwise)


@rule("embedding")
def embedding(site: Site, table: Node, indices: Node, *_: object) -> Node:
    return take(table, checked(site, indices, table.shape[0]), 0)


@rule("embedding_dense_backward", has_library=True)
def embedding_gradient(
    site: Site, gradient: Node, indices: Node, rows: Size, padding: Size, by_frequency: bool
) -> Node:
    indices, gradient = as_positions(indices), widen(gradient)
    if by_frequency:
        counts = _scatter("add", constant(0, gradient.dtype, [rows]), indices, 1, 0)
        gradient = gradient / expand_dims(take(counts, indices, 0), -1)
    if padding != -1:
        indices = where(equal(indices, size_value(padding)), -1, indices)
    return scatter_wide("add", constant(0, site.dtype, site.shape), indices, gradient, 0)


@rule("index_select")
def index_select(site: Site, x: Node, dim: int, indices: Node) -> Node:
    x = with_rank(x, 1)
    return take(x, checked(site, with_rank(indices, 1), x.shape[dim]), dim)


def _write_slices(
    site: Site, reducer: str | None, x: Node, dim: int, indices: Node, updates: Value
) -> Node:
    x = with_rank(x, 1)
    indices = checked(site, with_rank(indices, 1), x.shape[dim])
    if isinstance(updates, Node):
        updates = site.aligned(updates, take(x, indices, dim).shape)
    return _scatter(reducer, x, indices, updates, dim)


@rule("index_add", has_library=True)
def index_add(site: Site, x: Node, dim: int, indices: Node, source: Node, alpha: Value = 1) -> Node:
    return _write_slices(site, "add", x, dim, indices, scaled(site, widen(source), alpha))


@rule("index_copy", has_library=True)
def index_copy(site: Site, x: Node, dim: int, indices: Node, source: Node) -> Node:
    return _write_slices(site, None, x, dim, indices, source)


@rule("index_fill", has_library=True)
def index_fill(site: Site, x: Node, dim: int, indices: Node, value: Value) -> Node:
    return _write_slices(site, None, x, dim, _wrapped(indices, with_rank(x, 1).shape[dim]), value)


@rule("gather")
def gather(site: Site, x: Node, dim: int, indices: Node, sparse_grad: bool = False) -> Node:
    x = with_rank(x, 1)
    return take_along(x, checked(site, with_rank(indices, 1), x.shape[dim]), dim)


@rule("scatter", "scatter_reduce", has_library=True)
def scatter_elements(
    site: Site,
    x: Node,
    dim: int,
    indices: Node,
    source: Value,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    if indices.size == 0:
        return x
    x, indices = with_rank(x, 1), with_rank(indices, 1)
    indices = checked(site, indices, x.shape[dim])
    for k in set(range(x.rank)) - {dim % x.rank}:
        site.require(x.shape[k] - indices.shape[k], "the index is larger than the tensor")
    if isinstance(source, Node) and source.rank:
        source = window(source, [0] * x.rank, indices.shape, [1] * x.rank)
    reducer = _REDUCERS[reduce] if reduce else None

    def combined(base: Node, updates: Value) -> Node:
        if reducer and not include_self:
            base = _scatter(None, base, indices, identity(reducer, base.dtype), dim, True)
        return _scatter(reducer, base, indices, updates, dim, True)

    result = combined(x, source)
    if reduce == "mean":
        counts = cast(combined(constant(1, DType.int64, x.shape), 1), x.dtype)
        result = result / counts if x.dtype.is_float else floor_divide(result, counts)
    return result


rule("scatter_add", has_library=True)(functools.partial(scatter_elements, reduce="add"))


class _Selection:
    """x's indexed dimensions as one, at `axis`, and the indices into it: NumPy's advanced indexing.

    Indexed dimensions that are not neighbours move to the front.
    """

    def __init__(self, site: Site, x: Node, indices: Sequence[Node | None], is_safe: bool) -> None:
        given = {k: index for k, index in enumerate(indices) if index is not None}
        if not given or any(_is_mask(index) for index in given.values()):
            raise UnsupportedError("a mask selects a number of elements that depends on the data")
        self.axis = min(given) if max(given) - min(given) < len(given) else 0
        others = [k for k in range(x.rank) if k not in given]
        self.order = (*others[: self.axis], *given, *others[self.axis :])
        self.moved = transpose(x, self.order)
        self.merged = merge_axes(self.moved, self.axis, len(given))
        self.indices = constant(0, DType.int64)
        for k, index in given.items():
            position = _wrapped(index, x.shape[k])
            if not is_safe:
                position = checked(site, position, x.shape[k])
            self.indices = self.indices * size_value(x.shape[k]) + position

    def restored(self, merged: Node) -> Node:
        return transpose(reshape(merged, self.moved.shape), inverse(self.order))


def _is_mask(index: Node) -> bool:
    return index.dtype in (DType.bool, DType.uint8)


@rule("index")
def index(site: Site, x: Node, indices: Sequence[Node | None], is_safe: bool = False) -> Node:
    selection = _Selection(site, x, indices, is_safe)
    return take(selection.merged, selection.indices, selection.axis)


rule("_unsafe_index")(functools.partial(index, is_safe=True))


@rule("index_put", "_unsafe_index_put", has_library=True)
def index_put(
    site: Site, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Node:
    *skipped, last = indices
    if last and _is_mask(last) and not any(skipped) and values.size == 1 and not accumulate:
        covered = x.shape[len(skipped) : len(skipped) + last.rank]
        mask = site.aligned(last, covered)
        if mask.shape != covered:
            raise UnsupportedError("its mask does not have the shape of the tensor")
        mask = reshape(mask, [*covered, *[1] * (x.rank - len(skipped) - mask.rank)])
        return where(mask, as_node(reshape(values, ()), x.dtype), x)
    selection = _Selection(site, x, indices, False)
    merged, axis = selection.merged, normal_axis(selection.axis, x.rank)
    shape = (*merged.shape[:axis], *selection.indices.shape, *merged.shape[axis + 1 :])
    values = reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    values = broadcast_to(site.aligned(values, shape), shape)
    written = _scatter("add" if accumulate else None, merged, selection.indices, values, axis)
    return selection.restored(written)
