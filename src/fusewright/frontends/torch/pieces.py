"""A piece is the part of Dynamo's graph that is traced, compiled and cached as one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import is_fake


class RunsEagerly(Exception):
    """Why a graph is left to PyTorch whole."""


@dataclass(frozen=True)
class Argument:
    """What is known of an input. `example` is a fake tensor or a symbolic number, as a rule.

    If it `is_guarded`, Dynamo lets through only tensors of this type and shape. `given` is what
    Dynamo passed for it, unless another piece makes it.
    """

    example: Any
    given: Any = None
    is_weight: bool = False
    is_guarded: bool = False

    @staticmethod
    def of(node: fx.Node, given: Any) -> Argument:
        """What passes between the graphs that DistributedDataParallel makes has no source."""
        source = getattr(node, "_dynamo_source", None)
        is_buffer = source is not None and "._buffers[" in source.name
        # A tensor that was made in inference mode keeps no count of the writes to it.
        is_weight = (
            is_buffer or isinstance(given, torch.nn.Parameter)
        ) and not given.is_inference()
        example = given if is_fake(given) else node.meta.get("example_value", given)
        return Argument(example, given, is_weight, source is not None)

    @property
    def at_entry(self) -> Any:
        """The example may since have been changed in place by the graph."""
        return self.example if self.given is None else self.given


@dataclass(frozen=True)
class Piece:
    """`nodes` lie in `root`. The `copied` outputs may be given memory of their own."""

    root: fx.GraphModule
    nodes: Sequence[fx.Node]
    inputs: dict[fx.Node, Argument]
    outputs: Sequence[fx.Node | None]
    is_grad_enabled: bool
    copied: set[fx.Node] = field(default_factory=set)
    title: str = ""

    @staticmethod
    def whole(root: fx.GraphModule, given: Sequence[Any]) -> Piece:
        values = dict(zip(root.graph.find_nodes(op="placeholder"), given, strict=True))
        values |= held_tensors(root)
        return Piece(
            root,
            [node for node in root.graph.nodes if node not in values and node.op != "output"],
            {node: Argument.of(node, value) for node, value in values.items()},
            root.graph.output_node().args[0],
            torch.is_grad_enabled(),
        )

    def module(self) -> fx.GraphModule:
        """A kernel writes a copied output itself, so no view need be made before the next piece."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{k}") for k, node in enumerate(self.inputs)}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        copies |= {
            x: graph.call_method("clone", (copies[x],)) for x in self.outputs if x in self.copied
        }
        graph.output(tuple(fx.node.map_arg(self.outputs, copies.__getitem__)))
        return fx.GraphModule(self.root, graph)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def held_tensors(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    """Those that the graph reads from its module, such as an optimiser's. They count as inputs."""
    nodes = module.graph.find_nodes(op="get_attr")
    values = {node: operator.attrgetter(node.target)(module) for node in nodes}
    return {node: x for node, x in values.items() if isinstance(x, torch.Tensor)}


def grad_mode_after(nodes: Sequence[fx.Node], before: bool) -> bool:
    switches = (x.args[0] for x in reversed(nodes) if x.target is torch._C._set_grad_enabled)
    return bool(next(switches, before))


def counts_from_storage(node: fx.Node) -> bool:
    """Whether its result depends on where in a storage its argument lies."""
    name = str(node.target) if node.op.startswith("call") else ""
    return "as_strided" in name or "storage_offset" in name
