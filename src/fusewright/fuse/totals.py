"""Lets the reduction of a whole tensor share a pass with a reduction of its rows."""

from __future__ import annotations

from fusewright.graph.index import Shape, estimate
from fusewright.graph.nodes import Contract, Graph, Node, Reduce
from fusewright.graph.reductions import reduce

# In elements. A pass over fewer costs less than one more kernel, and shorter rows fill no vector.
_SMALLEST_TENSOR = 1 << 16
_SHORTEST_ROW = 16


def total_by_rows(graph: Graph) -> Graph:
    """Reduces a tensor in two steps, if the graph has the first for some tensor of that shape."""
    nodes = graph.nodes()
    rows: dict[Shape, tuple[int, ...]] = {}
    totals: list[Reduce] = []
    for node in nodes:
        if isinstance(node, Reduce) and not isinstance(node, Contract):
            (x,) = node.operands
            if node.size == 1 and estimate(x.size) >= _SMALLEST_TENSOR:
                totals.append(node)
            elif node.size != 1 and estimate(x.size) >= _SHORTEST_ROW * estimate(node.size):
                rows.setdefault(x.shape, node.axes)
    stepped = {node for node in totals if node.operands[0].shape in rows}
    if not stepped:
        return graph

    def in_steps(old: Node, node: Node) -> Node:
        if not isinstance(node, Reduce) or old not in stepped:
            return node
        (x,) = node.operands
        partial = reduce(node.reducer, x, rows[x.shape], keepdims=True)
        return reduce(node.reducer, partial, node.axes, keepdims=True)

    return graph.mapped(in_steps)
