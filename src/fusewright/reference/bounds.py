"""For each element, the least and the greatest value that correct code may give.

This is interval arithmetic over the interpreter. IEEE arithmetic and integers keep an interval of
one value, so they are checked to the last bit. A math function widens it by its error bound, a sum
by its length, and a half by the rounding that may be left out. An interval that spans the type's
limits allows anything, NaN too: that is where rounding decides a jump or meets a pole.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.graph.callees.draws import Draw
from fusewright.graph.control import Nested
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import (
    Call,
    Contract,
    Elementwise,
    Gather,
    Graph,
    Input,
    Node,
    Reduce,
    Result,
    Scan,
    Scatter,
    View,
    constant,
)
from fusewright.graph.primitives import PRIMITIVES, Array
from fusewright.reference.interpreter import Interpreter, Values, compact

Interval = tuple[Array, Array]  # the same array twice where the value is certain

MATH_ULPS = 8  # ours stay within 3, and NumPy's, which stand in for the truth, within 4
PAIRWISE_CHAIN = 1024  # a plain sum this long errs more than a pairwise sum of any length
CALL_ULPS = 256  # for an opaque call, of each element plus a typical one

_FLOAT_ONLY = {name for name, row in PRIMITIVES.items() if row.kinds == "f" and not row.jumps}
_APPROXIMATE = _FLOAT_ONLY - {"copysign", "sqrt"} | {"pow"}
_LEAST_AT_ZERO = {"abs", "cosh", "hypot"}
_BREAKS_AT_ZERO = {"div": 1, "pow": 0, "atan2": 0}  # which operand
_ERRATIC_ON_INTEGERS = {"and", "or", "xor", "shl", "shr", "popcount", "rem", "pow", "bitcast"}


def bounds_of(graph: Graph, inputs: Sequence[Array], sizes: Mapping[Symbol, int]) -> Values:
    """Like `interpret`, but each array has a first axis of 2: the least and the greatest values."""
    return _IntervalInterpreter(sizes).run(graph, inputs)


class _UndecidedError(Exception):
    """Rounding decides which way a branch goes, or how long a loop runs."""


class _IntervalInterpreter(Interpreter):
    def __init__(self, sizes: Mapping[Symbol, int]) -> None:
        super().__init__(sizes, wide=False)
        self._in_float64 = Interpreter({}, wide=True)
        self._in_float64.sizes = self.sizes

    def storage(self, dtype: DType) -> DType:
        return dtype.widened

    def evaluate(self, node: Node, operands: list[Any]) -> Any:
        if isinstance(node, Input):
            return (super().evaluate(node, operands),) * 2
        if isinstance(node, Call) or 0 in self.shape(node.shape):
            return self._ends(node, operands)
        if isinstance(node, Elementwise):
            low, high = self._primitive(node, operands)
            is_exact = node.primitive in ("cast", "bitcast", "select", "neg", "abs", "max", "min")
        else:
            low, high = self._structure(node, operands)
            is_exact = not isinstance(node, Reduce | Scan)
        if node.dtype.is_half and not is_exact:  # it may be kept in float32, or be rounded
            rounded = [end.astype(node.dtype.numpy).astype(np.float32) for end in (low, high)]
            return np.minimum(low, rounded[0]), np.maximum(high, rounded[1])
        return low, high

    def nested(self, node: Nested, operands: list[Any]) -> list[Any]:
        try:
            return super().nested(node, operands)
        except _UndecidedError:
            zeros = [constant(0, dtype, shape) for shape, dtype in node.results]
            return [
                _widened(self.evaluate(zero, []), zero.dtype, k < node.first_check)
                for k, zero in enumerate(zeros)
            ]

    def number(self, value: Any) -> int:
        if _is_unsure(value):
            raise _UndecidedError
        return super().number(value[0])

    def _ends(self, node: Node, operands: list[Interval]) -> Interval:
        """The interval of a node that grows with each of its operands."""
        low = super().evaluate(node, [low for low, _ in operands])
        if all(low is high for low, high in operands):
            return low, low
        return low, super().evaluate(node, [high for _, high in operands])

    def _structure(self, node: Node, operands: list[Interval]) -> Interval:
        result = self._ends(node, operands)
        if isinstance(node, Gather | Scatter) and np.any(_is_unsure(operands[1])):
            return _widened(result, node.dtype, True)
        if isinstance(node, Result):
            (source,) = node.operands
            is_unknown = isinstance(source, Call) and source.callee == Draw(repeatable=False)
            result = _widened(_hull(result, node.dtype), node.dtype, is_unknown)
            if node.dtype.is_float:
                size = _magnitude(result)
                typical = np.nan_to_num(size, posinf=0).mean()
                return _loosened(result, (size + typical) * CALL_ULPS * _epsilon(node.dtype))
        elif isinstance(node, Reduce | Scan | Scatter) and node.reducer in ("add", "mul"):
            return self._combination(node, operands, result)
        return result

    def _combination(
        self, node: Reduce | Scan | Scatter, operands: list[Interval], ends: Interval
    ) -> Interval:
        """A sum or a product, in any order."""
        is_monotone = node.reducer == "add" and not isinstance(node, Contract)
        if not node.dtype.is_float:
            is_sure = is_monotone or ends[0] is ends[1]
            return ends if is_sure else _widened(ends, node.dtype, True)
        combine = functools.partial(self._in_float64.evaluate, node)
        top = combine([_magnitude(x) if _is_float(x) else x[0] for x in operands])
        count = self._chain_length(node)
        steps = 4 + math.sqrt(count) if node.reducer == "add" else count
        slack = top * steps * _epsilon(node.dtype)
        if isinstance(node, Contract) and all(map(_is_widened_bfloat16, node.operands)):
            # The dot instructions take subnormal factors, products and sums as zero.
            ones = np.broadcast_to(1.0, operands[0][0].shape)
            sums = sum(combine([_magnitude(x), ones]) for x in operands)
            slack = slack + (2 * count + sums) * np.finfo(np.float32).tiny
        if not is_monotone and ends[0] is not ends[1]:
            # Moving the factors within their intervals changes no more than growing all of them.
            grown = [_magnitude(x, grown=True) if _is_float(x) else x[0] for x in operands]
            slack = slack + combine(grown) - top
        # An operand that may be infinite leaves nothing to go by.
        lost = np.isinf(top) & (ends[0] is not ends[1])
        return _widened(_loosened(_hull(ends, node.dtype), slack), node.dtype, lost)

    def _chain_length(self, node: Reduce | Scan | Scatter) -> int:
        """How many terms may be combined one after another."""
        if isinstance(node, Scatter):
            return math.prod(self.shape(node.operands[1].shape))
        shape = self.shape(node.operands[0].shape)
        if isinstance(node, Scan):
            return shape[node.axis]
        count = math.prod(shape[axis] for axis in node.axes)
        if isinstance(node, Contract) or node.reducer == "mul":
            return count
        # NumPy sums the last axes pairwise, and we promise no less.
        kept = [axis for axis, size in enumerate(shape) if axis not in node.axes and size != 1]
        row = math.prod(shape[max(kept, default=-1) + 1 :])
        return count // max(row, 1) * min(row, PAIRWISE_CHAIN)

    def _primitive(self, node: Elementwise, operands: list[Interval]) -> Interval:
        name = node.primitive
        evaluate = functools.partial(Interpreter.evaluate, self, node)
        if name in ("eq", "ne") and node.operands[0] is node.operands[1]:  # a test for NaN
            return _widened(self._ends(node, operands), node.dtype, _is_anything(operands[0]))
        points = [_samples(x, name in _LEAST_AT_ZERO) for x in operands]
        result = _hull((evaluate(list(at)) for at in itertools.product(*points)), node.dtype)
        if name in _APPROXIMATE and node.dtype.is_float:
            slack = _magnitude(result) * MATH_ULPS * _epsilon(node.dtype)
            if name in ("sin", "cos"):  # an extreme may lie between the ends
                slack = slack + _width(operands[0]) ** 2
            result = _loosened(result, slack)
        return _widened(result, node.dtype, _undecided(node, operands))


def _is_widened_bfloat16(node: Node) -> bool:
    while isinstance(node, View) or (isinstance(node, Elementwise) and node.primitive == "cast"):
        (node,) = node.operands
        if node.dtype is DType.bfloat16:
            return True
    return False


def _samples(x: Interval, with_zero: bool) -> list[Array]:
    """The points of an interval at which a primitive may have its extremes."""
    low, high = x
    if low is high:
        return [low]
    return [low, high, np.clip(np.zeros_like(low), low, high)] if with_zero else [low, high]


def _undecided(node: Elementwise, operands: list[Interval]) -> Any:
    """Where the values at the ends of the operands' intervals do not bound the result."""
    name, source = node.primitive, node.operands[-1].dtype
    low, high = operands[0]
    undecided: Any = False
    if name == "cast" and source.is_float and node.dtype.is_integer:
        least, greatest = node.dtype.limits
        undecided = ~((np.trunc(low) >= float(least)) & (high < float(greatest + 1)))
    if name == "select" or all(low is high for low, high in operands):
        return undecided
    unsure = functools.reduce(np.logical_or, map(_is_unsure, operands))
    undecided = functools.reduce(np.logical_or, map(_is_anything, operands), undecided)
    if name in ("eq", "ne"):
        undecided = undecided | (low <= operands[1][1]) & (operands[1][0] <= high) & unsure
    elif name == "cast" and node.dtype is DType.bool:
        undecided = undecided | _spans_zero(operands[0])
    elif name == "bitcast" or (name in _ERRATIC_ON_INTEGERS and source.is_integer):
        undecided = unsure
    elif name in _BREAKS_AT_ZERO:
        undecided = undecided | _spans_zero(operands[_BREAKS_AT_ZERO[name]])
    elif name == "tan":
        undecided = undecided | (np.tan(low) > np.tan(high)) | (_width(operands[0]) > 1)
    elif name == "rem":
        quotients = [np.trunc(a.astype(np.float64) / b) for a, b in itertools.product(*operands)]
        undecided = undecided | _is_unsure(_hull(quotients, DType.float64))
    return undecided


