"""Prepares the writes that `overwrite` makes: each either stays, to be done in place, or goes.

A write stays if it changes an argument or the result of a loop, where the rest of the array is
already in memory. Any other becomes a mosaic of the new part and the old ones, which fuses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from fusewright.graph.control import Nested, base_of, substituted, versions
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, coordinates, flatten, volume
from fusewright.graph.nodes import (
    Graph,
    Iota,
    Mosaic,
    Node,
    Result,
    Scatter,
    View,
    size_value,
    view,
    where,
    with_operands,
)
from fusewright.graph.reductions import scatter
from fusewright.graph.views import as_write, framed, overwrite, reshape, window, without_reshape

_T = TypeVar("_T")


def prepare_writes(graph: Graph) -> Graph:
    nodes = graph.nodes()
    if not any(map(as_write, nodes)):
        return graph
    while inner := _written_back(nodes):
        graph = _write_directly(graph, nodes, inner)
        nodes = graph.nodes()
    chains = [versions(value) for _, value in graph.updates]
    pairs = zip(chains, graph.updates, strict=True)
    staying = {node for chain, (target, _) in pairs if chain[-1] is target for node in chain}
    follows_nest: set[Node] = set()
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = made = with_operands(node, (new[operand] for operand in node.operands))
        is_nested = isinstance(node, Result) and isinstance(node.source, Nested)
        if is_nested or base_of(node) in follows_nest:
            follows_nest.add(node)
        elif node not in staying and (write := as_write(made)) and write.is_contiguous:
            new[node] = framed(write.base, write.value, write.starts)
    return graph.remapped(new)


def _written_back(nodes: Sequence[Node]) -> dict[Node, Mosaic]:
    """The changed versions of a part of an array, each with the write that puts that part back.

    Functional programs spell `cache[layer][row] = x` so.
    """
    found: dict[Node, Mosaic] = {}
    for node in reversed(nodes):
        if node in found or not (outer := as_write(node)) or not outer.is_contiguous:
            continue
        chain = [without_reshape(outer.value)]
        if _long(chain[0].shape) != _long(outer.value.shape):
            continue
        part = reshape(outer.window, chain[0].shape)
        while _can_move(chain[-1], outer.value, outer.base) and chain[-1] not in found:
            chain.append(chain[-1].operands[0])
        if _is_same_view(chain.pop(), part):
            assert isinstance(node, Mosaic)
            found |= dict.fromkeys(chain, node)
    return found


def _can_move(inner: Node, part: Node, whole: Node) -> bool:
    if isinstance(inner, Scatter):  # the rows that it writes must be rows of the whole
        has_rows = inner.shape[inner.axis] != 1 and not inner.is_elementwise
        return has_rows and _row_start(inner, part, whole) is not None
    return as_write(inner) is not None


def _row_start(inner: Scatter, part: Node, whole: Node) -> int | None:
    """The dimension of the whole that follows the scatter's axis, if the rest are whole too."""
    first = _spread(range(inner.rank), inner.shape, part.shape, -1).index(inner.axis) + 1
    return first if part.shape[first:] == whole.shape[first:] else None


def _is_same_view(a: Node, b: Node) -> bool:
    is_alike = isinstance(a, View) and isinstance(b, View) and a.position == b.position
    return is_alike and (a.operands, a.shape) == (b.operands, b.shape)


def _long(shape: Sequence[Size]) -> list[Size]:
    return [size for size in shape if size != 1]


def _spread(
    items: Sequence[_T], shape: Sequence[Size], wider: Sequence[Size], fill: _T
) -> list[_T]:
    """One item for each dimension, moved to a shape that differs only in its dimensions of 1."""
    moving = (item for item, size in zip(items, shape, strict=True) if size != 1)
    return [fill if size == 1 else next(moving) for size in wider]


def _write_directly(graph: Graph, nodes: Sequence[Node], inner: dict[Node, Mosaic]) -> Graph:
    new: dict[Node, Node] = {}
    wholes: dict[Node, Node] = {}  # by the outer write: the array with the inner ones so far
    for node in nodes:
        if node not in inner:
            new[node] = wholes.get(node) or with_operands(node, map(new.__getitem__, node.operands))
            continue
        outer = as_write(inner[node])
        assert outer is not None
        whole = wholes.get(inner[node]) or substituted([outer.base], new)[0]
        made, part = with_operands(node, map(new.__getitem__, node.operands)), outer.value
        if write := as_write(made):
            offsets = _spread(write.starts, node.shape, part.shape, 0)
            value = reshape(write.value, _spread(write.value.shape, node.shape, part.shape, 1))
            starts = [a + b for a, b in zip(outer.starts, offsets, strict=True)]
            whole = overwrite(whole, value, starts, _spread(write.steps, node.shape, part.shape, 1))
        else:
            assert isinstance(made, Scatter)
            whole = _scatter_into(whole, made, part, outer.starts)
        wholes[inner[node]] = whole
        new[node] = reshape(window(whole, outer.starts, part.shape, outer.steps), node.shape)
    return graph.remapped(new)


def _scatter_into(whole: Node, inner: Scatter, part: Node, starts: Sequence[Size]) -> Node:
    """Scatters into the rows of the whole, with all dimensions up to the axis as one."""
    _, indices, updates = inner.operands
    first = _row_start(inner, part, whole)
    assert first is not None
    shape = (*inner.shape[: inner.axis], *indices.shape)
    at = coordinates(shape)
    before = _spread(at[: inner.axis], inner.shape[: inner.axis], part.shape[: first - 1], 0)
    corner = [start + i for start, i in zip(starts, (*before, 0), strict=False)]
    index = view(indices, shape, at[inner.axis :])
    rows = Iota(shape, DType.int64, (), flatten(corner, whole.shape[:first])) + index
    rows = where((index >= 0) & (index < size_value(inner.shape[inner.axis])), rows, -1)
    width = volume(whole.shape[first:])
    matrix = reshape(whole, (volume(whole.shape[:first]), width))
    changed = scatter(inner.reducer, matrix, rows, reshape(updates, (*shape, width)), 0)
    return reshape(changed, whole.shape)
