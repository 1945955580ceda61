"""Decides which nodes get a stage of their own. The others are recomputed where they are read.

A stage is not yet a trip to memory: `merge` joins stages again wherever their loops agree.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from fusewright.graph.index import axes_of, binaries, coordinates, estimate, volume
from fusewright.graph.nodes import (
    Compound,
    Constant,
    Contract,
    Elementwise,
    Gather,
    Graph,
    Iota,
    Mosaic,
    Node,
    Reduce,
    Scatter,
    View,
)
from fusewright.graph.primitives import PRIMITIVES
from fusewright.graph.views import without_repeats, without_reshape

# In simple vector instructions. A store and a load of the value cost about as much as the first.
_CHEAP = 3
_LARGEST_STAGE = 150
# A contraction spends up to this many on reading quantised weights in their narrow form.
_DECODING = 24
_MOST_TANGLED = 200
_DEEPEST = 64  # the inliner recurses, a few frames a node
# Readers of separate parts each compute their own. The parts may overlap a little.
MOST_OVERLAP = 1.25
_MOST_PARTS = 8
# The instructions and loads that a stencil may spend on computing its operand for each tap. They
# save a store and a load, which take longer once the operand has outgrown the caches. Up to
# 4 MB, 15 to 25 of them about broke even; at 9 MB they gained 1.2 to 2.5 times.
_REDONE_IN_CACHE, _REDONE_IN_MEMORY = 6, 32
_CACHED_BYTES = 1 << 22
# A gather computes just the elements that it picks if they are at most this share of its source.
_SPARSE_SHARE = 1 / 8
_LARGE_GATHER = 1 << 16  # elements, from which a table of its indices is worth a stage
# Runs shorter than this fill no vector, so they are best handled together with their neighbours.
_SHORT_RUN = 16
_SHORT_ROW = 128  # in longer rows, a pass over a narrow piece touches few of the lines
_SHORT_OPEN_ROW = 48  # the same, for a length that comes with the call
_MOST_SELECTED_PIECES = 4


@dataclass(slots=True)
class _Demand:
    """How a node is read. A view that is not staged passes on what is asked of it."""

    uses: int = 0
    share: float = 0.0  # how often each element is asked for, broadcasts aside
    reader: Node | None = None  # the stage that is likely to hold all the uses, if there is one
    is_moved: bool = False  # by some view
    is_repeated: bool = False  # by a broadcast
    is_multiplied: bool = False  # by a contraction


@dataclass(slots=True)
class _Effort:
    """What it takes to compute a node from staged ones."""

    traffic: int  # in bytes, for all elements
    instructions: int = 0
    loads: int = 1
    tangle: int = 1  # about how many divisions an index gathers on the way
    depth: int = 0


def staged_nodes(graph: Graph, nodes: list[Node], fuse: bool) -> set[Node]:
    """`nodes` are the graph's, operands first. Inputs and results of calls count as staged."""
    addressed = (operand for node in nodes for operand in _addressed(node))
    staged = set(map(without_reshape, (*graph.roots, *addressed)))
    mixed = _mixed_rows(nodes) - {*map(without_reshape, graph.roots)} if fuse else set()
    staged -= mixed
    demands = _demands(nodes, staged)
    efforts: dict[Node, _Effort] = {}
    continuing: set[Node] = set()  # computed stages, and what follows them element for element
    for node in nodes:
        effort, demand = _effort(node, [efforts[x] for x in set(node.operands)]), demands[node]
        if isinstance(node, Elementwise | View) and any(
            x in continuing and x.size == node.size for x in node.operands
        ):
            continuing.add(node)
        if isinstance(node, Elementwise | Mosaic | Gather):
            # A contraction reads plain operands in place. This joins the stage that it follows.
            joins = demand.is_multiplied and node in continuing and not only_presents(node)
            if not fuse or joins or not (node in mixed or _is_inlined(node, effort, demand)):
                staged.add(node)
        elif effort.tangle > _MOST_TANGLED or not isinstance(node, View | Constant | Iota):
            staged.add(node)
        efforts[node] = _Effort(_bytes(node)) if node in staged else effort
        if node in staged and isinstance(node, Elementwise | Reduce):
            continuing.add(node)
    return staged


