"""Functions that find each element's place in a table or among bins."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.frontends.numpy.rules import common
from fusewright.frontends.numpy.rules.common import element_type, require, rule
from fusewright.frontends.numpy.rules.making import evenly_spaced
from fusewright.frontends.numpy.trace import Trace
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, apply, cast, constant, size_value, where
from fusewright.graph.reductions import reduce, scatter
from fusewright.graph.views import narrow, reshape, take
from fusewright.operators.arithmetic import equal, isfinite, isnan
from fusewright.operators.indexing import in_range
from fusewright.operators.shapes import select


def _count_before(trace: Trace, table: Node, x: Node, counts_equal: bool) -> Node:
    """A binary search, in which NaN comes last. NumPy is left a table that is not in order."""
    (length,), sizes = table.shape, trace.sizes
    steps = sizes.value(length).bit_length()
    require(sizes.at_most(length, (1 << steps) - 1), "this table")
    if sizes.at_most(2, length):
        earlier, later = (narrow(table, 0, start, length - 1) for start in (0, 1))
        trace.refuse_if(~(earlier <= later))
    trace.refuse_if(isnan(select(table, 0, 0)))
    found = constant(0, DType.int64, x.shape)
    for step in (1 << k for k in reversed(range(steps))):
        entry = take(table, found + (step - 1), 0)
        is_before = ~(x < entry) if counts_equal else ~(x <= entry)
        found = where(is_before, found + step, found)
    return apply("min", found, size_value(length))


@rule(np.searchsorted, "searchsorted")
def search(trace: Trace, a: Any, v: Any, side: Any = "left") -> Any:
    a, v = trace.lazy(a), trace.lazy(v)
    require(a.ndim == 1 and side in ("left", "right"), "this case")
    # Checking the table's order takes a pass over it, which a few keys do not pay for.
    require(
        trace.sizes.value(trace.read(v).size) * 16 >= trace.sizes.value(a._shape[0]), "so few keys"
    )
    dtype = element_type(np.result_type(a.dtype, v.dtype))
    table, x = (cast(trace.read(y), dtype) for y in (a, v))
    return trace.new(_count_before(trace, table, x, side == "right"), scalar=True)


@rule(np.interp)
def interpolate(trace: Trace, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, places, values = (cast(trace.read(y), DType.float64) for y in (x, xp, fp))
    require(places.rank == 1 and trace.sizes.at_most(2, places.shape[0]), "this table")
    values, last = trace.sizes.conform(values, places.shape), places.shape[0] - 1

    def rise(y: Node) -> Node:
        return narrow(y, 0, 1, last) - narrow(y, 0, 0, last)

    slopes = rise(values) / rise(places)
    trace.refuse_if(~(isfinite(slopes) & isfinite(rise(places))))
    k = _count_before(trace, places, at, True) - 1
    inside = take(slopes, k, 0) * (at - take(places, k, 0)) + take(values, k, 0)
    first, final = select(values, 0, 0), select(values, 0, last)
    below, above = (
        own if given is None else common.node(trace, given, DType.float64)
        for own, given in ((first, left), (final, right))
    )
    end = select(places, 0, last)
    result = where(at > end, above, where(equal(at, end), final, inside))
    return trace.new(where(at < select(places, 0, 0), below, result), scalar=True)


def _totals(bins: Node, weights: Node | None, count: Size) -> Node:
    amounts = constant(1, DType.int64) if weights is None else weights
    return scatter("add", constant(0, amounts.dtype, [count]), bins, amounts, 0)


@rule(np.bincount)
def count_values(trace: Trace, x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    bins, count = trace.read(x), trace.size(minlength)
    require(bins.rank == 1 and np.can_cast(bins.dtype.numpy, np.intp), "this operand")
    require(trace.sizes.at_most(1, count), "a length that depends on data")
    bins = cast(bins, DType.int64)
    trace.refuse_if(~in_range(bins, count))
    if weights is not None:
        weights = trace.sizes.conform(cast(trace.read(weights), DType.float64), bins.shape)
    return trace.new(_totals(bins, weights, count))


@rule(np.histogram)
def histogram(
    trace: Trace, a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None
) -> Any:
    x = trace.read(a)
    require(x.dtype is DType.float64 and common.is_number(bins), "this type, or these bins")
    count = trace.size(bins)
    require(trace.sizes.at_most(1, count), "this number of bins")
    if weights is not None:
        weights = reshape(trace.sizes.conform(trace.read(weights), x.shape), [x.size])
        require(weights.dtype is DType.float64, "this type of weights")
    x = reshape(x, [x.size])
    if range is None:
        low, high = (reduce(name, x, [0]) for name in ("min", "max"))
    else:
        require(
            all(np.can_cast(np.float64, np.result_type(common.sample(y), 1.0)) for y in range),
            "this range",
        )
        low, high = (common.node(trace, y, DType.float64) for y in range)
    ends = (trace.scalar(y, np.float64) for y in (low, high))
    edges = evenly_spaced(trace, *ends, trace.integer(count + 1))  # type: ignore[call-arg]
    table = trace.read(edges)
    trace.refuse_if(
        ~(narrow(table, 0, 0, count) < narrow(table, 0, 1, count)) | ~isfinite(high - low)
    )
    last = size_value(count - 1)
    scaled = (x - low) / (high - low) * size_value(count, DType.float64)
    is_inside = (x >= low) & (x <= high)
    k = apply("min", cast(where(is_inside, scaled, 0), DType.int64), last)
    # Rounding may have put it into a neighbour of its bin.
    k = k - cast(x < take(table, k, 0), DType.int64)
    k = k + cast((x >= take(table, k + 1, 0)) & (k < last), DType.int64)
    return trace.new(_totals(where(is_inside, k, -1), weights, count)), edges
