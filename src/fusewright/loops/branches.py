"""Turns small branches into selections, which need no prediction and can share vector lanes."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fusewright.graph.control import Block
from fusewright.graph.nodes import (
    Constant,
    Elementwise,
    Gather,
    Input,
    Iota,
    Node,
    Scatter,
    View,
    topological,
    where,
    with_operands,
)
from fusewright.graph.primitives import PRIMITIVES
from fusewright.graph.views import as_write, overwrite
from fusewright.loops.symbols import is_always_inside

_MOST_SPECULATED = 40  # scalar instructions, of both blocks together


def as_selections(
    condition: Node, blocks: Sequence[Block], outside: Collection[Node]
) -> list[Node] | None:
    """The results and the checks of a branch on a few scalars, with both blocks computed."""
    roots = [root for block in blocks for root in (*block.results, *block.checks)]
    found = topological(roots, outside)
    nodes = [node for node in found if node not in outside and not isinstance(node, Input)]
    changes = {node for node in nodes if as_write(node) or isinstance(node, Scatter)}
    cost = sum(PRIMITIVES[x.primitive].cost if isinstance(x, Elementwise) else 1 for x in nodes)
    if cost > _MOST_SPECULATED or not all(map(is_always_inside, nodes)):
        return None
    for node in nodes:
        is_plain = isinstance(node, Constant | Iota | Elementwise | View | Gather)
        is_small = node.operands[-1].size == 1 if node in changes else is_plain and node.size == 1
        if not is_small or not changes.isdisjoint(node.operands):
            return None
    conditions, results = (condition, ~condition), []
    for pair in zip(*(block.results for block in blocks), strict=True):
        bases = {side.operands[0] if side in changes else side for side in pair}
        if pair[0].size == 1:
            results.append(where(condition, *pair))
        elif len(bases) > 1:
            return None
        else:
            (array,) = bases
            for side, holds in zip(pair, conditions, strict=True):
                array = _changed_if(holds, side, array) if side in changes else array
            results.append(array)
    pairs = zip(conditions, blocks, strict=True)
    return [*results, *(holds & check for holds, block in pairs for check in block.checks)]


def _changed_if(condition: Node, change: Node, array: Node) -> Node:
    if write := as_write(change):
        value = where(condition, write.value, write._replace(base=array).window)
        return overwrite(array, value, write.starts, write.steps)
    _, index, update = change.operands
    return with_operands(change, (array, where(condition, index, -1), update))
