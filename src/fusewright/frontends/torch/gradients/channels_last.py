"""Keeps images channels last where they pass from one of our regions to another.

Such a tensor is cloned into that layout where it is made, and back where it is read. Neither clone
costs anything: within a region, a tensor has no layout but ours.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Container, Iterable

import torch
from torch import fx
from torch._prims_common import is_contiguous_or_false

from fusewright.frontends.torch.kinds import base_of, is_view
from fusewright.frontends.torch.rules import find_rule
from fusewright.frontends.torch.tensors import is_plain

aten = torch.ops.aten
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default


def turnable(graph: fx.Graph, nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Those that lie channels last for us, and channels first for PyTorch, which never sees them.

    A convolution on a CPU leaves its result so, and with it whatever is computed from that.
    """
    laid: set[fx.Node] = set()
    for node in nodes:
        if node.target in _CONVOLUTIONS:
            is_laid = node.args[0].meta["val"].device.type == "cpu"
        else:
            is_ours = node.target is operator.getitem or find_rule(node.target) is not None
            is_laid = is_ours and not laid.isdisjoint(node.all_input_nodes)
        if is_laid or _is_turned_back(node):
            laid.add(node)
    laid -= set(map(base_of, graph.output_node().all_input_nodes))
    return {node for node in laid if _is_image(node) and is_contiguous_or_false(node.meta["val"])}


def turned(node: fx.Node) -> fx.Node:
    """A channels-last clone, right after the node."""
    with node.graph.inserting_after(node):
        return _clone(node, _CHANNELS_LAST[node.meta["val"].ndim])


def turned_back(node: fx.Node) -> fx.Node:
    return _clone(node, torch.contiguous_format)


def turn_at_cuts(graph: fx.Graph, cuts: Container[fx.Node]) -> set[fx.Node]:
    """Turns what is read across any of the nodes that start a region. Gives the new starts."""
    nodes = list(graph.nodes)
    regions = dict(zip(nodes, itertools.accumulate(node in cuts for node in nodes), strict=True))
    images = turnable(graph, nodes)

    def crossing(node: fx.Node) -> list[fx.Node]:
        inputs = () if is_view(node) else node.all_input_nodes
        return [x for x in inputs if base_of(x) in images and regions[base_of(x)] < regions[node]]

    passed = {base_of(x): None for node in nodes for x in crossing(node)}
    twins = {x: x.args[0] if _is_turned_back(x) else turned(x) for x in passed}
    ends = [node.prev for node in nodes if node in cuts]

    @functools.cache
    def read(x: fx.Node, region: int) -> fx.Node:
        if x in twins:
            return turned_back(twins[x])
        return graph.node_copy(x, lambda y: read(y, region) if y is x.args[0] else y)

    for node in nodes:
        with graph.inserting_before(node):
            for x in crossing(node):
                node.replace_input_with(x, read(x, regions[node]))
    return {end.next for end in ends}


def _clone(node: fx.Node, layout: torch.memory_format) -> fx.Node:
    made = node.graph.call_function(aten.clone.default, (node,), {"memory_format": layout})
    made.meta["val"] = node.meta["val"].clone(memory_format=layout)
    made.meta["is_turned_back"] = layout is torch.contiguous_format
    return made


def _is_turned_back(node: fx.Node) -> bool:
    return bool(node.meta.get("is_turned_back"))


def _is_image(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return is_plain(value) and value.ndim in _CHANNELS_LAST
