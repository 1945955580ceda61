"""Operators that are more than a function of their operands."""

from __future__ import annotations

from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.frontends.description.table.movement import filled_shape
from fusewright.graph.nodes import Node
from fusewright.graph.views import reshape
from fusewright.operators.noise import standard_normal


@operator("Assign", "dst v", "stores v in dst, for later operators too; the output is dst itself")
def assign(op: Operation, target: Node, value: Node) -> Node:
    op.echoes[0] = 0
    return op.store(0, target, value)


@operator("InplaceAssign", "dst v r", "stores v in dst, and gives r, or dst with `fake_output`")
def assign_and_pass(op: Operation, target: Node, value: Node, passed: Node) -> Node:
    op.store(0, target, value)
    if op.flag("fake_output"):
        op.echoes[0] = 0
    elif passed.size == 1 and -1 not in op.result.shape:
        return op.sizes.stretch(reshape(passed, ()), filled_shape(op))
    return passed


@operator("StandardNormal", "[shape]", "normal noise, new on each call; a `seed` makes it repeat")
def noise(op: Operation) -> Node:
    return standard_normal(
        filled_shape(op), [op.integer(x, 0) for x in ("seed", "seed2")], op.number
    )
