"""Cuts a functional FX graph into regions and the operators that PyTorch runs between them."""

from __future__ import annotations

import operator
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import fx

from fusewright.errors import FusewrightError, UnsupportedError
from fusewright.frontends.torch.control import CONTROL_FLOW, add_control_flow
from fusewright.frontends.torch.kinds import is_size_query, is_view
from fusewright.frontends.torch.region import Fragment, Region, Traced, describe
from fusewright.frontends.torch.rules import find_rule
from fusewright.frontends.torch.sizes import SYMBOLIC
from fusewright.frontends.torch.tensors import tensors_in

aten = torch.ops.aten


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in PyTorch, and why. A vendor's library is used by choice."""

    operator: str
    reason: str
    is_chosen: bool = False


@dataclass(frozen=True)
class Partition:
    """Views and arithmetic on sizes are no steps: they are repeated wherever they are needed."""

    traced: Traced
    steps: list[Fragment | fx.Node]
    fallbacks: list[Fallback]


def partition(graph: fx.Graph, cuts: Container[fx.Node] = ()) -> Partition:
    """A region ends before each of the `cuts`, and wherever PyTorch needs a value of it."""
    cutter = _Cutter()
    for node in graph.nodes:
        if node in cuts:
            cutter.close()
        cutter.visit(node)
    return cutter.finish()


class _Cutter:
    def __init__(self) -> None:
        self.traced = Traced()
        self.steps: list[Region | fx.Node] = []
        self.fallbacks: list[Fallback] = []
        self.open: Region | None = None
        self.aliased: set[fx.Node] = set()  # read through a view that PyTorch makes

    def visit(self, node: fx.Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            self.traced.sizes.bind(node)
        elif node.op == "output":
            self.close()
            self.steps.append(node)
        elif node.target is aten._assert_tensor_metadata.default or self._is_size_arithmetic(node):
            pass
        elif node.target is operator.getitem:
            self._item(node)
        elif is_view(node):
            self._view(node)
        elif node.target is aten.copy_.default:
            self._update(node)
        else:
            self._operator(node)

    def finish(self) -> Partition:
        """From the end, since what later steps read decides what a region must hand out."""
        needed: set[fx.Node] = set()
        steps: list[Fragment | fx.Node] = []
        for step in reversed(self.steps):
            if isinstance(step, fx.Node):
                needed.update(map(self.traced.base, step.all_input_nodes))
                steps.append(step)
            elif (fragment := step.finish(needed)).graph.roots:
                needed.update(x for x in fragment.sources if isinstance(x, fx.Node))
                steps.append(fragment)
        return Partition(self.traced, steps[::-1], self.fallbacks)

    def _is_size_arithmetic(self, node: fx.Node) -> bool:
        value = node.meta.get("val")
        if not isinstance(value, (*SYMBOLIC, int, float)) or node.target is operator.getitem:
            return False
        if is_size_query(node):
            return self.traced.sizes.is_bound(value)
        return not tensors_in([x.meta.get("val") for x in node.all_input_nodes])

    def _view(self, node: fx.Node) -> None:
        base = self.traced.base(node.args[0])
        if self.traced.is_readable_view(node, base):
            self.traced.bases[node] = base
        else:
            self.aliased.add(base)
            self._leave(node)

    def _item(self, node: fx.Node) -> None:
        (whole,) = node.all_input_nodes
        if whole in self.traced.bases:
            self.traced.bases[node] = self.traced.bases[whole]
            return
        regions = (x for x in (self.open, *self.steps[::-1]) if isinstance(x, Region))
        owner = next((region for region in regions if whole in region.members), None)
        if owner:
            owner.add(node)
        else:
            self._leave(node)

    def _update(self, node: fx.Node) -> None:
        target, source = node.args[:2]
        node.replace_all_uses_with(target)
        if self.open and self.traced.base(source) in self.open.updates:
            self.close()
        try:
            if target.op != "placeholder" or target in self.aliased:
                raise UnsupportedError("its target is also read under another name")
            self._region(target.meta["val"].device).update(target, source)
        except FusewrightError:
            self.close()
            self._leave(node)

    def _operator(self, node: fx.Node) -> None:
        results = tensors_in(node.meta.get("val"))
        if self.open and self.open.updates:
            self.close()
        if not results:  # an assertion, or a number that Python asks for
            self._leave(node)
            return
        device, rule = results[0].device, find_rule(node.target)
        is_control_flow = node.target in CONTROL_FLOW and device.type == "cpu"
        if rule is None and not is_control_flow:
            self._fall_back(node, "there is no rule for it")
        elif rule and rule.has_library and device.type != "cpu":
            self._fall_back(node, "the vendor's library runs it", is_chosen=True)
        else:
            try:
                (add_control_flow if is_control_flow else Region.add)(self._region(device), node)
            except FusewrightError as error:
                self._fall_back(node, str(error))

    def _fall_back(self, node: fx.Node, reason: str, is_chosen: bool = False) -> None:
        self.fallbacks.append(Fallback(describe(node), reason, is_chosen))
        self._leave(node)

    def _region(self, device: torch.device) -> Region:
        if self.open is None or self.open.device != device:
            self.close()
            self.open = Region(self.traced, device)
        return self.open

    def _leave(self, node: fx.Node) -> None:
        """Leaves a node to PyTorch: before the open region if it needs nothing from it."""
        if self.open:
            reads = map(self.traced.base, node.all_input_nodes)
            writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
            if writes or self.open.updates or any(x in self.open.members for x in reads):
                self.close()
        self.steps.append(node)
        self.traced.sizes.bind(node)

    def close(self) -> None:
        if self.open:
            self.open.symbols = tuple(self.traced.sizes.symbols.values())
            self.steps.append(self.open)
        self.open = None
