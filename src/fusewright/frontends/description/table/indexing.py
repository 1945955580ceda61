"""Gathers and scatters. An index out of range, a negative one too, reads as 0 or is skipped."""

from __future__ import annotations

from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.graph.nodes import Node, cast
from fusewright.graph.views import reshape
from fusewright.operators import indexing
from fusewright.operators.shapes import expand_dims


@operator("Gather", "x indices [axis]", "the shape of the indices replaces `axis`")
def gather(op: Operation, x: Node, indices: Node) -> Node:
    return indexing.take_or_zero(x, indices, op.integer("axis", 0))


@operator("GatherNd", "x indices", "the indices' last axis addresses x's leading dimensions")
def gather_nd(op: Operation, x: Node, indices: Node) -> Node:
    return indexing.gather_nd(x, indices)


@operator("TensorScatterAdd", "x indices updates", "adds updates to x, addressed as in GatherNd")
def scatter_add(op: Operation, x: Node, indices: Node, updates: Node) -> Node:
    indices = expand_dims(indices, 1) if indices.rank == 1 else indices
    updates = op.sizes.stretch(updates, indexing.gather_nd(x, indices).shape)
    return indexing.scatter_nd("add", x, indices, cast(updates, x.dtype))


@operator("UnsortedSegmentSum", "x ids [num_segments]", "row `ids[p]` of zeros receives `x[p]`")
def segment_sum(op: Operation, x: Node, segments: Node) -> Node:
    message = f"the shape of {segments} does not begin that of {x}"
    segments = op.sizes.conform(segments, x.shape[: segments.rank], message)
    return indexing.segment_sum(x, segments, op.integer("num_segments"))


@operator("OneHot", "indices [depth] on off", "a new `axis`: `on` at each index, else `off`")
def one_hot(op: Operation, indices: Node, on: Node, off: Node) -> Node:
    on, off = (reshape(cast(x, op.dtype), ()) for x in (on, off))
    return indexing.one_hot(indices, op.integer("depth"), op.integer("axis", -1), on, off)
