"""Operators that are more than a function of their operands."""

from __future__ import annotations

from fusewright.errors import UnsupportedError
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.frontends.description.table.movement import filled_shape
from fusewright.graph.nodes import Node, cast
from fusewright.graph.views import reshape
from fusewright.operators.noise import standard_normal


def _store(op: Operation, target: Node, value: Node) -> Node:
    if [n for n in value.shape if n != 1] == [n for n in target.shape if n != 1]:
        value = reshape(value, target.shape)
    op.stores[0] = op.sizes.stretch(cast(value, target.dtype), target.shape)
    return op.stores[0]


@operator("Assign", "dst v", "stores v in dst, for later operators too; the output is dst itself")
def assign(op: Operation, target: Node, value: Node) -> Node:
    op.echoes[0] = 0
    return _store(op, target, value)


@operator("InplaceAssign", "dst v r", "stores v in dst, and gives r, or dst with `fake_output`")
def assign_and_pass(op: Operation, target: Node, value: Node, passed: Node) -> Node:
    _store(op, target, value)
    if op.flag("fake_output"):
        op.echoes[0] = 0
    elif passed.size == 1 and -1 not in op.result.shape:
        return op.sizes.stretch(reshape(passed, ()), filled_shape(op))
    return passed


@operator("StandardNormal", "[shape]", "normal noise: a fixed sequence for each `seed`")
def noise(op: Operation) -> Node:
    return standard_normal(filled_shape(op), op.integer("seed", 0), op.number)


@operator("Custom", "x...", "not supported")
def custom(op: Operation, *operands: Node) -> Node:
    raise UnsupportedError("operators that carry their own source code are not supported")
