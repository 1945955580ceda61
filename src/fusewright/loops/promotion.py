"""Carries just the part of an array that a loop changes, if that part is the same in all rounds.

`c[i, j] += ...` in a loop over k then works on a scalar, which may turn out to be a reduction.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fusewright.graph.control import stored_nodes, versions
from fusewright.graph.index import Index, within
from fusewright.graph.nodes import Node, View, parameter, view, with_operands
from fusewright.graph.views import Write, as_write, overwrite, window
from fusewright.loops.dependence import differ, with_own_axes
from fusewright.loops.open_loop import OpenLoop
from fusewright.loops.symbols import holds, is_always_inside

PutBack = Callable[[Node], Node]


def promote(loop: OpenLoop, number: int) -> tuple[OpenLoop, PutBack] | None:
    """The loop that carries the part, and what makes the whole array from its result."""
    *changed, first = versions(loop.following[number])
    writes = [write for node in changed if (write := as_write(node))]
    if first is not loop.carried[number] or not writes or len(writes) < len(changed):
        return None
    box, chain = writes[0], {*changed, first}
    is_fixed = not holds((*box.starts, *box.value.shape), loop.counter) and box.is_contiguous
    if not is_fixed or any(x.position != box.position or x.base not in chain for x in writes):
        return None
    if any(x.value.shape != box.value.shape or x.base.shape != first.shape for x in writes):
        return None
    if not (loop.surely_runs or is_always_inside(changed[0])):
        return None
    if sum(root in chain for root in loop.roots) > 1 or loop.following[number] not in chain:
        return None
    whole, part = loop.initial[number], parameter(box.value.shape, first.dtype)
    new: dict[Node, Node] = {first: part}
    for node in loop.nodes:
        if node in chain:
            new[node] = new.get(node.operands[1], node.operands[1])
            if node.operands[1] in chain:
                return None
        elif chain.isdisjoint(node.operands):
            new[node] = with_operands(node, (new.get(x, x) for x in node.operands))
        elif not isinstance(node, View):
            return None
        elif (inside := _inside(node, box)) is not None:
            new[node] = view(new[node.operands[0]], node.shape, inside)
        elif any(map(differ, node.position, with_own_axes(box.position, {}))):
            new[node] = view(whole, node.shape, node.position)
        else:
            return None
    carried, initial = list(loop.carried), list(loop.initial)
    carried[number], initial[number] = part, window(whole, box.starts, part.shape, box.steps)
    outside = loop.outside | stored_nodes([whole])
    made = replace(loop.remapped(new), carried=carried, initial=initial, outside=outside)
    return made, lambda result: overwrite(whole, result, box.starts, box.steps)


def _inside(read: View, box: Write) -> list[Index] | None:
    """The position within the box, if the view stays in it."""
    position = [i - start for i, start in zip(read.position, box.starts, strict=True)]
    return position if all(map(within, position, box.value.shape)) else None
