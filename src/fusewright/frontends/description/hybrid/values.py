"""What an expression can stand for, and arithmetic on numbers.

A number is one of Python's, an index of loop counters and sizes, or a node that data bears on.
Python's integers are int64, and its floats are float64 until they meet a tensor's float type.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from fusewright.errors import GraphError
from fusewright.frontends.description import limits
from fusewright.frontends.description.hybrid.tree import Tensor
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Atom,
    Axis,
    Binary,
    Expr,
    Index,
    Shape,
    at_most,
    maximum,
    minimum,
    terms_of,
)
from fusewright.graph.nodes import Constant, Node, apply, cast, constant, size_value, where
from fusewright.graph.primitives import PRIMITIVES, compute
from fusewright.operators import arithmetic

MOST_TURNS = 1 << 48  # of a loop; no size is taken to be greater
_LONGEST_INDEX = 400  # characters


class Kind(NamedTuple):
    """A `weak` float gives way to any other."""

    dtype: DType
    weak: bool = False


PYTHON_FLOAT = Kind(DType.float64, weak=True)


@dataclass(frozen=True)
class Scalar:
    node: Node
    weak: bool = False


@dataclass(frozen=True)
class Slab:
    """The part of a tensor at these first coordinates."""

    tensor: Tensor
    position: tuple[Number, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.tensor.shape[len(self.position) :]


Number: TypeAlias = bool | int | float | Expr | Scalar
Value: TypeAlias = "Number | Slab | str | tuple[Value, ...] | None"


def described(value: Value) -> str:
    if isinstance(value, Scalar | Expr | int | float):
        return f"a number of type {kind_of(value).dtype}"
    names = {Slab: "a tensor", str: "a string", tuple: "a tuple"}
    return names.get(type(value), "None")


def literal(value: object) -> Value:
    """A constant of the source, or an attribute."""
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise GraphError("an integer does not fit 64 bits")
    if isinstance(value, list) and not any(isinstance(item, list) for item in value):
        return packed([literal(item) for item in value[: limits.TUPLE_LENGTH + 1]])
    if not (value is None or isinstance(value, int | float | str)):
        raise GraphError(f"a constant of type {type(value).__name__} is not supported")
    return value


def packed(items: list[Value]) -> tuple[Value, ...]:
    level, count = items, 0
    while level:
        if (count := count + len(level)) > limits.TUPLE_LENGTH:
            raise GraphError(f"a tuple has more than {limits.TUPLE_LENGTH} items")
        level = [x for item in level if isinstance(item, tuple) for x in item]
    return tuple(items)


def number(value: Value) -> Number:
    """A tensor of one element counts as that element only with an index."""
    if not isinstance(value, Scalar | Expr | int | float):
        raise GraphError(f"expected a number, not {described(value)}")
    return value


def integer(value: Value) -> int | Expr | Scalar:
    found = number(value)
    if isinstance(found, float) or kind_of(found).dtype.is_float:
        raise GraphError(f"expected an integer, not {described(value)}")
    return int(found) if isinstance(found, int) else found


def kind_of(value: Number) -> Kind:
    if isinstance(value, Scalar):
        return Kind(value.node.dtype, value.weak)
    if isinstance(value, bool | float):
        return PYTHON_FLOAT if isinstance(value, float) else Kind(DType.bool)
    return Kind(DType.uint64 if isinstance(value, int) and value >= 2**63 else DType.int64)


def node_of(value: Number, dtype: DType) -> Node:
    if isinstance(value, Scalar):
        return cast(value.node, dtype)
    if isinstance(value, Expr):
        return size_value(value, dtype)
    if isinstance(value, float) and dtype.is_integer and not math.isfinite(value):
        raise GraphError(f"{value} is not an integer")
    return constant(value, dtype)


def joined(a: Kind, b: Kind) -> Kind:
    """A kind for the values of both. Floats win over integers, and then the wider type."""
    low, high = sorted(
        (a, b), key=lambda x: (x.dtype.is_float, not x.weak, x.dtype.kind != "b", x.dtype.bits)
    )
    if low.dtype.is_half and high.dtype.is_half and low != high:
        return Kind(DType.float32)
    if {low.dtype.kind, high.dtype.kind} == {"i", "u"}:
        signed, unsigned = sorted((low.dtype, high.dtype), key=lambda dtype: dtype.kind)
        bits = max(signed.bits, 2 * unsigned.bits)
        return Kind(DType[f"int{bits}"] if bits <= 64 else unsigned)
    return high


def common_kind(*values: Number) -> Kind:
    """A constant takes the type of an integer of 32 bits, if it fits."""
    typed = [kind_of(value) for value in values if type(value) is not int]
    kind = functools.reduce(joined, typed, Kind(DType.bool))
    least, greatest = kind.dtype.limits
    for value in values:
        if type(value) is int and not (kind.dtype.bits >= 32 and least <= value <= greatest):
            kind = joined(kind, kind_of(value))
    return kind


def computed(function: Callable[..., Node], kind: Kind, *operands: Number) -> Number:
    """Of Python's numbers, the result is one too."""
    result = function(*(node_of(operand, kind.dtype) for operand in operands))
    if all(isinstance(operand, int | float) for operand in operands):
        folded: Number = _folded(result).item()
        return folded
    return Scalar(result, kind.weak and result.dtype.is_float)