def _addressed(node: Node) -> tuple[Node, ...]:
    """The operands that a node needs in memory."""
    if isinstance(node, Compound):
        return node.operands[: len(node.operands) - node.carried]
    if not isinstance(node, Gather) or _share(node) <= _SPARSE_SHARE:
        return ()
    source = node.operands[0]
    if isinstance(source, Elementwise) and only_presents(source) and _picks_rows(node):
        return source.operands  # rows are widened as they are read
    # Gathers along two axes are one gather, unless that would pick each element many times.
    composes = isinstance(source, Gather) and estimate(node.size) <= 2 * estimate(source.size)
    return () if composes else (source,)


def _picks_rows(x: Node) -> bool:
    after = x.axis + x.operands[1].rank if isinstance(x, Gather) else x.rank
    return estimate(volume(x.shape[after:])) >= _SHORT_RUN


def _mixed_rows(nodes: list[Node]) -> set[Node]:
    """Large sums of two weighted rows, of which two gathers pick rows again, as resizing does.

    Reading all four rows takes less time than a trip to memory.
    """

    def is_weighted_row(x: Node) -> bool:
        is_product = isinstance(x, Elementwise) and x.primitive == "mul"
        return is_product and any(map(_picks_rows, x.operands))

    sources = {x.operands[0] for x in nodes if _picks_rows(x)}
    sums = {x for x in sources if isinstance(x, Elementwise) and _bytes(x) > _CACHED_BYTES}
    readers = {x: list[Node]() for x in sums if all(map(is_weighted_row, x.operands))}
    for node in nodes if readers else ():
        for operand in readers.keys() & node.operands:
            readers[operand].append(node)
    return {x for x, own in readers.items() if len(own) <= 2 and all(map(_picks_rows, own))}


def _demands(nodes: list[Node], staged: set[Node]) -> dict[Node, _Demand]:
    demands: dict[Node, _Demand] = defaultdict(_Demand)
    prepared = {operand for node in nodes for operand in _prepared(node)}
    for node in reversed(nodes):
        own, is_inlined = demands[node], node not in staged
        uses, share = (own.uses, own.share) if isinstance(node, View) and is_inlined else (1, 1.0)
        stays_in_step = isinstance(node, Elementwise) and not (own.is_moved and own.uses > 1)
        reader = own.reader if is_inlined and (stays_in_step or isinstance(node, View)) else node
        for operand in set(node.operands):
            demand = demands[operand]
            is_picked = isinstance(node, View | Gather) and operand is node.operands[0]
            demand.reader = reader if not demand.uses or demand.reader is reader else None
            demand.uses += uses
            demand.share += share * _share(node) if is_picked else share
            demand.is_repeated |= operand in prepared
            if isinstance(node, View):
                demand.is_moved |= without_reshape(node) is node
                demand.is_repeated |= _repeats(node) or node in prepared
            elif own.is_multiplied and only_presents(node):  # its operand is staged in its place
                demand.is_repeated |= own.is_repeated
            if isinstance(node, Contract) or (own.is_multiplied and only_presents(node)):
                demand.is_multiplied = True
    return demands


def _effort(node: Node, operands: list[_Effort]) -> _Effort:
    effort = _Effort(0, _cost(node), loads=0)
    for operand in operands:
        effort.traffic += operand.traffic
        effort.instructions += operand.instructions
        effort.loads += operand.loads
        effort.tangle = max(effort.tangle, operand.tangle)
        effort.depth = max(effort.depth, operand.depth + 1)
    if isinstance(node, View):
        effort.tangle *= max(1, sum(len(binaries(index)) for index in node.position))
    if isinstance(node, View | Gather):
        effort.traffic = min(effort.traffic, _bytes(node))
    return effort


