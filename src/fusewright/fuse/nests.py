"""Makes the step of a loop, a branch or a binding, once the buffers around it are settled."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.errors import GraphError
from fusewright.graph.control import Bind, If, Loop, Nested
from fusewright.graph.nodes import Graph, Result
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


def require_listed_checks(graph: Graph) -> None:
    """A failed check in a body ends the whole call, so nothing else could use its result."""
    for node in graph.nodes():
        is_check = (
            isinstance(node, Result)
            and isinstance(node.source, Nested)
            and node.number >= node.source.first_check
        )
        if is_check and node not in graph.checks:
            raise GraphError("the check of a body must itself be a check of the graph around it")
