"""Applies a hybrid function to nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from fusewright.errors import GraphError
from fusewright.frontends.description.hybrid.lowering import run
from fusewright.frontends.description.hybrid.source import Function
from fusewright.frontends.description.hybrid.statements import translate
from fusewright.frontends.description.hybrid.tree import Tensor, written
from fusewright.frontends.description.hybrid.values import Slab, literal
from fusewright.graph.index import Shape
from fusewright.graph.nodes import Node


class Outcome(NamedTuple):
    """`changed` has the new value of each operand that the function writes to, by its name.

    `shapes` are those of the tensors that it makes.
    """

    results: list[Node]
    changed: dict[str, Node]
    shapes: list[Shape]


def apply_function(
    function: Function, operands: Mapping[str, Node], attributes: Mapping[str, object]
) -> Outcome:
    """Both are by parameter name. Parameters that are given one node share their memory."""
    tensors = {node: Tensor(node.shape, node.dtype) for node in operands.values()}
    arguments = {name: literal(value) for name, value in attributes.items()}
    arguments |= {name: Slab(tensors[node]) for name, node in operands.items()}
    body, returned = translate(function, arguments)
    results = []
    for value in returned if isinstance(returned, tuple) else (returned,):
        if not isinstance(value, Slab) or value.position:
            raise GraphError(f"{function.name} must return whole tensors")
        results.append(value.tensor)
    given = {tensor: node for node, tensor in tensors.items()}
    contents, made = run(body, given, [*given, *results]), written(body)
    changed = {name: contents[tensors[x]] for name, x in operands.items() if tensors[x] in made}
    shapes = [tensor.shape for tensor in (*made, *results) if tensor not in given]
    return Outcome([contents[tensor] for tensor in results], changed, shapes)
