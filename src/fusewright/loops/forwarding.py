"""Carries an element that one round writes and the next reads, as `a[i - 1]` after `a[i]`.

The value then stays in a register, and the recurrence does not wait for a store and a load.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.graph.control import versions
from fusewright.graph.index import Atom, Index, substitute, within
from fusewright.graph.nodes import Node, View, parameter, view, with_operands
from fusewright.graph.views import as_write, reshape
from fusewright.loops.dependence import differ, with_own_axes
from fusewright.loops.open_loop import OpenLoop

_MOST_VERSIONS = 32  # of one array in a round


def forward_stores(loop: OpenLoop) -> OpenLoop:
    """The values that it adds come after those that the loop carried already."""
    lasts = {
        own: last
        for own, last in zip(loop.carried, loop.following, strict=True)
        if versions(last)[-1] is own and len(versions(last)) <= _MOST_VERSIONS
    }
    turns: list[dict[Atom, Index]] = [{loop.counter: 0}, {loop.counter: loop.counter + 1}]
    new: dict[Node, Node] = {}
    carried, initial, following = list(loop.carried), list(loop.initial), list(loop.following)
    for node in loop.nodes:
        new[node] = with_operands(node, (new.get(x, x) for x in node.operands))
        if not isinstance(node, View) or node.size != 1:
            continue
        array = _last_change(node.operands[0], node.position)
        if array not in lasts:
            continue
        first, later = ([substitute(index, turn) for index in node.position] for turn in turns)
        write = as_write(_last_change(lasts[array], later))
        is_safe = loop.surely_runs or all(map(within, first, array.shape))
        if write and write.value.size == 1 and list(write.starts) == later and is_safe:
            new[node] = element = parameter(node.shape, node.dtype)
            initial.append(view(loop.initial[carried.index(array)], node.shape, first))
            following.append(reshape(write.value, node.shape))
            carried.append(element)
    if len(carried) == len(loop.carried):
        return loop
    for node in following[len(loop.carried) :]:
        new.setdefault(node, with_operands(node, (new.get(x, x) for x in node.operands)))
    return replace(loop, carried=carried, initial=initial, following=following).remapped(new)


def _last_change(array: Node, position: Sequence[Index]) -> Node:
    """The earliest version of the array that is known to have the same element there."""
    while (write := as_write(array)) and any(
        map(differ, position, with_own_axes(write.position, {}))
    ):
        array = write.base
    return array
