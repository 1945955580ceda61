"""Decides which nodes get a stage of their own. The others are recomputed where they are read.

A stage is not yet a trip to memory: `merge` joins stages again wherever their loops agree.
"""

from __future__ import annotations

from collections import Counter

from fusewright.graph.index import axes_of, binaries, coordinates, estimate, volume
from fusewright.graph.nodes import (
    Call,
    Constant,
    Contract,
    Elementwise,
    Gather,
    Graph,
    Iota,
    Mosaic,
    Node,
    Reduce,
    View,
)
from fusewright.graph.primitives import PRIMITIVES
from fusewright.graph.views import without_reshape

# In simple vector instructions. A store and a load of the value cost about as much as the first.
_CHEAP = 3
_LARGEST_STAGE = 150
_MOST_TANGLED = 200
# Runs shorter than this fill no vector, so they are best handled together with their neighbours.
_SHORT_RUN = 16
_SHORT_ROW = 128  # in longer rows, a pass over a narrow piece touches few of the lines
_MOST_SELECTED_PIECES = 4


def staged_nodes(graph: Graph, nodes: list[Node], fuse: bool) -> set[Node]:
    """`nodes` are the graph's, operands first. Inputs and results of calls count as staged."""
    staged = set(map(without_reshape, graph.roots))
    uses: Counter[Node] = Counter()
    repeated: set[Node] = set()
    multiplied: set[Node] = set()
    for node in reversed(nodes):
        if isinstance(node, Call | Gather):  # these address an operand's memory themselves
            addressed = len(node.operands) - node.carried if isinstance(node, Call) else 1
            staged.update(map(without_reshape, node.operands[:addressed]))
        is_passed_through = isinstance(node, View) and node not in staged
        for operand in set(node.operands):
            uses[operand] += uses[node] if is_passed_through else 1
            if isinstance(node, View) and _repeats(node):
                repeated.add(operand)
            if isinstance(node, Contract) or (node in multiplied and _only_presents(node)):
                multiplied.add(operand)

    # What it takes to compute each node from staged ones: instructions, and bytes read.
    effort: dict[Node, int] = {}
    traffic: dict[Node, int] = {}
    tangle: dict[Node, int] = {}  # about how many divisions an index gathers on the way
    continuing: set[Node] = set()  # computed stages, and what follows them element for element
    for node in nodes:
        own_bytes = estimate(node.size) * node.dtype.itemsize
        operands = set(node.operands)
        effort[node] = _cost(node) + sum(effort[operand] for operand in operands)
        traffic[node] = sum(traffic[operand] for operand in operands)
        tangle[node] = max((tangle[operand] for operand in operands), default=1)
        if isinstance(node, Elementwise | View) and any(
            x in continuing and x.size == node.size for x in operands
        ):
            continuing.add(node)
        if isinstance(node, View):
            tangle[node] *= max(1, sum(1 for index in node.position for _ in binaries(index)))
            if tangle[node] > _MOST_TANGLED:
                staged.add(node)
        if isinstance(node, View | Gather):
            traffic[node] = min(traffic[node], own_bytes)
        if isinstance(node, Elementwise | Mosaic | Gather):
            is_cheap = effort[node] <= _CHEAP and traffic[node] <= 1.5 * own_bytes
            is_reused = uses[node] > 1 or node in repeated
            if not fuse or effort[node] > _LARGEST_STAGE or (is_reused and not is_cheap):
                staged.add(node)
            # A contraction reads plain operands in place. This joins the stage that it follows.
            if node in multiplied and node in continuing and not _only_presents(node):
                staged.add(node)
            if isinstance(node, Mosaic) and not _is_selectable(node):
                staged.add(node)
        elif not isinstance(node, View | Constant | Iota):
            staged.add(node)
        if node in staged:
            effort[node], traffic[node], tangle[node] = 0, own_bytes, 1
            if isinstance(node, Elementwise | Reduce):
                continuing.add(node)
    return staged


def _cost(node: Node) -> int:
    if isinstance(node, Elementwise):
        return max(1, PRIMITIVES[node.primitive].cost)
    return 3 * len(node.operands) if isinstance(node, Mosaic | Gather) else 0


def _only_presents(node: Node) -> bool:
    """Whether it is a view or a widening, which a contraction does as it packs."""
    is_cast = isinstance(node, Elementwise) and node.primitive == "cast"
    return isinstance(node, View) or (is_cast and node.dtype.bits > node.operands[0].dtype.bits)


def _repeats(node: View) -> bool:
    """Whether reading through the view would compute the same element again and again."""
    source_size, size = estimate(node.operands[0].size), estimate(node.size)
    if size <= source_size or source_size == 1:
        return False
    last = [i for i in coordinates(node.shape) if i != 0][-1]
    is_along_last = any(last in axes_of(index) for index in node.position)
    return is_along_last or size >= _SHORT_RUN * source_size


def _is_selectable(node: Mosaic) -> bool:
    """Whether choosing among the pieces at every element is cheap enough."""
    return is_interleaved(node) or (_is_dense(node) and _computed_pieces(node) <= 2)


def _computed_pieces(node: Mosaic) -> int:
    return sum(not isinstance(piece, Constant) for piece in node.operands)


def _is_dense(node: Mosaic) -> bool:
    return all(set(placement.steps) == {1} for placement in node.placements)


def is_interleaved(node: Mosaic) -> bool:
    """Whether a few pieces alternate too quickly in memory to be written one after another."""
    if not _is_dense(node) or _computed_pieces(node) > _MOST_SELECTED_PIECES:
        return False
    cut = [k for k, n in enumerate(node.shape) if any(x.shape[k] != n for x in node.operands)]
    if not cut or len(node.operands) > _MOST_SELECTED_PIECES + 2 * node.rank:
        return False
    row, *runs = (estimate(volume(x.shape[cut[-1] :])) for x in (node, *node.operands))
    return min(runs) < _SHORT_RUN and row < _SHORT_ROW