def _folded(node: Any) -> Any:
    if isinstance(node, Constant):
        return node.dtype.numpy.type(node.value)
    return compute(node.primitive, [_folded(x).reshape(1) for x in node.operands], node.dtype)[0]


def truth(value: Value) -> bool | Scalar:
    if isinstance(value, Scalar | Expr):
        return Scalar(node_of(value, DType.bool))
    return bool(number(value) if isinstance(value, Slab) else value)


def chosen(condition: Scalar, a: Value, b: Value) -> Scalar:
    kind = common_kind(a := number(a), b := number(b))
    return Scalar(where(condition.node, node_of(a, kind.dtype), node_of(b, kind.dtype)), kind.weak)


_ON_INDICES: dict[str, Callable[[Index, Index], Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": minimum,
    "max": maximum,
    "floor_divide": operator.floordiv,
    "floor_mod": operator.mod,
}
_FORMULAS: dict[str, Callable[..., Node]] = {
    "floor_divide": arithmetic.floor_divide,
    "floor_mod": arithmetic.floor_mod,
    "sign": arithmetic.sign,
    "isnan": arithmetic.isnan,
    "isinf": arithmetic.isinf,
    "isfinite": arithmetic.isfinite,
}
_FLOAT_FORMULAS = {"rsqrt": arithmetic.rsqrt, "sigmoid": arithmetic.sigmoid}


def operate(name: str, *values: Value) -> Number:
    """`name` is a primitive or one of the formulas above. `div` is true division."""
    operands = [number(value) for value in values]
    if (exact := _on_indices(name, operands)) is not None:
        return exact
    kind = common_kind(*operands)
    takes = PRIMITIVES[name].kinds if name in PRIMITIVES else "iuf"
    is_reciprocal = name == "pow" and isinstance(operands[1], int) and operands[1] < 0
    if takes == "f" and name in PRIMITIVES and PRIMITIVES[name].jumps and not kind.dtype.is_float:
        return operands[0]
    if takes == "f" or name in ("div", *_FLOAT_FORMULAS) or is_reciprocal:
        kind = kind if kind.dtype.is_float else PYTHON_FLOAT
    elif kind.dtype is DType.bool and "b" not in takes:
        kind = Kind(DType.int64)
    formula = _FORMULAS.get(name) or _FLOAT_FORMULAS.get(name) or functools.partial(apply, name)
    return computed(formula, kind, *operands)


def _on_indices(name: str, operands: list[Number]) -> Index | None:
    """Keeps to the index algebra, so that ranges and independence can be proved."""
    indices = [x for x in operands if isinstance(x, int | Expr) and not isinstance(x, bool)]
    if len(indices) != len(operands) or not any(isinstance(x, Expr) for x in indices):
        return None
    a, b = indices[0], indices[-1]
    # Sums and products are right modulo 2^64 whatever happens on the way; nothing else is.
    if name not in ("neg", "add", "sub", "mul") and not all(map(cannot_overflow, indices)):
        return None
    if name in ("lt", "le", "eq", "ne"):
        return _decided(name, a, b)
    if name.startswith("floor_") and not at_most(1, b):
        return None
    if name != "neg" and name not in _ON_INDICES:
        return None
    result = -a if name == "neg" else _ON_INDICES[name](a, b)
    is_short = isinstance(result, int) or len(result.key) <= _LONGEST_INDEX
    return result if is_short and cannot_overflow(result, size=1) else None


def _decided(name: str, a: Index, b: Index) -> bool | None:
    if name in ("eq", "ne"):
        is_known = a == b or at_most(a + 1, b) or at_most(b + 1, a)
        return (a == b) == (name == "eq") if is_known else None
    a += name == "lt"
    return True if at_most(a, b) else False if at_most(b + 1, a) else None


def cannot_overflow(index: Index, size: int = MOST_TURNS) -> bool:
    """While no symbol exceeds `size`. The algebra's proofs know nothing of wrapping."""

    def magnitude(x: Index) -> int:
        if isinstance(x, Binary):
            return max(magnitude(x.left), magnitude(x.right))
        if isinstance(x, Atom):
            return magnitude(x.extent) if isinstance(x, Axis) else size
        terms = terms_of(x).items()
        return sum(abs(factor) * math.prod(map(magnitude, atoms)) for atoms, factor in terms)

    return magnitude(index) < 2**62
