"""`embedding_bag`, with its gradients."""

from __future__ import annotations

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.rules.indexing import checked
from fusewright.frontends.torch.rules.registry import BadValueError, Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, constant, iota, size_value, where
from fusewright.graph.reductions import reduce, scatter
from fusewright.graph.views import concatenate, narrow, take
from fusewright.operators.arithmetic import not_equal, widen
from fusewright.operators.bags import Bags, per_row
from fusewright.operators.indexing import as_positions, in_range, scatter_wide, take_along
from fusewright.operators.shapes import expand_dims, pad_axis, with_rank

_SUM, _MEAN, _MAX = range(3)


def _pointers(offsets: Node, count: Size, end: Size, has_last: bool) -> Node:
    """The starts of `count` bags, and then the offset after those or else `end`."""
    if has_last:
        return as_positions(offsets)
    return concatenate(
        [narrow(as_positions(offsets), 0, 0, count), with_rank(size_value(end), 1)], 0
    )


def _check_offsets(site: Site, offsets: Node, end: Size) -> None:
    starts = as_positions(offsets)
    following = narrow(_pointers(offsets, offsets.size, end, False), 0, 1, offsets.size)
    is_bad = (starts > following) | ((iota(starts.shape, 0) < 1) & not_equal(starts, 0))
    site.refuse(is_bad, BadValueError, "offsets must rise from 0 to at most the number of indices")


@rule("_embedding_bag", "_embedding_bag_forward_only", has_library=True)
def embedding_bag(
    site: Site,
    table: Node,
    indices: Node,
    offsets: Node,
    by_frequency: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    weights: Node | None = None,
    has_last: bool = False,
    padding: int = -1,
) -> tuple[Node, Node, Node, Node]:
    count, length = site.shape[0], indices.size
    is_plain = (table.rank, indices.rank, offsets.rank) == (2, 1, 1) and count != 0
    if not is_plain or indices.dtype is not offsets.dtype:
        raise UnsupportedError("it has no bags, or its indices and offsets differ in type or rank")
    if weights and weights.dtype is not table.dtype:
        raise UnsupportedError("PyTorch refuses weights of another type than the table's")
    _check_offsets(site, offsets, length)
    own = as_positions(indices), padding if padding >= 0 else None
    bags = read = Bags(_pointers(offsets, count, length, False), *own)
    # Eager's fast kernel for sums stops at a last offset that falls short. All else ignores that.
    steps = [x.stride(-1) for x in (site.examples[0], *site.examples[6:7]) if x is not None]
    is_fast = mode != _MAX and padding < 0 and table.dtype is not DType.float64
    if has_last and is_fast and all(isinstance(step, int) and step == 1 for step in steps):
        read = Bags(as_positions(offsets), *own)
    is_read = iota([length], 0) < narrow(read.pointers, 0, count, 1)
    checked(site, where(is_read, bags.indices, 0), table.shape[0])
    if mode == _MAX:
        sizes, chosen = bags.sizes, bags.greatest_rows(table)
        result = where(expand_dims(sizes, 1) > 0, take_along(table, chosen, 0), 0)
    elif mode == _MEAN:
        sizes = chosen = bags.sizes
        result = per_row(read.sums(table, None), sizes)
    else:
        sizes = chosen = constant(0, DType.int64, [count])
        bags, result = read, read.sums(table, weights and site.aligned(weights, [length]))
    listed = site.results[2]
    assert listed
    return result, bags.numbers, pad_axis(sizes, 0, 0, listed.shape[0] - count), chosen


def _spread(
    site: Site, gradient: Node, indices: Node, offsets: Node, numbers: Node, padding: int
) -> tuple[Node, Node]:
    """For each index, the gradient of its bag, and whether it counts there."""
    count = gradient.shape[0]
    if numbers.size == 0:
        has_last = offsets.size != count
        numbers = Bags(_pointers(offsets, count, indices.size, has_last), indices, None).numbers
    numbers = site.aligned(numbers, indices.shape)
    is_counted = in_range(numbers, count) & not_equal(as_positions(indices), padding)
    return widen(take(gradient, numbers, 0)), is_counted


@rule("_embedding_bag_backward", has_library=True)
def table_gradient(
    site: Site,
    gradient: Node,
    indices: Node,
    offsets: Node,
    numbers: Node,
    sizes: Node,
    chosen: Node,
    rows: Size,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Node | None,
    padding: int = -1,
) -> Node:
    if by_frequency:
        raise UnsupportedError("it scales by frequency")
    zeros, sizes = constant(0, site.dtype, site.shape), narrow(sizes, 0, 0, gradient.shape[0])
    if mode == _MAX:
        targets = where(expand_dims(sizes, 1) > 0, site.aligned(chosen, gradient.shape), -1)
        return scatter("add", zeros, targets, gradient, 0, is_elementwise=True)
    if mode == _MEAN:
        gradient = per_row(widen(gradient), sizes)
    shares, is_counted = _spread(site, gradient, indices, offsets, numbers, padding)
    if weights:
        shares *= expand_dims(widen(site.aligned(weights, indices.shape)), 1)
    return scatter_wide("add", zeros, where(is_counted, indices, -1), shares, 0)


@rule("_embedding_bag_per_sample_weights_backward", has_library=True)
def weight_gradient(
    site: Site,
    gradient: Node,
    table: Node,
    indices: Node,
    offsets: Node,
    numbers: Node,
    mode: int,
    padding: int = -1,
) -> Node:
    shares, is_counted = _spread(site, gradient, indices, offsets, numbers, padding)
    products = shares * site.aligned(widen(take(table, indices, 0)), shares.shape)
    return where(is_counted, reduce("add", products, [1]), 0)
