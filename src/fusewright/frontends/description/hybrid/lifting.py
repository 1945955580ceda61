"""Turns loops that only map and reduce into whole-tensor nodes, which fuse and use vectors.

Each statement is done for all turns of the loops around it at once. That is sound if, for each
loop, every tensor that its turns share is only read, or only accumulated into.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.graph.callees.dependence import contested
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
)
from fusewright.graph.callees.nest import spelled
from fusewright.graph.index import (
    Axis,
    Index,
    Size,
    at_most,
    axes_of,
    bounds,
    coordinates,
    estimate,
    maximum,
    stride,
    substitute,
    volume,
)
from fusewright.graph.nodes import (
    Constant,
    Elementwise,
    Iota,
    Node,
    apply,
    broadcast_to,
    constant,
    topological,
    view,
    where,
)
from fusewright.graph.primitives import identity
from fusewright.graph.reductions import contract, reduce, scatter
from fusewright.graph.views import overwrite, pad, reshape
from fusewright.operators.indexing import flat_positions, take_or_zero

Frame = tuple[Axis, ...]

_MOST_TURNS = 1 << 40
_MOST_KEPT = 1 << 27  # values of one variable, should they have to go through memory
_WIDEST_MARGIN = 64
_MOST_PIECES = 4  # that are written into one tensor; each may cost a copy of it


class _Unliftable(Exception):
    pass


class _Accumulation(NamedTuple):
    reducer: str
    term: Node


def lifted(block: Block, contents: Mapping[Tensor, Node]) -> dict[Tensor, Node] | None:
    """What the tensors hold after the statements, or None if they have to run as loops."""
    lifter = _Lifter(dict(contents))
    try:
        lifter.block(block, (), None)
    except _Unliftable:
        return None
    return {tensor: lifter.contents[tensor] for tensor in contents}


def _accumulation(write: Write) -> _Accumulation | None:
    """Reads the statement as `target = target (+) term`."""
    value, names = write.value, dict[Tensor, str]()
    if not isinstance(value, Elementwise):
        return None
    reducer = "add" if value.primitive == "sub" else value.primitive
    if reducer not in ("add", "mul", "max", "min"):
        return None
    target = spelled(write.target, names)
    terms: list[Node] = []
    while isinstance(value, Elementwise) and value.primitive in (reducer, "sub"):
        left, right = value.operands
        if value.primitive == "sub" and reducer != "add":
            return None
        if value.primitive == "sub":
            right = -right
        elif isinstance(right, Element) and spelled(right, names) == target:
            left, right = right, left
        value = left
        terms.insert(0, right)
    if not isinstance(value, Element) or spelled(value, names) != target:
        return None
    return _Accumulation(reducer, functools.reduce(functools.partial(apply, reducer), terms))


def _only_accumulates(body: Block, tensor: Tensor) -> bool:
    writes = [x for x in statements(body) if isinstance(x, Write) and x.target.tensor is tensor]
    found = [_accumulation(write) for write in writes]
    if len({x and x.reducer for x in found}) != 1 or not found[0]:
        return False
    reads = [node for x in found if x for node in topological([x.term])]
    reads += [node for write in writes for node in topological(write.target.operands)]
    own = sum(len(accesses((write,))[tensor]) for write in writes)
    is_read = any(isinstance(node, Element) and node.tensor is tensor for node in reads)
    return not is_read and own == len(accesses(body)[tensor])


class _Lifter:
    """A value has an axis for each loop in its `frame`. `mask` says at which turns a statement
    runs. A variable has an axis for each loop around its declaration."""

    def __init__(self, contents: dict[Tensor, Node]) -> None:
        self.contents = contents
        self.homes: dict[Tensor, Frame] = {}
        self.pieces: Counter[Tensor] = Counter()

    def block(self, block: Block, frame: Frame, mask: Node | None) -> None:
        for statement in block:
            match statement:
                case Declare(variable):
                    if estimate(volume(_shape(frame))) > _MOST_KEPT:
                        raise _Unliftable
                    self.homes[variable] = frame
                    self.contents[variable] = constant(0, variable.dtype, _shape(frame))
                case Write():
                    self._write(statement, frame, mask)
                case If(condition, then, otherwise):
                    holds = self._value(condition, frame)
                    self.block(then, frame, holds if mask is None else mask & holds)
                    self.block(otherwise, frame, ~holds if mask is None else mask & ~holds)
                case For(axis, body, count):
                    inner = (*frame, axis)
                    is_plain = count is None and at_most(0, axis.extent)
                    if not is_plain or estimate(volume(_shape(inner))) > _MOST_TURNS:
                        raise _Unliftable
                    if not all(_only_accumulates(body, tensor) for tensor in contested(statement)):
                        raise _Unliftable
                    self.block(body, inner, mask and _spread(mask, inner, frame))

    def _value(self, root: Node, frame: Frame) -> Node:
        shape, values = _shape(frame), dict[Node, Node]()
        for node in topological([root]):
            operands = tuple(values[operand] for operand in node.operands)
            if isinstance(node, Element):
                values[node] = self._read(node, operands, frame)
            elif isinstance(node, Iota):
                values[node] = replace(node, shape=shape, index=_moved([node.index], frame)[0])
            else:
                assert isinstance(node, Constant | Elementwise)
                values[node] = replace(node, shape=shape, operands=operands)
        return values[root]

    def _position(self, element: Element) -> Sequence[Index] | None:
        if element.tensor in self.homes:
            return self.homes[element.tensor]
        indices = [index for index in map(index_of, element.operands) if index is not None]
        return indices if len(indices) == len(element.operands) else None

    def _read(self, element: Element, at: Sequence[Node], frame: Frame) -> Node:
        source, position = self.contents[element.tensor], self._position(element)
        if position is not None and not element.checked:
            return _spread(source, frame, position)
        if position is not None and (margins := _margins(position, source.shape)):
            moved = [index + before for index, before in zip(position, margins[0], strict=True)]
            return _spread(pad(source, *margins), frame, moved)
        return take_or_zero(reshape(source, [source.size]), flat_positions(at, source.shape), 0)

    def _write(self, write: Write, frame: Frame, mask: Node | None) -> None:
        target, position = write.target, self._position(write.target)
        base = self.contents[target.tensor]
        box = None if position is None or target.checked else _box(position)
        self.pieces[target.tensor] += box is None or volume(box.shape) != base.size
        if self.pieces[target.tensor] > _MOST_PIECES:
            raise _Unliftable
        if box and set(frame) <= set(box.axes):
            value = self._value(write.value, frame)
            value = value if mask is None else where(mask, value, self._value(target, frame))
            self.contents[target.tensor] = box.filled(base, value, frame)
            return
        if not (found := _accumulation(write)) or (box is None and target.dtype.is_half):
            raise _Unliftable
        reducer, term = found.reducer, self._value(found.term, frame)
        if box is None:
            at = [self._value(coordinate, frame) for coordinate in target.operands]
            places = flat_positions(at, base.shape)
            places = broadcast_to(places if mask is None else where(mask, places, -1), term.shape)
            flat = scatter(reducer, reshape(base, [base.size]), places, term, 0)
            self.contents[target.tensor] = reshape(flat, base.shape)
            return
        term = term if mask is None else where(mask, term, identity(reducer, term.dtype))
        kept = tuple(axis for axis in frame if axis in box.axes)
        total = _total(reducer, term, [k for k, axis in enumerate(frame) if axis not in kept])
        old = self._value(target, kept)
        self.contents[target.tensor] = box.filled(base, apply(reducer, old, total), kept)


def _total(reducer: str, term: Node, axes: Sequence[int]) -> Node:
    is_product = isinstance(term, Elementwise) and term.primitive == "mul"
    if reducer == "add" and is_product and term.dtype is term.dtype.widened:
        return contract(term.operands[0], term.operands[1], axes)
    return reduce(reducer, term, axes)


class _Box(NamedTuple):
    """Along each dimension: a start, a step, and the loop that takes the steps, if any does."""

    starts: list[Size]
    steps: list[int]
    axes: list[Axis | None]

    @property
    def shape(self) -> list[Size]:
        return [axis.extent if axis else 1 for axis in self.axes]

    def filled(self, base: Node, value: Node, frame: Frame) -> Node:
        shape = self.shape
        at = dict(zip(self.axes, coordinates(shape), strict=True))
        return overwrite(base, view(value, shape, [at[x] for x in frame]), self.starts, self.steps)


def _box(position: Sequence[Index]) -> _Box | None:
    box = _Box([], [], [])
    for index in position:
        axis, *others = axes_of(index) or [None]
        step = stride(index, axis) if axis else 1
        if others or not isinstance(step, int) or (axis and axis in box.axes):
            return None
        box.starts.append(index - axis * step if axis else index)
        box.steps.append(step)
        box.axes.append(axis)
    return box


def _margins(
    position: Sequence[Index], shape: Sequence[Size]
) -> tuple[list[Size], list[Size]] | None:
    """The zeros to put before and after each dimension, if a few bring the position in range."""
    before: list[Size] = []
    after: list[Size] = []
    for index, size in zip(position, shape, strict=True):
        if not (span := bounds(index)):
            return None
        before.append(maximum(-span[0], 0))
        after.append(maximum(span[1] + 1 - size, 0))
    fits = all(isinstance(n, int) and n <= _WIDEST_MARGIN for n in (*before, *after))
    return (before, after) if fits else None


def _shape(frame: Frame) -> tuple[Size, ...]:
    return tuple(axis.extent for axis in frame)


def _moved(position: Sequence[Index], frame: Frame) -> list[Index]:
    """From the loops' counters to the coordinates of a value."""
    at = dict(zip(frame, coordinates(_shape(frame)), strict=True))
    return [substitute(index, at) for index in position]


def _spread(x: Node, frame: Frame, position: Sequence[Index]) -> Node:
    return view(x, _shape(frame), _moved(position, frame))
