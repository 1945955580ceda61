"""Applies a hybrid function to nodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fusewright.errors import GraphError
from fusewright.frontends.description.hybrid.lifting import lifted
from fusewright.frontends.description.hybrid.source import Function
from fusewright.frontends.description.hybrid.statements import translate
from fusewright.frontends.description.hybrid.values import Slab, literal
from fusewright.graph.callees.dependence import independent_axes
from fusewright.graph.callees.loops import Block, Declare, For, Tensor, accesses
from fusewright.graph.callees.nest import run_loops
from fusewright.graph.index import Shape
from fusewright.graph.nodes import Node, constant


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
    contents = {tensor: node for node, tensor in tensors.items()}

    def held(tensor: Tensor) -> Node:
        return contents.get(tensor) or constant(0, tensor.dtype, tensor.shape)

    for block in _steps(body):
        before = {tensor: held(tensor) for tensor in accesses(block)}
        if (after := lifted(block, before)) is None:
            after = run_loops(function.name, *independent_axes(block), before)
        contents |= after
    results = []
    for value in returned if isinstance(returned, tuple) else (returned,):
        if not isinstance(value, Slab) or value.position:
            raise GraphError(f"{function.name} must return whole tensors")
        results.append(held(value.tensor))
    final = {name: contents[tensors[node]] for name, node in operands.items()}
    changed = {name: x for name, x in final.items() if x is not operands[name]}
    made = [tensor.shape for tensor in contents if tensor not in tensors.values()]
    return Outcome(results, changed, [*made, *(x.shape for x in results)])


def _steps(body: Block) -> Iterator[Block]:
    """Each loop by itself, and what lies between. Variables last, so they count as tensors."""
    working = (statement for statement in body if not isinstance(statement, Declare))
    for _, run in itertools.groupby(working, lambda x: x if isinstance(x, For) else None):
        yield tuple(run)
