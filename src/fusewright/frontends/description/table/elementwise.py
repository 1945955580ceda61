"""Arithmetic, comparisons, selections and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fusewright.errors import GraphError
from fusewright.frontends.description.layouts import like_fractal
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.frontends.description.schema import capacity
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, cast, constant, where
from fusewright.operators import arithmetic
from fusewright.operators.arithmetic import widen
from fusewright.operators.shapes import select, stack

_OPERANDS = {1: "x", 2: "x y"}


def _broadcast(op: Operation, operands: Sequence[Node]) -> list[Node]:
    # Labels differ between the uses of a tensor, so one is enough and the rank tells the rest.
    if any(tensor.is_fractal for tensor in (*op.tensors, op.result)):
        widest = max(operands, key=lambda x: x.rank)
        operands = [
            like_fractal(x, widest) if widest.rank > max(x.rank, 3) and not t.is_fractal else x
            for x, t in zip(operands, op.tensors, strict=True)
        ]
    return op.sizes.broadcast(operands)


def _common_type(op: Operation, positions: slice = slice(None)) -> DType:
    """Floats win over integers, then tensors over literals, then the wider type."""
    return max(
        op.tensors[positions],
        key=lambda t: (t.dtype.is_float, t.dtype is not DType.bool, t.value is None, t.dtype.bits),
    ).dtype


def _numbers(op: Operation, operands: Sequence[Node]) -> list[Node]:
    """The operands of arithmetic, in one shape and in a type that can hold the result."""
    dtype = max(_common_type(op), op.dtype, key=capacity)
    dtype = DType.int8 if dtype is DType.bool else dtype
    return _broadcast(op, [cast(x, dtype) for x in operands])


def _row(names: str, arity: int, meaning: str, function: Callable[..., Node] | str) -> None:
    """Registers arithmetic that is a function of nodes, or a primitive."""
    compute = functools.partial(apply, function) if isinstance(function, str) else function
    operator(names, _OPERANDS[arity], meaning)(lambda op, *xs: compute(*_numbers(op, xs)))


def _test(names: str, arity: int, meaning: str, function: Callable[..., Node]) -> None:
    def build(op: Operation, *operands: Node) -> Node:
        dtype = _common_type(op)
        return function(*_broadcast(op, [cast(x, dtype) for x in operands]))

    operator(names, _OPERANDS[arity], meaning)(build)


def _truth(x: Node) -> Node:
    return cast(x, DType.bool)


def _fast_gelu(x: Node) -> Node:
    return widen(x) * arithmetic.sigmoid(widen(x) * 1.702)


def _add_least(x: Node) -> Node:
    least = {DType.float32: 2.0**-126, DType.float16: 2.0**-24}.get(x.dtype)
    return x + least if least else x


_row("Abs", 1, "absolute value", "abs")
_row("Neg", 1, "-x", "neg")
_row("Sign", 1, "-1, 0 or 1", arithmetic.sign)
_row("Floor", 1, "rounds down", lambda x: apply("floor", x) if x.dtype.is_float else x)
_row("Square", 1, "x * x", lambda x: x * x)
_row("Sqrt", 1, "square root", "sqrt")
_row("Rsqrt", 1, "1 / sqrt(x)", arithmetic.rsqrt)
_row("Reciprocal", 1, "1 / x", lambda x: 1 / x)
_row("Exp", 1, "exponential", "exp")
_row("Expm1", 1, "exp(x) - 1", "expm1")
_row("Log", 1, "natural logarithm", "log")
_row("Erf", 1, "error function", "erf")
_row("Tanh", 1, "hyperbolic tangent", "tanh")
_row("Sin", 1, "sine", "sin")
_row("Cos", 1, "cosine", "cos")
_row("Asin ASin", 1, "inverse sine", "asin")
_row("ACos", 1, "inverse cosine", "acos")
_row("Atan", 1, "inverse tangent", "atan")
_row("Asinh", 1, "inverse hyperbolic sine", "asinh")
_row("Acosh", 1, "inverse hyperbolic cosine", "acosh")
_row("FastGeLU", 1, "x / (1 + exp(-1.702 x))", _fast_gelu)
_row("AddMinValue", 1, "x + 2^-126 in float32, x + 2^-24 in float16, else x", _add_least)
_row("ZerosLike", 1, "zeros of x's shape", lambda x: constant(0, x.dtype, x.shape))

_row("Add TensorAdd", 2, "x + y", "add")
_row("Sub", 2, "x - y", "sub")
_row("Mul", 2, "x * y", "mul")
_row("Div RealDiv", 2, "x / y, truncated if the result is an integer type", "div")
_row("FloorDiv", 2, "x / y, rounded down", arithmetic.floor_divide)
_row("Mod", 2, "the remainder with the sign of x", "rem")
_row("FloorMod", 2, "the remainder with the sign of y", arithmetic.floor_mod)
_row("Pow", 2, "x to the power of y", "pow")
_row("Maximum", 2, "the greater; NaN if either is", "max")
_row("Minimum", 2, "the lesser; NaN if either is", "min")
_row("Atan2", 2, "the angle whose tangent is x / y, in all four quadrants", "atan2")

_test("IsNan", 1, "whether x is NaN", arithmetic.isnan)
_test("IsInf", 1, "whether x is infinite", arithmetic.isinf)
_test("IsFinite", 1, "whether x is neither infinite nor NaN", arithmetic.isfinite)
_test("Equal", 2, "x == y", arithmetic.equal)
_test("NotEqual", 2, "x != y", arithmetic.not_equal)
_test("Less", 2, "x < y", lambda x, y: x < y)
_test("LessEqual", 2, "x <= y", lambda x, y: x <= y)
_test("Greater", 2, "x > y", lambda x, y: x > y)
_test("GreaterEqual", 2, "x >= y", lambda x, y: x >= y)
_test("LogicalNot", 1, "not x", lambda x: ~_truth(x))
_test("LogicalAnd", 2, "x and y", lambda x, y: _truth(x) & _truth(y))
_test("LogicalOr", 2, "x or y", lambda x, y: _truth(x) | _truth(y))


@operator("AddN", "x...", "the sum of all operands, from left to right")
def add_all(op: Operation, *operands: Node) -> Node:
    return functools.reduce(Node.__add__, _numbers(op, operands))


@operator("Round", "x [decimals]", "rounds, with ties to even")
def round_to(op: Operation, x: Node) -> Node:
    return arithmetic.round_to(x, op.integer("decimals", 0))


@operator("Cast", "x [dst_type]", "converts to the declared type; floats truncate to integers")
def convert(op: Operation, x: Node) -> Node:
    return cast(x, op.dtype)


@operator("Select", "c x y", "x where c is not zero, else y")
def choose(op: Operation, condition: Node, x: Node, y: Node) -> Node:
    return where(*_broadcast(op, [condition, cast(x, op.dtype), cast(y, op.dtype)]))


def _selection(name: str, sign: str, holds: Callable[[Node, Node], Node]) -> None:
    @operator(name, "a b x y", f"x where a {sign} b, else y")
    def build(op: Operation, a: Node, b: Node, x: Node, y: Node) -> Node:
        dtype = _common_type(op, slice(2))
        typed = cast(a, dtype), cast(b, dtype), cast(x, op.dtype), cast(y, op.dtype)
        a, b, x, y = _broadcast(op, typed)
        return where(holds(a, b), x, y)


_selection("SelectGT", ">", Node.__gt__)
_selection("SelectGE", ">=", Node.__ge__)
_selection("SelectLT", "<", Node.__lt__)
_selection("SelectLE", "<=", Node.__le__)


@operator("Complex", "re im", "re + i im", takes_complex=True)
def join_parts(op: Operation, real: Node, imaginary: Node) -> Node:
    if not op.result.parts or any(tensor.parts for tensor in op.tensors):
        raise GraphError("makes a complex tensor of two real ones")
    return stack(_broadcast(op, [cast(real, op.dtype), cast(imaginary, op.dtype)]), -1)


def _part(name: str, meaning: str, position: int) -> None:
    @operator(name, "z", meaning, takes_complex=True)
    def build(op: Operation, z: Node) -> Node:
        if op.result.parts or not op.tensors[0].parts:
            raise GraphError("makes a real tensor of a complex one")
        return select(z, -1, position)


_part("CReal", "the real part", 0)
_part("CImag", "the imaginary part", 1)
