"""Translates expressions."""

from __future__ import annotations

import ast
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from fusewright.errors import GraphError
from fusewright.frontends.description.hybrid.tree import Element, element
from fusewright.frontends.description.hybrid.values import (
    PYTHON_FLOAT,
    Kind,
    Number,
    Scalar,
    Slab,
    Value,
    chosen,
    described,
    integer,
    kind_of,
    literal,
    node_of,
    number,
    operate,
    packed,
    truth,
)
from fusewright.frontends.description.schema import quoted
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Expr, Size

OPERATORS: dict[type[ast.operator], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "floor_mod",
    ast.Pow: "pow",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "shr",
}
_ORDERS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le", ast.Eq: "eq", ast.NotEq: "ne"}
_UNARY = {
    *("abs", "sign", "floor", "ceil", "trunc", "round", "sqrt", "rsqrt", "exp", "expm1", "log"),
    *("sigmoid", "tanh", "erf", "sin", "cos", "atan", "isnan", "isinf", "isfinite", "popcount"),
}
_BINARY = {"power": "pow", "atan2": "atan2"}
_CASTS = {dtype.name: Kind(dtype) for dtype in DType}
_CASTS |= {"int": Kind(DType.int64), "float": PYTHON_FLOAT}


def dtype_named(value: Value) -> DType:
    if not isinstance(value, str) or value not in DType.__members__:
        shown = quoted(value) if isinstance(value, str) else described(value)
        raise GraphError(f"{shown} is not a data type")
    return DType[value]


def unsupported(node: ast.AST) -> GraphError:
    return GraphError(f"Python's {type(node).__name__} is not part of the hybrid language")


class Expressions(ABC):
    """`uncertain` counts the conditions and loops around the code at hand that may skip it."""

    uncertain = 0

    @abstractmethod
    def look_up(self, name: str) -> Value: ...

    @abstractmethod
    def allocate(self, shape: Value, dtype: Value) -> Slab: ...

    @abstractmethod
    def check_index(self, index: int | Expr, size: Size) -> None:
        """Refuses an index that is sure to leave its dimension."""

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return literal(node.value)
            case ast.Name():
                return self.look_up(node.id)
            case ast.Tuple() | ast.List():
                return packed([self.value(item) for item in node.elts])
            case ast.Attribute():
                return _attribute(self.value(node.value), node.attr)
            case ast.Subscript():
                return self._item(self.value(node.value), node.slice)
            case ast.BinOp() if type(node.op) in OPERATORS:
                return binary(OPERATORS[type(node.op)], *map(self.value, (node.left, node.right)))
            case ast.UnaryOp():
                return _unary(node.op, self.value(node.operand))
            case ast.BoolOp():
                return self._logic(isinstance(node.op, ast.And), node.values)
            case ast.Compare():
                sides = [self.value(side) for side in (node.left, *node.comparators)]
                tests = map(_compared, node.ops, sides, sides[1:])
                return _combined("and", tests)
            case ast.IfExp():
                holds = truth(self.value(node.test))
                if isinstance(holds, bool):
                    return self.value(node.body if holds else node.orelse)
                return chosen(holds, self._maybe(node.body), self._maybe(node.orelse))
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, node)
            case ast.Call():
                raise GraphError("only the language's own functions can be called, by name")
        raise unsupported(node.op if isinstance(node, ast.BinOp) else node)

    def target(self, node: ast.Subscript) -> Element:
        slab = self.value(node.value)
        if not isinstance(slab, Slab):
            raise GraphError(f"cannot assign to an item of {described(slab)}")
        if rest := (slab := self._indexed(slab, node.slice)).shape:
            raise GraphError(f"only single elements can be assigned, not {list(rest)} of them")
        return _element(slab)

    def _maybe(self, node: ast.expr) -> Value:
        self.uncertain += 1
        value = self.value(node)
        self.uncertain -= 1
        return value

    def _logic(self, is_and: bool, operands: Sequence[ast.expr]) -> Value:
        """As in Python, the result is the operand that settles the matter."""
        result = self.value(operands[0])
        for operand in operands[1:]:
            holds = truth(result)
            if isinstance(holds, Scalar):
                other = self._maybe(operand)
                result = chosen(holds, *((other, result) if is_and else (result, other)))
            elif holds == is_and:
                result = self.value(operand)
        return result

    def _item(self, whole: Value, key: ast.expr) -> Value:
        if isinstance(whole, Slab):
            part = self._indexed(whole, key)
            return part if part.shape else Scalar(_element(part))
        if not isinstance(whole, tuple):
            raise GraphError(f"{described(whole)} has no items")
        if isinstance(key, ast.Slice):
            parts = [self.value(x) if x else None for x in (key.lower, key.upper, key.step)]
            ends = [end for end in parts if isinstance(end, int | None)]
            if len(ends) < len(parts) or ends[2] == 0:
                raise GraphError("a tuple's slice needs constant integers, and a step other than 0")
            return whole[ends[0] : ends[1] : ends[2]]
        index = integer(self.value(key))
        if isinstance(index, int):
            if not -len(whole) <= index < len(whole):
                raise GraphError(f"a tuple of {len(whole)} has no item {index}")
            return whole[index]
        result: Value = False
        for k, item in enumerate(whole):
            holds = truth(operate("or", *(operate("eq", index, j) for j in (k, k - len(whole)))))
            result = chosen(holds, item, result) if isinstance(holds, Scalar) else result
            result = item if holds is True else result
        return result

    def _indexed(self, slab: Slab, key: ast.expr) -> Slab:
        given = self.value(key)
        items = given if isinstance(given, tuple) else (given,)
        position = [integer(x) for item in items for x in _items(item)]
        if len(position) > len(slab.shape):
            raise GraphError(f"a tensor of rank {len(slab.shape)} has {len(position)} indices")
        for index, size in zip(position, slab.shape, strict=False):
            if not self.uncertain and not isinstance(index, Scalar):
                self.check_index(index, size)
        return Slab(slab.tensor, (*slab.position, *position))

    def _call(self, name: str, node: ast.Call) -> Value:
        arguments = [self.value(argument) for argument in node.args]
        keywords = {keyword.arg: self.value(keyword.value) for keyword in node.keywords}
        if name in ("allocate", "output_tensor"):
            names = ("shape", "dtype", "scope")
            given = dict(zip(names, arguments, strict=False))
            if len(arguments) > len(names) or keywords.keys() - (set(names) - given.keys()):
                raise GraphError(f"{name} takes a shape, a data type and a scope")
            shape, dtype = (keywords.get(key, given.get(key)) for key in names[:2])
            return self.allocate(shape, dtype or "float32")
        if keywords:
            raise GraphError(f"{quoted(name)} takes no keywords")
        return _called(name, arguments)


