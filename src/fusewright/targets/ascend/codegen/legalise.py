"""Rewrites a graph in the operations and types of the vector unit, or refuses it."""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn

from fusewright.errors import UnsupportedError
from fusewright.graph.control import Bind, If, Loop, nested_in
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import (
    Call,
    Elementwise,
    Graph,
    Input,
    Node,
    Reduce,
    Scan,
    Scatter,
    apply,
    cast,
    constant,
    where,
    with_operands,
)
from fusewright.graph.printing import printable
from fusewright.operators.arithmetic import equal, not_equal, widen
from fusewright.targets.ascend.codegen.functions import FUNCTIONS

TYPES = {DType.bool, DType.int32, DType.int64, DType.float16, DType.bfloat16, DType.float32}

_ARITHMETIC = {"neg", "add", "sub", "mul", "max", "min", "eq", "ne", "lt", "le", "select"}
# What needs no rewriting, by `DType.kind`.
_NATIVE = {
    "b": {"not", "and", "or", "xor", "select"},
    "i": _ARITHMETIC | {"not", "and", "or", "xor"},
    "f": _ARITHMETIC | {"div", "abs", "copysign", "exp", "log", "sqrt"},
}
_REWRITTEN = {
    "b": {"cast", "max", "min", "eq", "ne", "lt", "le"},
    "i": {"cast", "abs", "div", "rem"},
    "f": {"cast", *FUNCTIONS},
}
_REFUSED: dict[type[Node], str] = {
    Scatter: "a scatter",
    Loop: "a loop",
    If: "a branch",
    Bind: "a size that comes from data",
}


def require_types(graph: Graph) -> None:
    """Refuses the types that this target lacks, before `simplify` brings in float64 of its own."""
    for whole in (graph, *(body for node in nested_in(graph) for body in node.bodies)):
        for node in whole.nodes():
            if node.dtype not in TYPES:
                _refuse(whole, node, f"the type {node.dtype}")


def legalise(graph: Graph) -> Graph:
    """Takes a graph after `simplify`, which may have turned its loops into array code."""
    new: dict[Node, Node] = {}
    origins: dict[Node, str] = {}
    for node in graph.nodes():
        if node.dtype is DType.float64:
            continue
        if any(x.dtype is DType.float64 for x in node.operands):
            base, exponent = _unrolled_power(node.operands[0])
            legal = _cast(_whole_power(_cast(new[base], DType.float32), exponent), node.dtype)
        else:
            legal = _legal(graph, node, [new[operand] for operand in node.operands])
        new[node] = legal
        if node in graph.origins:
            origins.setdefault(legal, graph.origins[node])
    for node in graph.checks:
        _refuse(graph, node, "a check that can fail at run time")
    outputs = tuple(new[node] for node in graph.outputs)
    updates = tuple((target, new[value]) for target, value in graph.updates)
    return Graph(graph.inputs, outputs, updates, origins=origins)


def _legal(graph: Graph, node: Node, operands: list[Node]) -> Node:
    if type(node) in _REFUSED:
        _refuse(graph, node, _REFUSED[type(node)])
    if isinstance(node, Call):
        _refuse(graph, node, f"a call of {printable(node.callee.name)}")
    made = with_operands(node, operands)
    if isinstance(made, Elementwise):
        taken = operands[-1].dtype
        if made.primitive in _REWRITTEN[taken.kind]:
            return _elementwise(made)
        if made.primitive not in _NATIVE[taken.kind]:
            _refuse(graph, node, f"{made.primitive} of {taken}")
    elif isinstance(made, Reduce | Scan) and made.dtype is DType.bool:
        numbers = _cast(operands[0], DType.float32)
        return not_equal(replace(made, dtype=numbers.dtype, operands=(numbers,)), 0)
    return made


def _unrolled_power(node: Node) -> tuple[Node, int]:
    """The base and the exponent of a whole power, which `simplify` writes as float64 products."""
    assert isinstance(node, Elementwise)
    if node.primitive == "cast":
        return node.operands[0], 1
    base, exponent = _unrolled_power(node.operands[1])
    if node.primitive == "div":
        return base, -exponent
    return base, exponent + _unrolled_power(node.operands[0])[1]


def _whole_power(x: Node, exponent: int) -> Node:
    """More than three roundings in float32 would lose too much."""
    if exponent in (4, -2):
        root = x * x if exponent > 0 else 1 / x
        return root * root
    return FUNCTIONS["pow"](x, constant(exponent, x.dtype, x.shape))


def _elementwise(node: Elementwise) -> Node:
    primitive, operands = node.primitive, node.operands
    x = operands[0]
    if primitive == "cast":
        return _cast(x, node.dtype)
    if x.dtype is DType.bool:
        numbers = (_cast(operand, DType.float32) for operand in operands)
        return _cast(apply(primitive, *numbers), DType.bool)
    if primitive == "abs":
        return apply("max", x, -x)
    if primitive == "div":
        return _quotient(*operands)
    if primitive == "rem":
        return where(equal(operands[1], 0), 0, x - _quotient(*operands) * operands[1])
    return cast(FUNCTIONS[primitive](*map(widen, operands)), node.dtype)


def _cast(x: Node, dtype: DType) -> Node:
    if x.dtype is dtype:
        return x
    if dtype is DType.bool:
        return not_equal(x, 0)
    if x.dtype is DType.bool:
        return _cast(where(x, constant(1, dtype.widened), 0), dtype)
    if x.dtype.is_half or dtype.is_half:
        x = cast(x, DType.float32)
    return cast(x, dtype)


def _quotient(a: Node, b: Node) -> Node:
    """Only int64 can be divided. The two divisors that could trap never reach the division."""
    is_zero, is_minus_one = equal(b, 0), equal(b, -1)
    safe = where(is_zero | is_minus_one, 1, b)
    quotient = cast(cast(a, DType.int64) / cast(safe, DType.int64), a.dtype)
    return where(is_zero, 0, where(is_minus_one, -a, quotient))


def _refuse(graph: Graph, node: Node, what: str) -> NoReturn:
    """Blames the first operator that the node is part of, or feeds."""
    reached = {node}
    for later in graph.nodes():
        if later is node or not reached.isdisjoint(later.operands):
            reached.add(later)
            if later in graph.origins and not isinstance(later, Input):
                place = printable(graph.origins[later])
                raise UnsupportedError(f"{place}: the Ascend target cannot express {what}")
    raise UnsupportedError(f"the Ascend target cannot express {what}")
