"""Pickles FX graphs node by node. PyTorch's own way keeps their source, and traces that again."""

from __future__ import annotations

import io
import operator
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx


@dataclass(frozen=True)
class _Reference:
    """An argument that is the node of this number."""

    number: int


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, fx.Graph):
            numbers = {node: _Reference(k) for k, node in enumerate(value.nodes)}
            rows = [
                (node.op, node.target, *fx.node.map_arg((node.args, node.kwargs), numbers.get))
                for node in value.nodes
            ]
            return _graph, (rows,)
        if isinstance(value, fx.GraphModule):
            names = (x.target for x in value.graph.nodes if x.op in ("get_attr", "call_module"))
            return fx.GraphModule, ({x: operator.attrgetter(x)(value) for x in names}, value.graph)
        if isinstance(value, torch._ops.HigherOrderOperator):
            return _operator, (f"{value.namespace}.{value.name()}",)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operator, (str(value),)
        return NotImplemented


def dumps(value: object) -> bytes:
    """For `pickle.loads`. The nodes of a graph lose their `meta`."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def _graph(rows: list[tuple[Any, ...]]) -> fx.Graph:
    graph, nodes = fx.Graph(), list[fx.Node]()
    for op, target, *arguments in rows:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda x: nodes[x.number] if isinstance(x, _Reference) else x
        )
        nodes.append(graph.create_node(op, target, args, kwargs))
    return graph


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)
