"""Recognises the carried values that a loop only combines terms into."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fusewright.graph.nodes import Elementwise, Node, Scatter, apply, constant, where
from fusewright.graph.primitives import identity
from fusewright.graph.reductions import contract, reduce
from fusewright.graph.views import reshape, without_reshape
from fusewright.loops.open_loop import OpenLoop

_REDUCERS = {"add": "add", "sub": "add", "mul": "mul", "max": "max", "min": "min"}
_ON_BOOLS = {"or": "max", "and": "min"}


class Accumulation(NamedTuple):
    """Each round combines `term` into the carried value."""

    reducer: str
    term: Node

    def after(self, start: Node, terms: Node) -> Node:
        """The value after the rounds whose terms lie along the first axis."""
        is_product = isinstance(terms, Elementwise) and terms.primitive == "mul"
        if self.reducer == "add" and is_product and not terms.dtype.is_half:
            total = contract(terms.operands[0], terms.operands[1], [0])
        else:
            total = reduce(self.reducer, terms, [0])
        return apply(self.reducer, start, reshape(total, start.shape))


def accumulation(loop: OpenLoop, number: int) -> Accumulation | None:
    """Only if the terms may be combined in any order, and nothing reads the partial results."""
    carried, last = loop.carried[number], loop.following[number]
    partial: set[Node] = {carried}
    for node in loop.nodes:
        if not partial.isdisjoint(node.operands):
            partial.add(node)
    if sum(root in partial for root in loop.roots) != 1 or last not in partial:
        return None
    found = _terms(last, carried, partial)
    if found is None or found.term.size != carried.size:
        return None
    return None if carried.dtype.is_float and loop.keeps_order else found


def _terms(value: Node, start: Node, partial: set[Node]) -> Accumulation | None:
    """Reads `value` as `start`, combined with terms that are none of the `partial` nodes."""
    reducers, terms = set(), list[Node]()
    while (value := without_reshape(value)) is not start:
        if not isinstance(value, Elementwise):
            return None
        found, value = (_conditional if value.primitive == "select" else _step)(value, partial)
        if found is None:
            return None
        reducers.add(found.reducer)
        terms.append(reshape(found.term, terms[0].shape) if terms else found.term)
    if len(reducers) != 1:
        return None
    (reducer,) = reducers
    return Accumulation(reducer, functools.reduce(functools.partial(apply, reducer), terms))


def _step(value: Elementwise, partial: set[Node]) -> tuple[Accumulation | None, Node]:
    """What one operator combines in, and what it combines that with."""
    reducer = (_ON_BOOLS | _REDUCERS if value.dtype.kind == "b" else _REDUCERS).get(value.primitive)
    if reducer is None:
        return None, value
    left, right = value.operands
    if left in partial and right not in partial:
        return Accumulation(reducer, -right if value.primitive == "sub" else right), left
    if right in partial and left not in partial and value.primitive != "sub":
        return Accumulation(reducer, left), right
    return None, value


def _conditional(value: Elementwise, partial: set[Node]) -> tuple[Accumulation | None, Node]:
    """`where(c, x + t, x)` is `x + where(c, t, 0)`."""
    condition, *sides = value.operands
    if condition in partial or not partial.issuperset(sides):
        return None, value
    for changed, kept, holds in ((*sides, condition), (*sides[::-1], ~condition)):
        kept = without_reshape(kept)
        if found := _terms(changed, kept, partial):
            neutral = constant(identity(found.reducer, value.dtype), value.dtype)
            term = where(holds, reshape(found.term, value.shape), neutral)
            return Accumulation(found.reducer, term), kept
    return None, value


def scattering(loop: OpenLoop, number: int) -> Scatter | None:
    """The one scatter that is all a round does with the carried array."""
    carried, last = loop.carried[number], without_reshape(loop.following[number])
    if not isinstance(last, Scatter) or without_reshape(last.operands[0]) is not carried:
        return None
    chain = {carried, last, last.operands[0], loop.following[number]}
    return last if all(loop.uses[node] == 1 for node in chain) else None
