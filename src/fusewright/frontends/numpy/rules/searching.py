"""Functions that find each element's place in a table or among bins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.frontends.numpy.rules import common
from fusewright.frontends.numpy.rules.common import element_type, require, rule
from fusewright.frontends.numpy.rules.creation import evenly_spaced
from fusewright.frontends.numpy.scalars import is_host_number
from fusewright.frontends.numpy.sizes import moves
from fusewright.frontends.numpy.trace import Trace
from fusewright.graph.control import branch
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, apply, cast, constant, size_value, where
from fusewright.graph.reductions import reduce, scatter
from fusewright.graph.views import narrow, reshape, take
from fusewright.operators import searching
from fusewright.operators.arithmetic import equal, isfinite, isnan
from fusewright.operators.indexing import in_range
from fusewright.operators.shapes import select

_LEAST_HALVINGS, _LEAST_KEYS = 5, 4096  # for which a second kind of search is worth compiling
_SPARE_BINS = 1 << 16  # `bincount` is left to NumPy if it needs more than this beyond its input


def _halvings(trace: Trace, length: Size) -> int:
    most = trace.sizes.upper_bound(length)
    require(most is not None, "a table of any length")
    steps = trace.sizes.value(most or 0).bit_length()
    require(trace.sizes.at_most(length, (1 << steps) - 1), "this table")
    return steps


def _searched(
    trace: Trace, table: Node, x: Node, counts_equal: bool, then: Callable[[Node], Node]
) -> Node:
    """`then` takes the count of entries before each key. NumPy is left a table out of order."""
    (length,), sizes = table.shape, trace.sizes
    trace.refuse_if(isnan(select(table, 0, 0)))
    if sizes.at_most(2, length):
        earlier, later = (narrow(table, 0, start, length - 1) for start in (0, 1))
        trace.refuse_if(~(earlier <= later))
    steps = _halvings(trace, length)
    searched = then(searching.count_before(table, x, counts_equal, steps))
    is_long = steps >= _LEAST_HALVINGS and sizes.value(x.size) >= _LEAST_KEYS
    if not (is_long and table.dtype.is_float) or any(map(moves, (length, *x.shape))):
        return searched
    is_even, count = searching.count_in_even_table(table, x, counts_equal)
    outside = [node for node in trace.scope.contents.values() if node is not x]
    return branch(is_even, [then(count)], [searched], outside)[0]


@rule(np.searchsorted, "searchsorted")
def search(trace: Trace, a: Any, v: Any, side: Any = "left") -> Any:
    a, v = trace.lazy(a), trace.lazy(v)
    require(a.ndim == 1 and side in ("left", "right"), "this case")
    dtype = element_type(np.result_type(a.dtype, v.dtype))
    table, x = (cast(trace.read(y), dtype) for y in (a, v))
    if not x.rank:  # one key is not worth a check of the table's order
        found = searching.bisect(table, x, side == "right", _halvings(trace, table.size))
        return trace.new(found, scalar=True)
    # Checking the table's order takes a pass over it, which a few keys do not pay for.
    has_many = trace.sizes.value(x.size) * 16 >= trace.sizes.value(table.size)
    require(has_many or trace.strict, "a search for so few keys")
    return trace.new(_searched(trace, table, x, side == "right", lambda count: count))


@rule(np.digitize)
def digitize(trace: Trace, x: Any, bins: Any, right: Any = False) -> Any:
    require(trace.lazy(x).ndim, "a single number")
    return search(trace, bins, x, "left" if right else "right")


@rule(np.interp)
def interpolate(trace: Trace, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, places, values = (cast(trace.read(y), DType.float64) for y in (x, xp, fp))
    require(places.rank == 1 and trace.sizes.at_most(2, places.shape[0]), "this table")
    values, last = trace.sizes.conform(values, places.shape), places.shape[0] - 1

    def rise(y: Node) -> Node:
        return narrow(y, 0, 1, last) - narrow(y, 0, 0, last)

    slopes = rise(values) / rise(places)
    trace.refuse_if(~(isfinite(slopes) & isfinite(rise(places))))
    first, final = select(values, 0, 0), select(values, 0, last)
    below, above = (
        own if given is None else common.node(trace, given, DType.float64)
        for own, given in ((first, left), (final, right))
    )
    end = select(places, 0, last)

    def value_at(count: Node) -> Node:
        k = count - 1
        inside = take(slopes, k, 0) * (at - take(places, k, 0)) + take(values, k, 0)
        result = where(at > end, above, where(equal(at, end), final, inside))
        return where(at < select(places, 0, 0), below, result)

    return trace.new(_searched(trace, places, at, True, value_at), scalar=True)


def _totals(bins: Node, weights: Node | None, count: Size) -> Node:
    amounts = constant(1, DType.int64) if weights is None else weights
    return scatter("add", constant(0, amounts.dtype, [count]), bins, amounts, 0)


@rule(np.bincount)
def count_values(trace: Trace, x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    bins, count = trace.read(x), trace.size(minlength)
    require(bins.rank == 1 and np.can_cast(bins.dtype.numpy, np.intp), "this operand")
    bins = cast(bins, DType.int64)
    if not trace.sizes.at_most(1, count):
        trace.require_sizes_from_data()
        needed = apply("max", reduce("max", bins, [0]) + 1, size_value(count))
        count = trace.bind(needed, bins.size + count + _SPARE_BINS)
    trace.refuse_if(~in_range(bins, count))
    if weights is not None:
        weights = trace.sizes.conform(cast(trace.read(weights), DType.float64), bins.shape)
    return trace.new(_totals(bins, weights, count))


@rule(np.histogram)
def histogram(
    trace: Trace,
    a: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> Any:
    x = trace.read(a)
    require(x.dtype.kind != "b" and not x.dtype.is_half, "this type")
    if weights is not None:
        weights = reshape(trace.sizes.conform(trace.read(weights), x.shape), [x.size])
        require(weights.dtype is DType.float64, "this type of weights")
    x = reshape(x, [x.size])
    if is_host_number(bins):
        k, edges = _in_equal_bins(trace, x, trace.size(bins), range)
    else:
        edges = trace.lazy(bins)
        require(edges.ndim == 1 and range is None, "this kind of bins")
        dtype = element_type(np.result_type(x.dtype.numpy, edges.dtype))
        x, table = cast(x, dtype), cast(trace.read(edges), dtype)
        is_last = equal(x, select(table, 0, table.size - 1))
        k = _searched(trace, table, x, True, lambda n: n - 1 - cast(is_last, DType.int64))
    require(trace.sizes.at_most(2, edges._shape[0]), "a single edge")
    totals: Any = trace.new(_totals(k, weights, edges._shape[0] - 1))
    return totals / np.diff(edges).astype(float) / totals.sum() if density else totals, edges


def _in_equal_bins(trace: Trace, x: Node, count: Size, limits: Any) -> tuple[Node, Any]:
    """The bin of each element, which is -1 for those outside, and the edges."""
    require(trace.sizes.at_most(1, count), "this number of bins")
    if not x.dtype.is_float:
        x = cast(x, DType.float64)
        trace.refuse_if(apply("abs", x) >= 2.0**53)
    require(x.dtype is DType.float64 or not common.PROMOTES_BY_VALUE, "this type")
    if limits is None:
        limits = [trace.new(reduce(name, x, [0]), scalar=True) for name in ("min", "max")]
    else:
        is_alike = np.result_type(x.dtype.numpy, *map(common.sample, limits)) == x.dtype.numpy
        require(is_alike and len(limits) == 2, "this range")
    number = trace.integer(count + 1)
    edges = evenly_spaced(trace, limits[0], limits[1], number, dtype=x.dtype.numpy)
    table = trace.read(edges)
    low, high = select(table, 0, 0), select(table, 0, count)
    is_rising = narrow(table, 0, 0, count) < narrow(table, 0, 1, count)
    trace.refuse_if(~is_rising | ~isfinite(high - low))
    last, is_inside = size_value(count - 1), (x >= low) & (x <= high)
    scaled = (x - low) / (high - low) * size_value(count, x.dtype)
    k = apply("min", cast(where(is_inside, scaled, 0), DType.int64), last)
    # Rounding may have put it into a neighbour of its bin.
    k = k - cast(x < take(table, k, 0), DType.int64)
    k = k + cast((x >= take(table, k + 1, 0)) & (k < last), DType.int64)
    return where(is_inside, k, -1), edges
