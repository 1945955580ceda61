"""Maps a computation over a new leading axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusewright.errors import UnsupportedError
from fusewright.graph.index import Size, coordinates
from fusewright.graph.nodes import (
    Elementwise,
    Gather,
    Mosaic,
    Node,
    Placement,
    Reduce,
    Scan,
    Scatter,
    View,
    broadcast_to,
    iota,
    size_value,
    topological,
    view,
)
from fusewright.graph.reductions import scatter
from fusewright.graph.views import take
from fusewright.operators.arithmetic import clip
from fusewright.operators.indexing import flat_positions
from fusewright.operators.shapes import merge_axes, move_axis, split_axis


def batched(roots: Sequence[Node], stacks: Mapping[Node, Node], count: Size) -> list[Node]:
    """The roots for each of `count` examples. `stacks` has all examples of each varying input."""
    made = dict(stacks)

    def stacked(node: Node) -> Node:
        return made[node] if node in made else broadcast_to(node, (count, *node.shape))

    for node in topological(roots):
        if any(operand in made for operand in node.operands):
            made[node] = with_batch(node, tuple(map(stacked, node.operands)), count)
    return [stacked(root) for root in roots]


def with_batch(node: Node, operands: tuple[Node, ...], count: Size) -> Node:
    shape = (count, *node.shape)
    match node:
        case Elementwise():
            return replace(node, shape=shape, operands=operands)
        case View():
            example, *at = coordinates(shape)
            return view(operands[0], shape, (example, *node.source_position(at)))
        case Mosaic():
            moved = tuple(Placement((0, *p.starts), (1, *p.steps)) for p in node.placements)
            return Mosaic(shape, node.dtype, operands, moved)
        case Reduce():
            axes = tuple(axis + 1 for axis in node.axes)
            return replace(node, shape=shape, operands=operands, axes=axes)
        case Scan() | Scatter(is_elementwise=True):
            return replace(node, shape=shape, operands=operands, axis=node.axis + 1)
        case Gather() | Scatter():
            return _indexed(node, operands, count)
    raise UnsupportedError("an opaque call cannot be run over a batch")


def _indexed(node: Gather | Scatter, operands: tuple[Node, ...], count: Size) -> Node:
    """Lays the examples end to end along the indexed axis."""
    source, indices = operands[:2]
    axis, size = node.axis, source.shape[node.axis + 1]
    joined = merge_axes(move_axis(source, 0, axis), axis)
    if isinstance(node, Gather):
        indices = clip(indices, 0, size_value(size - 1))
    offsets = flat_positions([iota(indices.shape, 0), indices], [count, size])
    if isinstance(node, Gather):
        return move_axis(take(joined, offsets, axis), axis, 0)
    result = scatter(node.reducer, joined, offsets, move_axis(operands[2], 0, axis), axis)
    return move_axis(split_axis(result, axis, (count, size)), axis, 0)