def _is_inlined(node: Node, effort: _Effort, demand: _Demand) -> bool:
    if effort.instructions > _LARGEST_STAGE or effort.depth > _DEEPEST:
        return False
    if isinstance(node, Mosaic) and not is_selectable(node):
        return False
    if effort.instructions <= _CHEAP and effort.traffic <= 1.5 * _bytes(node):
        return True
    is_decoded = effort.instructions <= _DECODING and 1.5 * effort.traffic <= _bytes(node)
    if demand.is_multiplied and (is_decoded or only_presents(node)):
        return True
    if demand.is_repeated:
        return False
    if demand.uses <= 1 or (demand.share <= MOST_OVERLAP and demand.uses <= _MOST_PARTS):
        return True
    is_stencil = demand.is_moved and demand.reader is not None and not demand.is_multiplied
    allowed = _REDONE_IN_CACHE if _bytes(node) <= _CACHED_BYTES else _REDONE_IN_MEMORY
    return is_stencil and (demand.uses - 1) * (effort.instructions + effort.loads) <= allowed


def _bytes(node: Node) -> int:
    return estimate(node.size) * node.dtype.itemsize


def _share(node: Node) -> float:
    """At most how much of its source a view or a gather reads."""
    return min(1.0, estimate(node.size) / max(1, estimate(node.operands[0].size)))


def _cost(node: Node) -> int:
    if isinstance(node, Elementwise):
        return max(1, PRIMITIVES[node.primitive].cost)
    return 3 * len(node.operands) if isinstance(node, Mosaic | Gather) else 0


def only_presents(node: Node) -> bool:
    """Whether it is a view or a widening, which a contraction does as it packs."""
    is_cast = isinstance(node, Elementwise) and node.primitive == "cast"
    return isinstance(node, View) or (is_cast and node.dtype.bits > node.operands[0].dtype.bits)


def _repeats(node: View) -> bool:
    """Whether reading through the view would compute the same element again and again."""
    source_size, size = estimate(node.operands[0].size), estimate(node.size)
    if size <= source_size or source_size <= 1:
        return False
    last = [i for i in coordinates(node.shape) if i != 0][-1]
    is_along_last = any(last in axes_of(index) for index in node.position)
    return is_along_last or size >= _SHORT_RUN * source_size


def _prepared(node: Node) -> tuple[Node, ...]:
    """What a large gather or scatter would compute without lanes, or many times over."""
    if isinstance(node, Gather):
        is_shared = estimate(node.size) >= _SHORT_RUN * estimate(node.operands[1].size)
        return node.operands[1:] if is_shared and estimate(node.size) >= _LARGE_GATHER else ()
    if not isinstance(node, Scatter) or estimate(node.operands[2].size) < _LARGE_GATHER:
        return ()
    _, indices, updates = node.operands
    row = estimate(updates.size) // max(1, estimate(without_repeats(indices).size))
    return (indices, updates) if row < _SHORT_RUN else (indices,)


def is_selectable(node: Mosaic) -> bool:
    """Whether choosing among the pieces at every element is cheap enough."""
    return is_interleaved(node) or (node.is_dense and _computed_pieces(node) <= 2)


def _computed_pieces(node: Mosaic) -> int:
    return sum(not isinstance(piece, Constant) for piece in node.operands)


def is_interleaved(node: Mosaic) -> bool:
    """Whether a few pieces alternate too quickly in memory to be written one after another."""
    if not node.is_dense or _computed_pieces(node) > _MOST_SELECTED_PIECES:
        return False
    cut = [k for k, n in enumerate(node.shape) if any(x.shape[k] != n for x in node.operands)]
    if not cut or len(node.operands) > _MOST_SELECTED_PIECES + 2 * node.rank:
        return False
    row, *runs = (estimate(volume(x.shape[cut[-1] :])) for x in (node, *node.operands))
    # Where the pieces end is then worked out for each register, which takes longer than a copy.
    is_open = not isinstance(volume(node.shape[cut[-1] :]), int)
    return min(runs) < _SHORT_RUN and row < (_SHORT_OPEN_ROW if is_open else _SHORT_ROW)
