"""A region is a run of PyTorch operators that becomes one graph, and so one native call."""

from __future__ import annotations

import operator
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import torch
from torch import fx

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.kinds import is_as_strided
from fusewright.frontends.torch.rules import Site, lower
from fusewright.frontends.torch.sizes import SYMBOLIC, Sizes, expression
from fusewright.frontends.torch.tensors import Strided, dtype_of, is_plain, tensors_in
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, Symbol, at_most
from fusewright.graph.layout import carry_layouts
from fusewright.graph.nodes import Graph, Input, Node, View, bitcast, constant, parameter, view
from fusewright.graph.signature import Failure, Requirement
from fusewright.system.memos import memoised

SCALAR_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_PYTORCH = PurePath(torch.__file__).parent
_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Seed:
    """An int64 that each call draws from PyTorch's generator."""


@dataclass(frozen=True)
class Fragment:
    """A finished region. `sources` go with the graph's inputs and `results` with its outputs."""

    graph: Graph
    device: torch.device
    sources: list[fx.Node | Seed]
    results: list[fx.Node]
    failures: tuple[Failure, ...]
    requirements: tuple[Requirement, ...]
    symbols: tuple[Symbol, ...]


class Traced:
    """What the regions of one FX graph share.

    A view is never computed. `bases` gives the tensor whose memory it reads, and the strides of
    the two say how: one rule for every view operator, and for any chain of them.
    """

    def __init__(self, sizes: Sizes | None = None) -> None:
        self.sizes = sizes or Sizes()
        self.bases: dict[fx.Node, fx.Node] = {}
        self._layouts: dict[fx.Node, Strided] = {}

    def base(self, node: fx.Node) -> fx.Node:
        return self.bases.get(node, node)

    def is_readable_view(self, node: fx.Node, base: fx.Node) -> bool:
        """Whether strides say all about it. They do not for a slice whose bounds come from data."""
        tensors = tensors_in([base.meta["val"], node.meta["val"]])
        kinds = {(x.element_size(), x.dtype is torch.bool) for x in tensors}
        is_known = not node.meta.get("unbacked_bindings")
        return all(map(is_plain, tensors)) and len(kinds) == 1 and is_known

    def layout(self, node: fx.Node) -> Strided:
        if node not in self._layouts:
            self._layouts[node] = Strided.of(node.meta["val"], self.sizes)
        return self._layouts[node]

    def start(self, node: fx.Node) -> Size:
        """Where a view starts, counted from its base's first element."""
        own, base = (x.meta["val"].storage_offset() for x in (node, self.base(node)))
        if isinstance(own, int) and isinstance(base, int):
            start: Size = own - base
        else:
            start = self.sizes.size(expression(own) - expression(base))
        if any(map(is_as_strided, self._chain(node))):
            whole, end = self.layout(self.base(node)), start + self.layout(node).span
            if not (whole.is_dense and at_most(0, start) and at_most(end, whole.span)):
                raise UnsupportedError("it may read outside the tensor that as_strided was given")
        return start

    def _chain(self, node: fx.Node) -> list[fx.Node]:
        return [node, *self._chain(node.args[0])] if node in self.bases else []