def _epsilon(dtype: DType) -> float:
    return float(np.finfo(dtype.widened.numpy).eps)


def _is_unsure(x: Interval) -> Any:
    return x[0] < x[1]


def _is_anything(x: Interval) -> Any:
    return (x[0] == -np.inf) & (x[1] == np.inf)


def _spans_zero(x: Interval) -> Any:
    return (x[0] <= 0) & (x[1] >= 0) & _is_unsure(x)


def _is_float(x: Interval) -> bool:
    return x[0].dtype.kind == "f"


def _width(x: Interval) -> Array:
    return np.where(_is_unsure(x), x[1] - x[0], 0)


def _magnitude(x: Interval, grown: bool = False) -> Array:
    """The greatest absolute value, plus the width if `grown`. What is broadcast stays so."""
    low, high = map(compact, x)
    top = np.maximum(np.abs(low), np.abs(high))
    return np.broadcast_to(top + _width((low, high)) if grown else top, x[0].shape)


def _hull(samples: Iterable[Array], dtype: DType) -> Interval:
    """The interval that holds all samples."""
    first, *others = samples
    low = high = first
    mixed: Any = False
    for sample in others:
        low, high = np.minimum(low, sample), np.maximum(high, sample)
        mixed = mixed | (np.isnan(sample) != np.isnan(first))
    return _widened((low, high), dtype, mixed)


def _loosened(x: Interval, slack: Array) -> Interval:
    """Wider by `slack` and by a few of the least steps. An infinity stays what it is."""
    margin = slack + MATH_ULPS * np.finfo(x[0].dtype).smallest_subnormal
    low, high = (np.where(np.isinf(end), 0, margin) for end in x)
    return np.asarray(x[0] - low, x[0].dtype), np.asarray(x[1] + high, x[0].dtype)


def _widened(x: Interval, dtype: DType, anything: Any) -> Interval:
    """Allows any value where `anything` holds."""
    if not np.any(anything):
        return x
    least, greatest = np.array(dtype.limits, x[0].dtype)
    return np.where(anything, least, x[0]), np.where(anything, greatest, x[1])
