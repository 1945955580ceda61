"""Nodes that no operator of a description stands for, in terms of nodes that one does."""

from __future__ import annotations

import math
from collections.abc import Callable

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Index, coordinates, maximum, minimum
from fusewright.graph.nodes import (
    Mosaic,
    Node,
    Placement,
    apply,
    constant,
    iota,
    size_value,
    view,
    where,
)
from fusewright.graph.views import pad
from fusewright.operators.arithmetic import equal, isinf


def _with_sign(x: Node, model: Node) -> Node:
    size = apply("abs", x)
    return where((model < 0) | (1 / model < 0), -size, size)


def _log1p(x: Node) -> Node:
    """Dividing by the rounded `1 + x`, less 1, cancels the error of that rounding."""
    rounded = x + 1
    corrected = apply("log", rounded) * (x / (rounded - 1))
    return where(equal(rounded, 1) | equal(x, math.inf), x, corrected)


def _cosh(x: Node) -> Node:
    """`exp(x)` itself would overflow a little before the result does."""
    root = apply("exp", apply("abs", x) / 2)
    return root / 2 * root + 0.5 / root / root


def _sinh(x: Node) -> Node:
    """Where `expm1` overflows, `sinh` and `cosh` differ only in sign."""
    near = (apply("expm1", x) - apply("expm1", -x)) / 2
    return where(isinf(near), _with_sign(_cosh(x), x), near)


def _hypot(x: Node, y: Node) -> Node:
    large, small = (apply(name, apply("abs", x), apply("abs", y)) for name in ("max", "min"))
    ratio = where(equal(large, 0), 0, small / large)
    return where(isinf(x) | isinf(y), math.inf, large * apply("sqrt", ratio * ratio + 1))


FLOAT_FORMULAS: dict[str, Callable[..., Node]] = {
    "ceil": lambda x: -apply("floor", -x),
    "trunc": lambda x: where(x < 0, apply("ceil", x), apply("floor", x)),
    "copysign": _with_sign,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "cbrt": lambda x: _with_sign(apply("pow", apply("abs", x), 1 / 3), x),
    "hypot": _hypot,
}


def margins(node: Mosaic, piece: Node, placement: Placement) -> tuple[list[int], list[int]] | None:
    """What lies before and after a piece, if it is dense and those are fixed."""
    sides = zip(node.shape, placement.starts, piece.shape, strict=True)
    head, tail = placement.starts, [size - start - count for size, start, count in sides]
    before, after = ([n for n in side if isinstance(n, int)] for side in (head, tail))
    is_fixed = len(before) == len(after) == node.rank
    return (before, after) if is_fixed and set(placement.steps) == {1} else None


def as_selections(node: Mosaic) -> Node:
    """Each piece, spread over the whole shape and chosen where it lies."""
    result = None
    for piece, placement in zip(node.operands, node.placements, strict=True):
        if (around := margins(node, piece, placement)) is not None:
            spread, is_inside = (
                pad(piece, *around),
                pad(constant(1, DType.float32, piece.shape), *around) > 0,
            )
        else:
            spread, is_inside = _spread(node, piece, placement)
        result = spread if result is None else where(is_inside, spread, result)
    assert result is not None
    return result


def _spread(node: Mosaic, piece: Node, placement: Placement) -> tuple[Node, Node]:
    position: list[Index] = []
    is_inside = constant(True, DType.bool)
    sides = zip(
        coordinates(node.shape), placement.starts, placement.steps, piece.shape, strict=True
    )
    for axis, (i, start, step, count) in enumerate(sides):
        position.append(minimum(maximum(i - start, 0) // step, count - 1))
        along = iota(node.shape, axis) - size_value(start)
        is_inside &= (
            (along >= 0) & (along < size_value(count * step)) & equal(apply("rem", along, step), 0)
        )
    return view(piece, node.shape, position), is_inside