class Region:
    def __init__(self, traced: Traced, device: torch.device) -> None:
        self.traced, self.device = traced, device
        self.members: dict[fx.Node, Any] = {}  # a node, or a list for several results
        self.inputs: dict[fx.Node | Seed, Input] = {}
        self.updates: dict[fx.Node, Node] = {}
        self.symbols: tuple[Symbol, ...] = ()  # those that are known when it runs
        self._read: dict[fx.Node, Node] = {}
        self._checks: dict[Failure, Node] = {}
        self.nested_checks: list[tuple[Failure, Node]] = []  # of loops and branches, each alone
        self.requirements: dict[Requirement, None] = {}
        self.origins: dict[Node, str] = {}

    @property
    def checks(self) -> list[tuple[Failure, Node]]:
        return [*self._checks.items(), *self.nested_checks]

    def add(self, node: fx.Node) -> None:
        """Raises a FusewrightError, with nothing added, if the operator cannot be lowered."""
        if node.target is operator.getitem:
            self.members[node] = self.members[node.args[0]][node.args[1]]
            return
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: self.argument(node, x))
        self.add_as(node, node.target, args, kwargs)

    def add_as(self, node: fx.Node, target: Any, args: Any, kwargs: Any) -> None:
        """Lowers the node by the rule of `target`."""
        value, sizes = node.meta["val"], self.traced.sizes
        has_several = isinstance(value, tuple | list)
        examples = value if has_several else [value]
        results = [None if x is None else Strided.of(x, sizes) for x in examples]
        site = Site(results, fx.node.map_arg(node.args, lambda x: x.meta["val"]), self.seed)
        made = lower(target, site, args, kwargs)
        self.members[node] = made if has_several else made[0]
        self.requirements |= dict.fromkeys(site.requirements)
        for failure, is_failed in site.checks:
            known = self._checks.get(failure)
            self._checks[failure] = is_failed if known is None else known | is_failed
        for result in filter(None, made):
            computed = result.operands[0] if isinstance(result, View) else result
            self.origins.setdefault(computed, describe(node))

    def update(self, target: fx.Node, source: fx.Node) -> None:
        layout, value = self.traced.layout(target), self._tensor(source)
        if not layout.is_dense or (value.shape, value.dtype) != (layout.shape, layout.dtype):
            raise UnsupportedError("the tensor that it writes has gaps")
        self._tensor(target)
        self.updates[target] = layout.store(value)

    def finish(self, needed: Container[fx.Node]) -> Fragment:
        results = [node for node in self.members if node in needed]
        graph = Graph(
            (),
            tuple(self.traced.layout(node).store(self.members[node]) for node in results),
            tuple((self.inputs[target], value) for target, value in self.updates.items()),
            tuple(check for _, check in self.checks),
            self.origins,
        )
        live = set(graph.nodes())
        used = {key: x for key, x in self.inputs.items() if x in live or key in self.updates}
        graph = carry_layouts(replace(graph, inputs=tuple(used.values())))
        conditions = tuple(failure for failure, _ in self.checks), tuple(self.requirements)
        return Fragment(graph, self.device, list(used), results, *conditions, self.symbols)

    def seed(self) -> Node:
        return self.inputs.setdefault(Seed(), parameter((), DType.int64))

    def argument(self, user: fx.Node, node: fx.Node) -> Any:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            return self._tensor(node)
        if isinstance(value, bool | int | float):
            return value
        if not isinstance(value, SYMBOLIC):
            raise UnsupportedError(f"it takes a {type(value).__name__}")
        if isinstance(value, torch.SymInt):
            try:
                return self.traced.sizes.size(value)
            except UnsupportedError:
                if "SymInt" in str(getattr(user.target, "_schema", "")):
                    raise
        return self.inputs.setdefault(node, parameter((), dtype_of(SCALAR_TYPES[type(value)])))

    def _tensor(self, node: fx.Node) -> Node:
        known: Node | None = self.members.get(node) or self._read.get(node)
        if known is None:
            known = self._view(node) if node in self.traced.bases else self._input(node)
            self._read[node] = known
        return known

    def _input(self, node: fx.Node) -> Node:
        layout, value = self.traced.layout(node), node.meta["val"]
        if value.device != self.device and value.ndim:
            raise UnsupportedError(f"it reads {value.device} and writes {self.device}")
        self.inputs[node] = parameter(layout.stored_shape, layout.dtype)
        return layout.load(self.inputs[node])

    def _view(self, node: fx.Node) -> Node:
        base, layout = self.traced.base(node), self.traced.layout(node)
        if 0 in layout.shape:
            return constant(0, layout.dtype, layout.shape)
        source, whole = self._tensor(base), self.traced.layout(base)
        offset = self.traced.start(node) + layout.offsets()
        if base in self.inputs and not whole.is_dense:
            return bitcast(view(self.inputs[base], layout.shape, [offset]), layout.dtype)
        return bitcast(view(source, layout.shape, whole.position(offset)), layout.dtype)


def place_of(node: fx.Node) -> tuple[str, int] | None:
    """The innermost file and line that called the operator, outside PyTorch if there is one."""
    return _place_in(node.meta.get("stack_trace") or "")


@memoised(256)
def _place_in(stack_trace: str) -> tuple[str, int] | None:
    frames = _FRAME.findall(stack_trace)
    own = [frame for frame in frames if not PurePath(frame[0]).is_relative_to(_PYTORCH)] or frames
    return (own[-1][0], int(own[-1][1])) if own else None


def describe(node: fx.Node) -> str:
    """The operator, and the line of the user's program that called it."""
    place = place_of(node)
    return f"{node.target} at {PurePath(place[0]).name}:{place[1]}" if place else str(node.target)