def _items(value: Value) -> tuple[Value, ...]:
    return value if isinstance(value, tuple) else (value,)


def _element(slab: Slab) -> Element:
    return element(slab.tensor, [node_of(index, DType.int64) for index in slab.position])


def _attribute(owner: Value, name: str) -> Value:
    if isinstance(owner, Slab) and name in ("shape", "dtype"):
        return owner.shape if name == "shape" else owner.tensor.dtype.name
    raise GraphError(f"{described(owner)} has no attribute {quoted(name)}")


def _combined(name: str, operands: Iterable[Number]) -> Number:
    return functools.reduce(functools.partial(operate, name), operands)


def binary(name: str, a: Value, b: Value) -> Value:
    if name == "add" and isinstance(a, tuple) and isinstance(b, tuple):
        return packed([*a, *b])
    return operate(name, a, b)


def _unary(operator: ast.unaryop, value: Value) -> Value:
    if isinstance(operator, ast.UAdd):
        return number(value)
    if isinstance(operator, ast.Not):
        return operate("not", truth(value))
    return operate("neg" if isinstance(operator, ast.USub) else "not", value)


def _compared(operator: ast.cmpop, a: Value, b: Value) -> Number:
    if isinstance(operator, ast.In | ast.NotIn) and isinstance(b, tuple):
        matches = [_compared(ast.Eq(), a, item) for item in b]
        found = _combined("or", [False, *matches])
        return found if isinstance(operator, ast.In) else operate("not", found)
    if isinstance(operator, ast.Is | ast.IsNot) and b is None:
        return (a is None) == isinstance(operator, ast.Is)
    if type(operator) not in _ORDERS:
        raise unsupported(operator)
    name = _ORDERS[type(operator)]
    if name in ("eq", "ne") and isinstance(a, tuple) and isinstance(b, tuple):
        pairs = [_compared(ast.Eq(), x, y) for x, y in zip(a, b, strict=False)]
        same = _combined("and", [len(a) == len(b), *pairs])
        return same if name == "eq" else operate("not", same)
    if name in ("eq", "ne") and (isinstance(a, str | None) or isinstance(b, str | None)):
        return (a == b) == (name == "eq")
    return operate(name, *((b, a) if isinstance(operator, ast.Gt | ast.GtE) else (a, b)))


def _called(name: str, arguments: list[Value]) -> Value:
    if name in ("min", "max"):
        operands = _items(arguments[0]) if len(arguments) == 1 else arguments
        if not operands:
            raise GraphError(f"{name} needs an operand")
        return _combined(name, map(number, operands))
    count = 2 if name in ("ceil_div", *_BINARY) else 1
    if name not in ("len", "ceil_div", *_UNARY, *_BINARY, *_CASTS):
        raise GraphError(f"{quoted(name)} is not a function of the hybrid language")
    if len(arguments) != count:
        raise GraphError(f"{name} takes {count} operand{'s' * (count - 1)}, not {len(arguments)}")
    first, last = arguments[0], arguments[-1]
    if name == "len":
        if isinstance(first, Slab) and first.shape:
            return first.shape[0]
        if not isinstance(first, tuple):
            raise GraphError(f"{described(first)} has no length")
        return len(first)
    if name == "ceil_div":
        return operate("floor_divide", operate("sub", operate("add", first, last), 1), last)
    if name in _CASTS:
        return _converted(number(first), _CASTS[name])
    return operate(_BINARY.get(name, name), *arguments)


def _converted(value: Number, kind: Kind) -> Number:
    if kind_of(value) == kind:
        return value
    return Scalar(node_of(value, kind.dtype), kind.weak)
