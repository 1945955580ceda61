"""Operators that are more than a function of their operands."""

from __future__ import annotations

from fusewright.errors import FusewrightError
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.frontends.description.table.movement import filled_shape
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, cast
from fusewright.graph.printing import printable
from fusewright.graph.reductions import reduce
from fusewright.graph.signature import Failure
from fusewright.graph.views import reshape
from fusewright.operators.noise import standard_normal

_ERRORS = {error.__name__: error for error in (IndexError, ValueError, ZeroDivisionError)}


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


@operator("Assert", "c", "gives c; the call raises `error` with `message` unless all of c is true")
def require(op: Operation, condition: Node) -> Node:
    error = _ERRORS.get(op.setting("error", str, ""), FusewrightError)
    message = printable(op.setting("message", str, "an Assert operator failed"))
    is_failed = reduce("max", ~cast(condition, DType.bool), range(condition.rank))
    op.checks[is_failed] = Failure(error, message)
    return condition


@operator("StandardNormal", "[shape]", "normal noise, new on each call; a `seed` makes it repeat")
def noise(op: Operation) -> Node:
    return standard_normal(
        filled_shape(op), [op.integer(x, 0) for x in ("seed", "seed2")], op.number
    )
