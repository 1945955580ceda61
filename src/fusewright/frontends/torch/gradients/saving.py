"""Chooses what the forward pass saves for the backward one, and in which layout."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import default_partition, has_recomputable_ops

from fusewright.frontends.torch.gradients.channels_last import turnable, turned, turned_back
from fusewright.frontends.torch.kinds import base_of, is_size_query, is_view
from fusewright.frontends.torch.rules import find_rule
from fusewright.frontends.torch.tensors import is_plain

aten = torch.ops.aten
_MOST_REPEATED = 8  # operators in a row: enough for an activation that is spelled out


def split_joint(joint: fx.GraphModule, examples: Any, **kwargs: Any) -> Any:
    """The forward and the backward graph. Where the user checkpoints, that choice stands.

    Nothing is computed again from an input, since a write through `.data` or a NumPy view may
    change that between the passes.
    """
    if not has_recomputable_ops(joint):
        _Saver(joint.graph).rewire()
    return default_partition(joint, examples, **kwargs)


class _Saver:
    """Saves what eager would, less views and what is elementwise in other saved tensors."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        nodes = [node for node in graph.nodes if not is_size_query(node)]
        self.backward = [node for node in nodes if _pass_of(node) == "is_backward"]
        read = {base_of(x) for node in self.backward for x in node.all_input_nodes}
        written = {node.args[0] for node in nodes if node.target is aten.copy_.default}
        written |= {x for x in nodes if x.op == "placeholder"}
        # How many operators lie between each tensor and those that are saved.
        self.distances: dict[fx.Node, float] = dict.fromkeys(read - written, 0)
        self.repeated: set[fx.Node] = set()
        forward = [node for node in nodes if _pass_of(node) == "is_forward"]
        for node in forward:
            if is_view(node):
                self.repeated.add(node)
            elif (distance := self._distance(node)) <= _MOST_REPEATED:
                self.repeated.add(node)
                self.distances[node] = distance
        self.images = turnable(graph, forward)
        self.copies: dict[fx.Node, fx.Node] = {}

    def rewire(self) -> None:
        for node in self.backward:
            with self.graph.inserting_before(node):
                for x in node.all_input_nodes:
                    node.replace_input_with(x, self._in_backward(x))

    def _distance(self, node: fx.Node) -> float:
        tags = getattr(node.target, "tags", ())
        is_elementwise = torch.Tag.pointwise in tags or node.target is aten._to_copy.default
        tensors = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor)]
        if not is_elementwise or not find_rule(node.target):
            return math.inf
        values = [x.meta["val"] for x in (node, *tensors)]
        if not all(is_plain(x) and x.device == values[0].device for x in values):
            return math.inf
        return 1 + max((self.distances.get(base_of(x), math.inf) for x in tensors), default=0)

    def _in_backward(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            if node in self.repeated:
                self.copies[node] = _in_pass(self.graph.node_copy(node, self._in_backward), False)
            elif node in self.images:
                self.copies[node] = _in_pass(turned_back(_in_pass(turned(node), True)), False)
            else:
                return node
        return self.copies[node]


def _pass_of(node: fx.Node) -> str | None:
    return node.meta.get("partitioner_tag") if node.op == "call_function" else None


def _in_pass(node: fx.Node, is_forward: bool) -> fx.Node:
    node.meta["partitioner_tag"] = "is_forward" if is_forward else "is_backward"
    return node
