"""Finds where a loop touches an array that it carries, and proves that its rounds do not meet."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusewright.graph.control import Nested, base_of, versions
from fusewright.graph.index import (
    Atom,
    Axis,
    Bounded,
    Index,
    Shape,
    at_most,
    coordinates,
    flatten,
    leaves_of,
    unflatten,
)
from fusewright.graph.nodes import Node, Result, Scatter, View
from fusewright.graph.views import as_write, without_reshape
from fusewright.loops.open_loop import OpenLoop
from fusewright.loops.symbols import renamed

_MOST_PAIRS = 600  # of accesses to one array
_TWINS = 1 << 20  # added to a symbol's number, for the same symbol in another round


class Access(NamedTuple):
    """`inner` are the symbols of the loops and bindings that it lies in."""

    position: tuple[Index, ...]
    is_write: bool
    inner: tuple[Bounded, ...] = ()


def is_changed_in_place(loop: OpenLoop, number: int) -> bool:
    return versions(loop.following[number])[-1] is loop.carried[number]


def rounds_are_apart(loop: OpenLoop, number: int) -> bool:
    """Whether no round touches an element of the carried array that another one writes."""
    pairs = _conflicts(loop, number)
    return pairs is not None and all(_never_meet(a, b, loop.counter) for a, b in pairs)


def can_jam(loop: OpenLoop, inner: Bounded, rows: int, skew: int) -> bool:
    """Whether that many rounds can run their inner loops together, each `skew` behind the last."""
    lead = Bounded(_TWINS + inner.number, None)
    overtaken: list[dict[Atom, Index]] = [
        {loop.counter: loop.counter + distance, inner: inner - distance * skew - 1 - lead}
        for distance in range(1, rows)
    ]
    conflicts = [_conflicts(loop, number) for number in range(len(loop.carried))]
    return None not in conflicts and all(
        any(map(differ, first.position, with_own_axes(second.position, {**moves})))
        for pairs in conflicts
        for pair in pairs or ()
        for first, second in (pair, pair[::-1])
        for moves in overtaken
    )


def _conflicts(loop: OpenLoop, number: int) -> list[tuple[Access, Access]] | None:
    """Each write to a carried array with each access to it, unless there are too many."""
    array = loop.carried[number]
    if not is_changed_in_place(loop, number):
        return None
    others = [x for k, x in enumerate(loop.following) if k != number]
    found = set(_accesses(loop.nodes, others, array, loop.following[number], array.shape))
    writes = [access for access in found if access.is_write]
    return None if len(writes) * len(found) > _MOST_PAIRS else [*itertools.product(writes, found)]


def _accesses(
    nodes: Sequence[Node], results: Sequence[Node], first: Node, last: Node, shape: Shape
) -> Iterator[Access]:
    """To the versions of an array from `first` to `last`. `results` leave the body whole."""
    chain, whole = set(versions(last)), coordinates(shape)
    if versions(last)[-1] is not first:
        chain = {first}
        yield Access(whole, True)
    bases = {x for x in chain if base_of(x) is not None}
    changers = {x.operands[0] if isinstance(x.operands[0], Nested) else x for x in bases}

    def at(position: Sequence[Index], within: Shape, is_write: bool) -> Access:
        moved = position if within == shape else unflatten(flatten(position, within), shape)
        return Access(tuple(moved), is_write)

    if not chain.isdisjoint(map(without_reshape, results)):
        yield Access(whole, False)
    for node in nodes:
        for k, operand in enumerate(node.operands):
            if without_reshape(operand) not in chain or without_reshape(node) is operand:
                continue
            if isinstance(node, View):
                yield at(node.position, operand.shape, False)
            elif isinstance(node, Nested) and k >= len(node.controls):
                yield from _in_bodies(node, k - len(node.controls), chain, shape)
            elif k == 0 and node in changers and (write := as_write(node)):
                yield at(write.position, operand.shape, True)
            else:
                yield Access(whole, k == 0 and node in changers and isinstance(node, Scatter))


def _in_bodies(node: Nested, argument: int, chain: set[Node], shape: Shape) -> Iterator[Access]:
    number = argument - (len(node.arguments) - node.carried)
    if number >= 0 and not any(
        x.operands == (node,) and x.number == number for x in _results(chain)
    ):
        yield Access(coordinates(shape), False)  # it changes a copy
        return
    for body in node.bodies:
        parameter, updates = body.inputs[argument], dict(body.updates)
        last = updates.pop(parameter, parameter)
        for access in _accesses(
            body.nodes(), [*updates.values(), *body.outputs], parameter, last, shape
        ):
            yield access._replace(inner=(*node.symbols, *access.inner))


def _results(chain: set[Node]) -> list[Result]:
    return [node for node in chain if isinstance(node, Result)]


def _never_meet(write: Access, other: Access, counter: Bounded) -> bool:
    """Either of the two may come first."""
    assert counter.most is not None
    later = counter + 1 + Bounded(2 * _TWINS + counter.number, counter.most - counter - 1)
    return all(
        any(map(differ, first.position, _in_round(second, counter, later)))
        for first, second in {(write, other), (other, write)}
    )


def _in_round(access: Access, counter: Bounded, number: Index) -> list[Index]:
    """The position, with axes and inner symbols of its own."""
    values: dict[Atom, Index] = {counter: number}
    for x in access.inner:
        most = None if x.most is None else renamed(x.most, values)
        values[x] = Bounded(_TWINS + x.number, most, x.least, x.hint)
    return with_own_axes(access.position, values)


def with_own_axes(position: Sequence[Index], values: dict[Atom, Index]) -> list[Index]:
    axes = {leaf for index in position for leaf in leaves_of(index) if isinstance(leaf, Axis)}
    values |= {axis: Axis(_TWINS + axis.number, renamed(axis.extent, values)) for axis in axes}
    return [renamed(index, values) for index in position]


def differ(a: Index, b: Index) -> bool:
    return at_most(a + 1, b) or at_most(b + 1, a)
