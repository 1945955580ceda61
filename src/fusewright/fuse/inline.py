"""Turns an element of a node into a scalar value, computed from the buffers of staged nodes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Atom,
    Axis,
    Binary,
    Index,
    at_most,
    axes_of,
    bind,
    coordinates,
    flatten,
    parts_of,
    substitute,
    volume,
    within,
)
from fusewright.graph.nodes import Constant, Elementwise, Gather, Iota, Mosaic, Node, View
from fusewright.graph.primitives import PRIMITIVES
from fusewright.graph.views import without_reshape
from fusewright.kernel.ir import Buffer, Conversion, Op, Value, Values

At = tuple[Index, ...]


class Inliner:
    """The value of a half node may come back as float32, not yet rounded."""

    def __init__(self, buffers: Mapping[Node, Buffer], origins: Mapping[Node, str]) -> None:
        self.values = Values()
        self.origins: dict[str, None] = {}
        self.computed: list[Node] = []
        self._buffers, self._origins = buffers, origins
        self._known: dict[tuple[Node, At, bool], Value] = {}
        self._picks: dict[Axis, Value] = {}  # coordinates that come from data

    def note(self, node: Node) -> None:
        self.computed.append(node)
        if node in self._origins:
            self.origins[self._origins[node]] = None

    def rounded(self, node: Node, at: At, guarded: bool = False) -> Value:
        return self.values.cast(self.element(node, at, guarded), node.dtype, Conversion)

    def element(self, node: Node, at: At, guarded: bool = False) -> Value:
        """With `guarded`, `at` may lie outside the node; the value is then unspecified."""
        key = node, at, guarded
        if key not in self._known:
            if node in self._buffers:
                self._known[key] = self._load(node, flatten(at, node.shape), guarded)
            else:
                self._known[key] = self._compute(node, at, guarded)
                self.note(node)
        return self._known[key]

    def _load(self, node: Node, offset: Index, guarded: bool) -> Value:
        offset, shift = self._split(offset)
        is_unsafe = guarded and (shift is not None or not within(offset, node.size))
        return self.values.load(self._buffers[node], offset, is_unsafe, shift)

    def _split(self, index: Index) -> tuple[Index, Value | None]:
        """An index as the sum of what the loops decide, and of what comes from data."""
        if axes_of(index).isdisjoint(self._picks):
            return index, None
        terms = []
        for product, factor in parts_of(index).items():
            if not axes_of(volume(product)).isdisjoint(self._picks):
                index -= volume(product) * factor
                factors = (*map(self._atom, product), self.values.position(factor))
                terms.append(self._combined("mul", factors))
        return index, self._combined("add", terms)

    def _index(self, index: Index) -> Value:
        rest, picked = self._split(index)
        known = self.values.position(rest)
        return known if picked is None else self.values.op("add", picked, known)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Axis) and atom in self._picks:
            return self._picks[atom]
        if not isinstance(atom, Binary):
            return self.values.position(atom)
        op, left, right = self.values.op, self._index(atom.left), self._index(atom.right)
        if atom.name in ("min", "max"):
            return op(atom.name, left, right)
        dividend = left
        if not at_most(0, atom.left):  # the primitive truncates, and an index floors
            lowered = self._index(atom.left - atom.right + 1)
            dividend = op("select", op("lt", left, self.values.position(0)), lowered, left)
        quotient = op("div", dividend, right)
        return quotient if atom.name == "div" else op("sub", left, op("mul", quotient, right))

    def _combined(self, primitive: str, operands: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self.values.op, primitive), operands)

    def _compute(self, node: Node, at: At, guarded: bool) -> Value:
        match node:
            case Constant():
                return self.values.const(node.dtype, node.value)
            case Iota():
                return self._index(substitute(node.index, bind(coordinates(node.shape), at)))
            case View():
                return self.element(node.operands[0], node.source_position(at), guarded)
            case Elementwise():
                return self._elementwise(node, at, guarded)
            case Mosaic():
                return self._mosaic(node, at, guarded)
        assert isinstance(node, Gather), node
        return self._gather(node, at, guarded)

    def _elementwise(self, node: Elementwise, at: At, guarded: bool) -> Value:
        values, primitive = self.values, node.primitive
        must_round = primitive == "cast" or PRIMITIVES[primitive].jumps
        operands = [self.element(x, at, guarded) for x in node.operands]
        if must_round:
            operands = [
                values.cast(v, x.dtype) for v, x in zip(operands, node.operands, strict=True)
            ]
        if primitive == "cast":
            return values.cast(operands[0], node.dtype)
        if primitive == "bitcast":
            return values.op(primitive, *operands, dtype=node.dtype)
        if primitive == "select":
            return self._select(*operands)
        kind = Op if must_round else Conversion
        return values.op(primitive, *(values.cast(v, v.dtype.widened, kind) for v in operands))

    def _select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        dtype = chosen.dtype if chosen.dtype is otherwise.dtype else chosen.dtype.widened
        sides = (self.values.cast(side, dtype, Conversion) for side in (chosen, otherwise))
        return self.values.op("select", condition, *sides)

    def _mosaic(self, node: Mosaic, at: At, guarded: bool) -> Value:
        """Later pieces are selected over earlier ones. Those that equal the first need no test."""
        result: Value | None = None
        first = None
        pieces = sorted(
            zip(node.operands, node.placements, strict=True),
            key=lambda pair: not (node.is_layered or isinstance(pair[0], Constant)),
        )
        for piece, placement in pieces:
            inside = [i - start for i, start in zip(at, placement.starts, strict=True)]
            tests = self._range_tests(inside, piece.shape)
            if tests is None:
                continue
            position = tuple(0 if n == 1 else i for i, n in zip(inside, piece.shape, strict=True))
            value = self.element(piece, position, guarded or bool(tests))
            if result is None or not tests:
                result = first = value
            elif value is not first or result is not first:
                result = self._select(self._combined("and", tests), value, result)
        return result or self.values.const(node.dtype, node.dtype.convert(0))

    def _range_tests(self, at: Sequence[Index], shape: Sequence[Index]) -> list[Value] | None:
        """What must hold for `at` to be inside `shape`; None if it never is."""
        tests = []
        for index, size in zip(at, shape, strict=True):
            for low, high in ((0, index), (index, size - 1)):
                if at_most(high + 1, low):
                    return None
                if not at_most(low, high):
                    tests.append(self.values.op("le", self._index(low), self._index(high)))
        return tests

    def _gather(self, node: Gather, at: At, guarded: bool) -> Value:
        values, (source, indices), axis = self.values, node.operands, node.axis
        after, extent = axis + indices.rank, source.shape[axis]
        index = self.element(indices, at[axis:after], guarded)
        index = values.op("min", index, values.position(extent - 1))
        index = values.op("max", index, values.const(DType.int64, 0))
        pick = Axis(-1 - len(self._picks), extent)
        self._picks[pick] = index
        position, may_be_empty = (*at[:axis], pick, *at[after:]), not at_most(1, extent)
        if (stored := without_reshape(source)) in self._buffers:
            found = self._load(stored, flatten(position, source.shape), guarded or may_be_empty)
        else:
            found = self.element(source, position, guarded or may_be_empty)
        if not may_be_empty:
            return found
        is_filled = values.op("lt", values.position(0), values.position(extent))
        return self._select(is_filled, found, values.const(node.dtype, node.dtype.convert(0)))
