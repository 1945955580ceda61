"""Folds constants, shares equal nodes and drops dead ones. No rule changes an IEEE result."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np

from fusewright.graph.dtypes import DType
from fusewright.graph.index import at_most, bounds, estimate
from fusewright.graph.nodes import (
    Constant,
    Elementwise,
    Gather,
    Graph,
    Input,
    Mosaic,
    Node,
    Reduce,
    Scatter,
    View,
    apply,
    cast,
    constant,
    view,
    where,
    with_operands,
)
from fusewright.graph.primitives import compute
from fusewright.graph.reductions import reduce
from fusewright.graph.views import as_write, without_repeats

# Repeated squaring in float64 stays far inside a float32 ULP up to here.
_LARGEST_UNROLLED_POWER = 64


def simplify(graph: Graph) -> Graph:
    simplifier = _Simplifier()
    return graph.remapped({node: simplifier.visit(node) for node in graph.nodes()})


class _Simplifier:
    def __init__(self) -> None:
        self._simple: dict[Node, Node] = {}
        self._by_content: dict[Hashable, Node] = {}

    def visit(self, node: Node) -> Node:
        """Recurses only into the few nodes that a rule has just made."""
        if node not in self._simple:
            current = with_operands(node, map(self.visit, node.operands))
            if (better := _rewrite(current)) is not None:
                simple = self.visit(better)
            else:
                simple = self._by_content.setdefault(_content(current), current)
            self._simple[node] = self._simple[simple] = simple
        return self._simple[node]


def _content(node: Node) -> tuple[object, ...]:
    if isinstance(node, Input):
        return (node,)
    if isinstance(node, Constant):  # as text, since 0.0 == -0.0 and NaN != NaN
        return node.shape, node.dtype, repr(node.value), math.copysign(1, node.value)
    return type(node), *(id(v) if k in ("callee", "bodies") else v for k, v in vars(node).items())


def _rewrite(node: Node) -> Node | None:
    if isinstance(node, View):
        return _fold_view(node)
    if isinstance(node, Reduce) and node.reducer in ("max", "min"):
        distinct = without_repeats(node.operands[0], node.axes)  # max(x, x) = x
        if distinct is not node.operands[0]:
            return reduce(node.reducer, distinct, node.axes, keepdims=True)
    if isinstance(node, Gather) and isinstance(source := node.operands[0], Constant):
        is_zero = source.value == 0 and math.copysign(1, source.value) > 0
        if is_zero or at_most(1, source.shape[node.axis]):  # an empty axis gives 0
            return constant(source.value, node.dtype, node.shape)
    if isinstance(node, Scatter) and _changes_nothing(node):
        return node.operands[0]
    if not isinstance(node, Elementwise):
        return None
    constants = [x for x in node.operands if isinstance(x, Constant)]
    if len(constants) == len(node.operands):
        return _folded(node, constants)
    if node.primitive == "cast":
        return _fold_casts(node) or _sink_broadcast(node)
    return _apply_identity(node) or _sink_broadcast(node)


def _folded(node: Elementwise, constants: list[Constant]) -> Node:
    """bfloat16 goes through float32, as in NumPy, which would have to import a slow module."""

    def held(dtype: DType) -> DType:
        return dtype.widened if dtype is DType.bfloat16 and node.primitive != "bitcast" else dtype

    arrays = [np.array([x.value], held(x.dtype).numpy) for x in constants]
    value = compute(node.primitive, arrays, held(node.dtype)).item()
    return constant(value, node.dtype, node.shape)


def _changes_nothing(node: Scatter) -> bool:
    """Whether it writes a constant over the same one."""
    base, _, updates = node.operands
    if node.reducer or not (isinstance(base, Constant) and isinstance(updates, Constant)):
        return False
    return _content(base)[1:] == _content(updates)[1:]


def _fold_view(node: View) -> Node | None:
    (source,) = node.operands
    folded = view(source, node.shape, node.position)
    while isinstance(folded, View) and (inner := view_of_piece(folded)) is not None:
        folded = inner
    return None if isinstance(folded, View) and folded.operands[0] is source else folded


def view_of_piece(node: View) -> Node | None:
    """A view that stays inside one piece of a mosaic reads just that piece."""
    (source,) = node.operands
    write = as_write(source)
    # An array that is written in place is best read back from there.
    is_forwarded = write is not None and write.value.size == 1
    if not isinstance(source, Mosaic) or not (source.is_dense or is_forwarded):
        return None
    spans = [span for index in node.position if (span := bounds(index))]
    if len(spans) < source.rank:
        return None
    for piece, placement in [*zip(source.operands, source.placements, strict=True)][bool(write) :]:
        for (low, high), start, size in zip(spans, placement.starts, piece.shape, strict=True):
            if not (at_most(high - start, size - 1) and at_most(start, low)):
                break
        else:
            at = [i - start for i, start in zip(node.position, placement.starts, strict=True)]
            return view(piece, node.shape, at)
    return None


def _sink_broadcast(node: Elementwise) -> Node | None:
    """f(broadcast(a), broadcast(b)) = broadcast(f(a, b)), which computes each value once."""
    varying = [x for x in node.operands if not isinstance(x, Constant)]
    first = varying[0]
    if not isinstance(first, View):
        return None
    small = first.operands[0].shape
    alike = all(
        isinstance(x, View) and (x.position, x.operands[0].shape) == (first.position, small)
        for x in varying
    )
    if not alike or estimate(first.operands[0].size) >= estimate(node.size):
        return None
    operands = tuple(
        constant(x.value, x.dtype, small) if isinstance(x, Constant) else x.operands[0]
        for x in node.operands
    )
    return view(
        Elementwise(small, node.dtype, operands, node.primitive), node.shape, first.position
    )


def _fold_casts(node: Elementwise) -> Node | None:
    """cast(cast(x)) = cast(x), when the first cast loses nothing."""
    (middle,) = node.operands
    if not (isinstance(middle, Elementwise) and middle.primitive == "cast"):
        return None
    (x,) = middle.operands
    is_exact = x.dtype.kind == middle.dtype.kind and x.dtype.bits < middle.dtype.bits
    still_rounds = not (x.dtype.is_half and x.dtype is node.dtype)
    return cast(x, node.dtype) if x.dtype is DType.bool or (is_exact and still_rounds) else None


def _apply_identity(node: Elementwise) -> Node | None:
    first, last = node.operands[0], node.operands[-1]
    if isinstance(first, Constant):
        if node.primitive == "select":
            return node.operands[1 if first.value else 2]
        if node.primitive in ("add", "mul", "max", "min", "and", "or"):  # constants go last
            return apply(node.primitive, last, first)
    if node.primitive == "select" and (chosen := _fold_selection(node)):
        return chosen
    if not isinstance(last, Constant):
        return None
    value, dtype = last.value, node.dtype
    match node.primitive:
        case "mul" | "div" if value == 1:
            return first
        # Adding +0.0 turns -0.0 into +0.0, so only the other zero is neutral.
        case "add" if value == 0 and (dtype.is_integer or math.copysign(1, value) < 0):
            return first
        case "sub" if value == 0 and math.copysign(1, value) > 0:
            return first
        case "div" if dtype.is_float and abs(math.frexp(value)[0]) == 0.5:
            inverse = dtype.convert(1 / value)
            return first * inverse if inverse * value == 1 else None
        case "and" | "or" if dtype is DType.bool:
            return first if value == (node.primitive == "and") else last
        case "pow":
            return _constant_power(first, value)
    return None


def _fold_selection(node: Elementwise) -> Node | None:
    """where(a < b, b, a) = max(a, b), except for floats, whose NaN would differ."""
    condition, chosen, otherwise = node.operands
    if chosen is otherwise:
        return chosen
    is_order = isinstance(condition, Elementwise) and condition.primitive in ("lt", "le")
    if is_order and node.dtype.is_integer and {*condition.operands} == {chosen, otherwise}:
        return apply("max" if condition.operands[1] is chosen else "min", chosen, otherwise)
    return None


def _constant_power(x: Node, exponent: float) -> Node | None:
    if exponent == 0:
        return constant(1, x.dtype, x.shape)
    if x.dtype.is_integer:
        return _by_squaring(x, int(exponent)) if exponent > 0 else None
    if exponent in (1, 2, 3):
        return _by_squaring(x, int(exponent))
    if exponent == -1:
        return 1 / x
    if exponent in (0.5, -0.5, 1.5):
        # Unlike sqrt, pow gives +0 for -0 and +inf for -inf.
        root = where(apply("eq", x, -math.inf), math.inf, apply("sqrt", x + 0))
        return root if exponent == 0.5 else 1 / root if exponent < 0 else apply("abs", x) * root
    if x.dtype.bits < 64 and abs(exponent) <= _LARGEST_UNROLLED_POWER and exponent % 1 == 0:
        power = _by_squaring(cast(x, DType.float64), abs(int(exponent)))
        return cast(power if exponent > 0 else 1 / power, x.dtype)
    return None


def _by_squaring(x: Node, exponent: int) -> Node:
    if exponent == 1:
        return x
    half = _by_squaring(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half
