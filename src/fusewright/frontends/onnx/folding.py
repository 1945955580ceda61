"""Works out small tensors during translation, so that shape arithmetic becomes symbolic sizes.

Rules build nodes for everything. Only when an operator needs a shape, an axis or a bound is the
node behind it evaluated here, to an array of numbers and of formulas in the size symbols.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from fusewright.frontends.onnx.sizes import Sizes
from fusewright.graph.dtypes import DType
from fusewright.graph.evaluation import index_value
from fusewright.graph.index import (
    Expr,
    Size,
    Symbol,
    bind,
    ceil_div,
    coordinates,
    leaves_of,
    substitute,
)
from fusewright.graph.nodes import (
    Constant,
    Contract,
    Elementwise,
    Gather,
    Iota,
    Mosaic,
    Node,
    Reduce,
    Scan,
    Scatter,
    View,
    topological,
)
from fusewright.graph.primitives import Array
from fusewright.reference.interpreter import Interpreter

MOST_ELEMENTS = 4096
_FOLDED = Constant, Iota, View, Mosaic, Gather, Elementwise, Reduce, Scan, Scatter
_EXACT_FLOATS = {DType.float32: 1 << 24, DType.float64: 1 << 53}  # they hold each integer to here
_FINEST_FRACTION = 1024


class _Opaque(Exception):
    """The operation has no formula in the symbols."""


@dataclass(frozen=True)
class _Ratio:
    """A float that depends on symbols. It is exact if the denominator is a power of two."""

    numerator: Size
    denominator: int


def is_small(node: Node) -> bool:
    fixed = [size for size in node.shape if isinstance(size, int)]
    return len(fixed) == node.rank and math.prod(fixed) <= MOST_ELEMENTS


class Folder:
    """`literal` gives the array behind an input that is a weight, and None for any other."""

    def __init__(self, sizes: Sizes, literal: Callable[[Node], Array | None]) -> None:
        self._sizes, self._literal = sizes, literal
        self.values: dict[Node, Array | None] = {}  # with the type `object` where symbols occur
        self._interpreter = Interpreter({}, wide=False)

    def fold(self, root: Node) -> Array | None:
        """None if it depends on data, or has no formula."""
        for node in topological([root], stop=_Settled(self.values)):
            if node not in self.values:
                self.values[node] = self._folded(node)
        found = self.values[root]
        is_inexact = found is not None and found.dtype == object and root.dtype.is_float
        return None if is_inexact else found

    def _folded(self, node: Node) -> Array | None:
        if not is_small(node):
            return None
        if not isinstance(node, _FOLDED):
            return self._literal(node)
        operands = [self.values[x] for x in node.operands]
        arrays = [array for array in operands if array is not None]
        return self.compute(node, arrays) if len(arrays) == len(operands) else None

    def compute(self, node: Node, operands: list[Array]) -> Array | None:
        indices = node.position if isinstance(node, View) else ()
        indices = (node.index,) if isinstance(node, Iota) else indices
        if isinstance(node, Mosaic):
            indices = tuple(start for place in node.placements for start in place.starts)
        has_symbols = any(isinstance(leaf, Symbol) for i in indices for leaf in leaves_of(i))
        if not has_symbols and all(array.dtype != object for array in operands):
            with np.errstate(all="ignore"):
                return np.asarray(self._interpreter.evaluate(node, operands))
        if has_symbols and not isinstance(node, Iota):
            return None
        try:
            result = np.asarray(self._symbolic(node, [x.astype(object) for x in operands]), object)
        except _Opaque:
            return None
        if any(isinstance(x, Expr | _Ratio) for x in result.flat):
            return result.reshape(_shape(node))
        plain = [node.dtype.convert(x) for x in result.flat]
        return np.array(plain, node.dtype.numpy).reshape(_shape(node))

    def _symbolic(self, node: Node, operands: list[Array]) -> Any:
        shape, axes = _shape(node), coordinates(node.shape)
        match node:
            case Iota():
                return [substitute(node.index, bind(axes, at)) for at in np.ndindex(shape)]
            case View():
                grid = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
                picked = operands[0][tuple(index_value(i, grid) for i in node.position)]
                return np.broadcast_to(np.asarray(picked, object), shape)
            case Mosaic():
                numbers = np.cumsum([0, *(x.size for x in operands)])
                pieces = [
                    np.arange(x.size).reshape(x.shape) + n
                    for x, n in zip(operands, numbers, strict=False)
                ]
                order = self._interpreter.evaluate(replace(node, dtype=DType.int64), pieces)
                return np.concatenate([x.ravel() for x in operands])[order]
            case Gather():
                places = [self._sizes.fixed(place) for place in operands[1].flat]
                return np.take(operands[0], np.array(places, int), node.axis, mode="clip")
            case Elementwise():
                rows = zip(*(array.flat for array in operands), strict=True)
                return [self._element(node.primitive, node, *row) for row in rows]
            case Reduce() if not isinstance(node, Contract):
                step = functools.partial(self._element, node.reducer, node)
                total = operands[0]
                for axis in node.axes:
                    total = np.frompyfunc(step, 2, 1).reduce(total, axis, keepdims=True)
                return total
        raise _Opaque

    def _element(self, primitive: str, node: Node, *row: Any) -> Any:
        source = node.operands[-1].dtype
        if primitive == "select":
            return row[1] if row[0] else row[2]
        if source.is_float:
            return self._of_floats(primitive, node.dtype, [_ratio(x) for x in row])
        a, b, sizes = row[0], row[-1], self._sizes
        match primitive:
            case "cast" if node.dtype is DType.bool:
                return not sizes.equal(a, 0)
            case "cast" if node.dtype.is_float:
                return self._float(_Ratio(a, 1), node.dtype)
            case "cast" if node.dtype is DType.int64:
                return a
            case "cast" if node.dtype is DType.int32 and sizes.at_most(self._abs(a), 2**31 - 1):
                return a
            case "add" | "sub" | "mul":
                return getattr(operator, primitive)(a, b)
            case "neg":
                return -a
            case "abs":
                return self._abs(a)
            case "div" | "rem" if sizes.at_most(1, b):
                quotient = self._truncated(a, b)
                return quotient if primitive == "div" else a - quotient * b
            case "max" | "min":
                return b if sizes.at_most(a, b) == (primitive == "max") else a
            case "eq" | "ne":
                return sizes.equal(a, b) == (primitive == "eq")
            case "lt" | "le":
                return sizes.at_most(a + (primitive == "lt"), b)
        raise _Opaque

    def _of_floats(self, primitive: str, dtype: DType, row: list[_Ratio]) -> Any:
        (a, m), (b, n) = ((x.numerator, x.denominator) for x in (row[0], row[-1]))
        if primitive in ("floor", "ceil"):
            return self._float(_Ratio(a // m if primitive == "floor" else ceil_div(a, m), 1), dtype)
        if primitive == "cast" and dtype in (DType.int32, DType.int64):
            return self._truncated(a, m)
        if m.bit_count() > 1 or n.bit_count() > 1:
            raise _Opaque
        match primitive:
            case "cast" if dtype.is_float:
                return self._float(row[0], dtype)
            case "add" | "sub":
                return self._float(_Ratio(getattr(operator, primitive)(a * n, b * m), m * n), dtype)
            case "mul":
                return self._float(_Ratio(a * b, m * n), dtype)
            case "div" if isinstance(b, int) and b > 0:
                return self._float(_Ratio(a * n, m * b), dtype)
            case "max" | "min":
                is_last = self._sizes.at_most(a * n, b * m) == (primitive == "max")
                return self._float(row[is_last], dtype)
        raise _Opaque

    def _float(self, ratio: _Ratio, dtype: DType) -> Any:
        """Below the limit, rounding a quotient cannot carry it to a whole number."""
        if isinstance(ratio.numerator, int):
            return dtype.convert(ratio.numerator / ratio.denominator)
        if not self._sizes.at_most(self._abs(ratio.numerator), _EXACT_FLOATS.get(dtype, -1)):
            raise _Opaque
        return ratio

    def _abs(self, size: Size) -> Size:
        return size if self._sizes.at_most(0, size) else -size

    def _truncated(self, a: Size, b: Size) -> Size:
        return a // b if self._sizes.at_most(0, a) else -(-a // b)


def _ratio(x: Any) -> _Ratio:
    if isinstance(x, _Ratio):
        return x
    if not math.isfinite(x) or (exact := Fraction(float(x))).denominator > _FINEST_FRACTION:
        raise _Opaque
    return _Ratio(exact.numerator, exact.denominator)


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(size for size in node.shape if isinstance(size, int))


class _Settled:
    """The nodes whose operands need no look: those that are folded already, or are too large."""

    def __init__(self, values: dict[Node, Array | None]) -> None:
        self._values = values

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        return node in self._values or not (isinstance(node, _FOLDED) and is_small(node))
