"""Finds exactly which elements of an array a series of writes and loops changes."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import NamedTuple

from fusewright.graph.control import Loop, versions
from fusewright.graph.index import (
    Atom,
    Axis,
    Bounded,
    Index,
    Size,
    at_most,
    axes_of,
    coordinates,
    leaves_of,
    substitute,
)
from fusewright.graph.nodes import Node, Result
from fusewright.graph.views import as_write
from fusewright.loops.symbols import step_of


class Box(NamedTuple):
    """The first and the last index in each dimension."""

    firsts: tuple[Size, ...]
    lasts: tuple[Size, ...]

    def covers(self, other: Box) -> bool:
        pairs = zip((*self.firsts, *other.lasts), (*other.firsts, *self.lasts), strict=True)
        return all(itertools.starmap(at_most, pairs))


def footprint(last: Node) -> list[Box] | None:
    """Boxes that hold what has been written since the first version, and nothing else."""
    writes = _writes(last, ())
    boxes = [_box(*write) for write in writes or ()]
    if writes is None or None in boxes:
        return None
    kept: list[Box] = []
    for box in filter(None, boxes):
        if not any(other.covers(box) for other in kept):
            kept = [*(other for other in kept if not box.covers(other)), box]
    return kept


_Write = tuple[tuple[Index, ...], tuple[Bounded, ...]]  # a position, and the counters around it


def _writes(last: Node, counters: tuple[Bounded, ...]) -> list[_Write] | None:
    found: list[_Write] = []
    for node in versions(last)[:-1]:
        if (write := as_write(node)) and node.shape == last.shape:
            found.append((write.position, counters))
            continue
        if not (isinstance(node, Result) and isinstance(loop := node.source, Loop)):
            return None
        (body,) = loop.bodies
        own = body.inputs[node.number - loop.carried]
        value = dict(body.updates).get(own, own)
        inner = _writes(value, (*counters, loop.counter))
        if inner is None or loop.is_conditional or node.shape != last.shape:
            return None
        is_whole = versions(value)[-1] is not own
        found += [(coordinates(node.shape), counters)] if is_whole else inner
    return found


def _box(position: tuple[Index, ...], counters: tuple[Bounded, ...]) -> Box | None:
    """Each index must run through a range by itself, in steps of one."""
    moving = [_moving(index, counters) for index in position]
    if sum(map(len, moving)) != len(set[Atom]().union(*moving)):
        return None
    ends = [[_end(index, counters, sign) for index in position] for sign in (-1, 1)]
    firsts, lasts = (tuple(x for x in side if x is not None) for side in ends)
    return Box(firsts, lasts) if len(firsts) == len(lasts) == len(position) else None


def _top(atom: Atom) -> Size:
    assert isinstance(atom, Axis | Bounded)
    return atom.extent - 1 if isinstance(atom, Axis) else atom.most or 0


def _moving(index: Index, counters: Collection[Bounded]) -> set[Atom]:
    """The axes and counters that it depends on, also through their ranges."""
    own = {x for x in leaves_of(index) if isinstance(x, Axis) or x in counters}
    return set[Atom]().union(own, *(_moving(_top(x), counters) for x in own))


def _end(index: Index, counters: tuple[Bounded, ...], sign: int) -> Size | None:
    """Its least or greatest value. Inner ranges go first, since they may depend on outer ones."""
    for atom in (*axes_of(index), *reversed(counters)):
        step = step_of(index, atom)
        if step not in (-1, 0, 1):
            return None
        end: dict[Atom, Index] = {atom: _top(atom) if step == sign else 0}
        index = substitute(index, end)
    return index
