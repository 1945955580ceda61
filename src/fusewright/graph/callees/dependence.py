"""Proves that the turns of a loop do not meet in memory."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.graph.callees.loops import (
    Block,
    Declare,
    Element,
    For,
    If,
    Tensor,
    Write,
    accesses,
    index_of,
    statements,
    values_of,
    written,
)
from fusewright.graph.index import Axis, Index, at_most, axes_of, stride, substitute
from fusewright.graph.nodes import Iota, Node

_MOST_OFFSETS = 32  # into one dimension; all pairs of them are compared


def contested(loop: For) -> set[Tensor]:
    """The tensors in which one turn may write what another reads or writes."""
    inner = [x.axis for x in statements(loop.body) if isinstance(x, For)]
    changed = written(loop.body)
    return {
        tensor
        for tensor, elements in accesses(loop.body).items()
        if tensor in changed
        and not any(
            _keeps_apart([index_of(x.operands[k]) for x in elements], loop.axis, inner)
            for k in range(len(tensor.shape))
        )
    }


def _keeps_apart(coordinates: Sequence[Index | None], axis: Axis, inner: Sequence[Axis]) -> bool:
    """Whether each turn stays within a stretch that is no longer than the step to the next."""
    indices = [index for index in dict.fromkeys(coordinates) if index is not None]
    if None in coordinates or len(indices) > _MOST_OFFSETS:
        return False
    base = substitute(indices[0], dict.fromkeys(inner, 0))
    step = stride(base, axis)
    offsets = [index - base for index in indices]
    if step is None or any(axis in axes_of(offset) for offset in offsets):
        return False
    # Two turns may be at different points of their inner loops.
    twins: dict[Axis, Index] = {a: Axis(-1 - a.number, a.extent) for a in inner}
    gaps = [a - substitute(b, twins) for a in offsets for b in offsets]
    return any(all(at_most(gap + 1, length) for gap in gaps) for length in (step, -step))


def independent_axes(block: Block) -> tuple[tuple[Axis, ...], Block]:
    """The loops around the whole block whose turns can run in any order, and what each turn does.

    Such a loop moves outside those that must keep their order.
    """
    chain: list[For] = []
    while len(block) == 1 and isinstance(loop := block[0], For) and loop.count is None:
        chain.append(loop)
        block = loop.body

    def inside(axes: Sequence[Axis]) -> Block:
        return (For(axes[0], inside(axes[1:])),) if axes else block

    serial = [loop.axis for loop in chain]
    for loop in chain:
        others = [axis for axis in serial if axis != loop.axis]
        if not contested(For(loop.axis, inside(others))):
            serial = others
    return tuple(loop.axis for loop in chain if loop.axis not in serial), inside(serial)


def lockstep_variables(block: Block, axis: Axis) -> set[Tensor] | None:
    """The variables that differ along an independent axis, if its turns can share vector lanes.

    For that they must take the same branches, and touch either one element or neighbouring ones.
    """
    everything = list(statements(block))
    variables = {x.variable for x in everything if isinstance(x, Declare)}
    differing: set[Tensor] = set()
    varying: set[Node] = set()
    count = None
    while count != len(differing):
        count = len(differing)
        for statement in everything:
            for value in values_of(statement):
                if (
                    not varying.isdisjoint(value.operands)
                    or (isinstance(value, Iota) and axis in axes_of(value.index))
                    or (isinstance(value, Element) and value.tensor in differing)
                ):
                    varying.add(value)
            if isinstance(statement, Write) and statement.value in varying:
                differing |= variables & {statement.target.tensor}
    controls = [x.condition for x in everything if isinstance(x, If)]
    controls += [x.count for x in everything if isinstance(x, For) and x.count]
    elements = [x for x in varying if isinstance(x, Element) and x.operands]
    if varying.isdisjoint(controls) and all(_is_contiguous(x, axis, varying) for x in elements):
        return differing
    return None


def _is_contiguous(element: Element, axis: Axis, varying: set[Node]) -> bool:
    *leading, last = element.operands
    is_inside = isinstance(last, Iota) and len(leading) not in element.checked
    return is_inside and varying.isdisjoint(leading) and stride(index_of(last) or 0, axis) == 1
