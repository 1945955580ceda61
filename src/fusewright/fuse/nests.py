"""Makes the step of a loop, a branch or a binding, once the buffers around it are settled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from fusewright.errors import GraphError
from fusewright.graph.control import (
    Bind,
    Block,
    If,
    Loop,
    Nested,
    alternatives,
    is_body_check,
    with_sizes,
)
from fusewright.graph.nodes import Graph, Node
from fusewright.kernel.ir import BindStep, Buffer, IfStep, Invocation, LoopStep, Nest, Program

# Plans a body on the inputs and outputs of a program without steps.
BodyPlanner = Callable[[Graph, Program], Program]


def nest_step(step: Invocation, node: Nested, plan_body: BodyPlanner) -> Nest:
    """`step` has a buffer for each of the node's operands, and for each of its results."""
    controls, arguments = step.reads[: len(node.controls)], step.reads[len(node.controls) :]
    around = Program(arguments, step.writes[node.carried : node.first_check], ())
    bodies = tuple(plan_body(body, around) for body in node.bodies)
    reads, checks = tuple(dict.fromkeys(step.reads)), step.writes[node.first_check :]
    common = bodies, reads, step.writes, checks, step.origins
    if isinstance(node, Loop):
        condition = step.writes[0] if node.is_conditional else None
        is_parallel = node.is_parallel and _only_changes_parts(bodies[0], {*step.writes})
        return LoopStep(*common, node.counter, condition, is_parallel)
    if isinstance(node, If):
        return IfStep(*common, controls[0])
    assert isinstance(node, Bind)
    return BindStep(*common, dict(zip(node.sizes, controls, strict=True)))


def _only_changes_parts(body: Program, carried: set[Buffer]) -> bool:
    """Rounds that each put back a changed copy of the whole array cannot run at once."""
    inner = (x for step in body.steps if isinstance(step, Nest) for x in step.bodies)
    return carried.isdisjoint(body.replaced) and all(_only_changes_parts(x, carried) for x in inner)


def split_checks(graph: Graph) -> tuple[Graph, list[int]]:
    """The graph with each body's check as a check of its own, and the old number of each.

    A failed check in a body ends the whole call, so nothing else could use its result.
    """
    checks: list[Node] = []
    numbers: list[int] = []
    for number, check in enumerate(graph.checks):
        parts = alternatives(check)
        own = [part for part in parts if not is_body_check(part)]
        if len(own) == len(parts):
            parts = [check]
        elif own:  # a kernel's check would also write false, over what a body has found
            wrapped = with_sizes({}, Block([], [functools.reduce(operator.or_, own)]), own)
            parts = [*(part for part in parts if part not in own), *wrapped]
        checks += parts
        numbers += [number] * len(parts)
    split = replace(graph, checks=tuple(checks))
    if any(is_body_check(operand) for node in split.nodes() for operand in node.operands):
        raise GraphError("the check of a body must itself be a check of the graph around it")
    return split, numbers
