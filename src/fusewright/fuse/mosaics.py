"""Dissolves mosaics that lie inside other mosaics.

A loop that fills an array a slice at a time makes a mosaic for each slice, out of that slice and of
windows on the mosaic before. Left so, each turn would copy the whole array.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from fusewright.fuse.placement import MOST_OVERLAP, is_interleaved, is_selectable
from fusewright.graph.index import (
    Shape,
    Size,
    at_most,
    axes_of,
    bounds,
    coordinates,
    estimate,
    maximum,
    minimum,
    volume,
    within,
)
from fusewright.graph.nodes import Graph, Mosaic, Node, Placement, View, view, with_operands
from fusewright.graph.simplify import simplify
from fusewright.graph.views import mosaic, window

# Cuts along several axes multiply. A flat mosaic may have this many pieces for each old one.
_MOST_GROWTH = 2


class _Box(NamedTuple):
    """A part of a node."""

    node: Node
    starts: Shape
    shape: Shape


def flatten_mosaics(graph: Graph) -> Graph:
    """Takes a simplified graph, and gives one."""
    nodes = graph.nodes()
    if not (dissolved := _dissolved(graph, nodes)):
        return graph
    read = {x for node in nodes if not _is_dense_mosaic(node) for x in node.operands}
    read.update(graph.roots)
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = with_operands(node, (new[operand] for operand in node.operands))
        if isinstance(node, View) and node.operands[0] in dissolved:
            # A window that is only a piece is looked through by the mosaic that holds it.
            is_needed = node in read or _as_box(node).node is node
            if is_needed and (box := _reach(node)) and (flat := _flat(box, dissolved, new)):
                new[node] = view(flat, node.shape, _minus(node.position, box.starts))
        elif node not in dissolved and not dissolved.isdisjoint(_held(node)):
            new[node] = _flat(_as_box(node), dissolved, new) or new[node]
    return simplify(graph.remapped(new))


def _dissolved(graph: Graph, nodes: list[Node]) -> set[Node]:
    """The mosaics that are pieces of others, and whose elements are all read about once."""
    nested: set[Node] = set()
    elements_read: Counter[Node] = Counter()
    read_whole = set(graph.roots)
    for node in nodes:
        nested.update(_held(node))
        for source in node.operands:
            if not isinstance(source, Mosaic):
                continue
            if isinstance(node, View) and (box := _reach(node)):
                elements_read[source] += estimate(volume(box.shape))
            elif _is_dense_mosaic(node):
                elements_read[source] += estimate(source.size)
            else:
                read_whole.add(source)
    return {
        node
        for node in nested - read_whole
        if isinstance(node, Mosaic)
        and elements_read[node] <= MOST_OVERLAP * estimate(node.size)
        and _gains_by_dissolving(node)
    }


def _gains_by_dissolving(node: Mosaic) -> bool:
    """One choice among a few pieces is cheap, and short runs are best written together."""
    is_innermost = not any(isinstance(source, Mosaic) for source in _held(node))
    return node.is_dense and not is_interleaved(node) and not (is_innermost and is_selectable(node))


def _is_dense_mosaic(node: Node) -> bool:
    return isinstance(node, Mosaic) and node.is_dense


def _held(node: Node) -> list[Node]:
    """The nodes that a dense mosaic has parts of."""
    return [_as_box(piece).node for piece in node.operands] if _is_dense_mosaic(node) else []


def _as_box(node: Node) -> _Box:
    """A window as a part of its source, and any other node as the whole of itself."""
    if isinstance(node, View) and node.operands[0].rank == node.rank:
        starts = _minus(node.position, coordinates(node.shape))
        if not any(map(axes_of, starts)):
            return _Box(node.operands[0], starts, node.shape)
    return _Box(node, (0,) * node.rank, node.shape)


def _reach(node: View) -> _Box | None:
    """The part of its source that a view stays in."""
    if (box := _as_box(node)).node is not node:
        return box
    (source,) = node.operands
    spans = [span for index in node.position if (span := bounds(index))]
    if not all(map(within, node.position, source.shape)) or not all(at_most(*x) for x in spans):
        return None
    lows, highs = zip(*spans, strict=True)
    return _Box(source, lows, tuple(span + 1 for span in _minus(highs, lows)))


def _flat(whole: _Box, dissolved: set[Node], new: Mapping[Node, Node]) -> Node | None:
    """A part of a mosaic, out of windows on nodes that are not dissolved."""
    ones = (1,) * whole.node.rank
    pieces: list[tuple[Node, Placement]] = []
    opened: set[Node] = set()
    allowed = 0
    waiting: list[tuple[_Box, Shape]] = [(whole, (0,) * len(ones))]
    while waiting:
        box, corner = waiting.pop()
        parts = _parts(box) if box.node in dissolved or box is whole else None
        if parts is None:
            piece = window(new[box.node], box.starts, box.shape, ones)
            pieces.append((piece, Placement(corner, ones)))
        else:
            waiting += [(part, _plus(corner, offset)) for part, offset in reversed(parts)]
            allowed += 0 if box.node in opened else _MOST_GROWTH * len(box.node.operands)
            opened.add(box.node)
        if len(pieces) > allowed:
            return None
    return mosaic(whole.shape, pieces, whole.node.dtype)


def _parts(box: _Box) -> list[tuple[_Box, Shape]] | None:
    """What each piece has of a part of a mosaic, and where in that part. None if unknown."""
    assert isinstance(box.node, Mosaic)
    parts = []
    for piece, placement in zip(box.node.operands, box.node.placements, strict=True):
        spans = list(
            map(_overlap, box.node.shape, box.starts, box.shape, placement.starts, piece.shape)
        )
        known = [span for span in spans if span]
        if any(count == 0 for _, count in known):
            continue
        if len(known) < len(spans):
            return None
        starts, shape = zip(*known, strict=True)
        source = _as_box(piece)
        part = _Box(source.node, _plus(source.starts, _minus(starts, placement.starts)), shape)
        parts.append((part, _minus(starts, box.starts)))
    return parts


def _overlap(
    size: Size, start: Size, count: Size, other_start: Size, other_count: Size
) -> tuple[Size, Size] | None:
    """The start and the length of what two stretches of a dimension share. None if unknown."""
    if size in (count, other_count):
        return (other_start, other_count) if count == size else (start, count)
    ends = start + count, other_start + other_count
    if at_most(ends[0], other_start) or at_most(ends[1], start):
        return start, 0
    low, high = maximum(start, other_start), minimum(*ends)
    is_known = low in (start, other_start) and high in ends and at_most(low, high)
    return (low, high - low) if is_known else None


def _plus(a: Shape, b: Shape) -> Shape:
    return tuple(x + y for x, y in zip(a, b, strict=True))


def _minus(a: Shape, b: Shape) -> Shape:
    return tuple(x - y for x, y in zip(a, b, strict=True))
