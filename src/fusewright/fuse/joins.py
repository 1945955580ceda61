"""Saves the pass that would only put the pieces of a mosaic together."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import replace

from fusewright.fuse.placement import is_selectable, only_presents
from fusewright.graph.index import Shape, estimate
from fusewright.graph.nodes import (
    Elementwise,
    Graph,
    Mosaic,
    Node,
    Placement,
    View,
    with_operands,
)
from fusewright.graph.primitives import PRIMITIVES
from fusewright.graph.simplify import simplify
from fusewright.graph.views import mosaic, reshape, window

_SMALLEST_JOIN = 1 << 15  # in elements; a pass over fewer is not worth more code
_MOST_COPIED = 200  # instructions, over all the pieces


def fuse_joins(graph: Graph) -> Graph:
    """Takes a simplified graph, and gives one."""
    nodes = graph.nodes()
    if not any(isinstance(node, Mosaic) for node in nodes):
        return graph
    uses = Counter(itertools.chain(graph.roots, *(set(node.operands) for node in nodes)))
    copied: Counter[Node] = Counter()
    new: dict[Node, Node] = {}
    for node in nodes:
        made = with_operands(node, (new[operand] for operand in node.operands))
        if isinstance(made, Mosaic):
            made = _interleaved(made) or made
        elif isinstance(made, Elementwise) and (joined := _only_computed(node)):
            join = new[joined]
            copied[node] = copied[joined] + len(join.operands) * PRIMITIVES[made.primitive].cost
            if isinstance(join, Mosaic) and uses[joined] == 1 and copied[node] <= _MOST_COPIED:
                made = _piece_by_piece(made, join) or made
        new[node] = made
    is_unchanged = all(new[root] is root for root in graph.roots)
    return graph if is_unchanged else simplify(graph.remapped(new))


def _interleaved(node: Mosaic) -> Node | None:
    """`y[0::2] = a; y[1::2] = b` is `stack([a, b], -1)`, reshaped, whatever y held before."""
    steps, shape = node.placements[-1].steps, node.operands[-1].shape
    if node.is_dense or node.shape != tuple(n * k for n, k in zip(shape, steps, strict=True)):
        return None
    phases: dict[Shape, Node] = {}
    layer: Node = node
    while len(phases) < math.prod(steps):
        if not isinstance(layer, Mosaic) or layer.is_dense:
            return None
        placement, (layer, piece) = layer.placements[-1], layer.operands
        is_static = all(isinstance(start, int) for start in placement.starts)
        if (placement.steps, piece.shape) != (steps, shape) or not is_static:
            return None
        phases.setdefault(placement.starts, piece)
    zeros, ones = (0,) * node.rank, (1,) * node.rank
    pieces = [
        (reshape(piece, _zipped(shape, ones)), Placement(_zipped(zeros, starts), ones * 2))
        for starts, piece in phases.items()
    ]
    return reshape(mosaic(_zipped(shape, steps), pieces, node.dtype), node.shape)


def _zipped(a: Shape, b: Shape) -> Shape:
    return tuple(size for pair in zip(a, b, strict=True) for size in pair)


def _only_computed(node: Node) -> Node | None:
    """The one operand that is no input, constant or broadcast, if there is just one."""

    def is_at_hand(x: Node) -> bool:
        source = x.operands[0] if isinstance(x, View) else x
        return not source.operands or estimate(source.size) < estimate(x.size)

    computed = {x for x in node.operands if not is_at_hand(x)}
    return computed.pop() if len(computed) == 1 else None


def _piece_by_piece(node: Elementwise, join: Mosaic) -> Node | None:
    """f(concatenate(a, b, c)) = concatenate(f(a), f(b), f(c))."""
    if not join.is_dense or is_selectable(join) or estimate(join.size) < _SMALLEST_JOIN:
        return None
    if only_presents(node):  # the readers can widen it, and a product wants it narrow
        return None
    pieces: list[tuple[Node, Placement]] = []
    for piece, placement in zip(join.operands, join.placements, strict=True):
        operands = tuple(
            piece if x is join else window(x, placement.starts, piece.shape, placement.steps)
            for x in node.operands
        )
        pieces.append((replace(node, shape=piece.shape, operands=operands), placement))
    return mosaic(node.shape, pieces, node.dtype)
