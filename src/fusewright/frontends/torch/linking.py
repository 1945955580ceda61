"""Joins drivers into one Python function, in which neighbouring launches become one call."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.frontends.torch.driver import ALLOCATORS, Constant, conform, is_number, scalar_on
from fusewright.frontends.torch.kinds import makes_views
from fusewright.frontends.torch.launch import Launch, Launches, Use

Boxed = Callable[[list[Any]], Any]

# These look at no elements, so they can run before kernels that write their arguments.
_BLIND = {*ALLOCATORS, getattr, operator.getitem, torch.autograd.graph.increment_version}
_BLIND |= {"detach", "size", "stride", torch.empty_permuted, torch.randint}
# These can run before kernels that write none of their arguments.
_PURE = {conform, scalar_on, "contiguous", torch.full}


class Linker:
    """Builds a graph out of others. Equal arithmetic on sizes is done once."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._known: dict[object, fx.Node] = {}

    def inputs(self, count: int) -> list[fx.Node]:
        return [self.graph.placeholder(f"input_{k}") for k in range(count)]

    def call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self.graph.call_function(function, args)

    def inline(self, graph: fx.Graph, arguments: Sequence[Any]) -> Any:
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.nodes:
            if node.op != "placeholder":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                if node.op == "output":
                    return args[0]
                values[node] = self._node(node, args, kwargs)

    def _node(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            node.target is conform
            and args[0].target in ALLOCATORS
            and _conforms(args[0].args, args[1:])
        ):
            return args[0]
        if not is_number(node):
            return self.graph.create_node(node.op, node.target, args, kwargs)
        if (key := (node.target, repr(args))) not in self._known:
            self._known[key] = self.graph.create_node(node.op, node.target, args, kwargs)
        return self._known[key]


def _conforms(given: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """Each is a shape, strides and a type. The stride of a dimension of 1 is never used."""
    steps = zip(given[0], given[1], wanted[1], strict=False)
    return given[::2] == wanted[::2] and all(size == 1 or a == b for size, a, b in steps)


def as_function(graph: fx.Graph, joins_launches: bool = False) -> Boxed:
    """The result takes its arguments as a list, which it empties so that each is freed early.

    Launches that are joined hold all their tensors until the last has run.
    """
    writer = _Writer(graph)
    for node in graph.nodes:
        if isinstance(node.target, Launch):
            writer.add_launch(node)
            if not joins_launches:
                writer.flush()
        elif node.op != "placeholder" and (node.users or node.target is not getattr):
            writer.add(node)
    function: Boxed = fx.GraphModule({}, writer.graph).forward
    return function


class _Writer:
    """Launches wait until a node needs their results. Nodes that do not are written before them."""

    def __init__(self, source: fx.Graph) -> None:
        self.graph = fx.Graph()
        self.values: dict[fx.Node, fx.Node] = {}
        self.waiting: list[fx.Node] = []
        self.written: set[fx.Node] = set()  # by the launches that wait
        self.users_left = {node: len(node.users) for node in source.nodes}
        self.spare: dict[str, list[fx.Node]] = defaultdict(list)  # by their allocator's arguments
        arguments = self.graph.placeholder("arguments")
        for k, node in enumerate(source.find_nodes(op="placeholder")):
            if node.users:
                self.values[node] = self.graph.call_function(operator.getitem, (arguments, k))
        self.graph.call_method("clear", (arguments,))

    def add(self, node: fx.Node) -> None:
        if not self._can_precede_launches(node):
            self.flush()
        if node.target in ALLOCATORS and _is_temporary(node) and self.spare[repr(node.args)]:
            self.values[node] = self.spare[repr(node.args)].pop()
        else:
            self.values[node] = self.graph.node_copy(node, self.values.__getitem__)

    def add_launch(self, node: fx.Node) -> None:
        launch = node.target
        self.waiting.append(node)
        self.written.update(_origin(node.args[k]) for k in launch.kernel.signature.written)
        self.written.update(node.args[launch.inputs : launch.inputs + launch.outputs])
        for x in node.all_input_nodes:
            self.users_left[x] -= 1
            if x.target in ALLOCATORS and not self.users_left[x] and _is_temporary(x):
                self.spare[repr(x.args)].append(self.values[x])

    def flush(self) -> None:
        if not self.waiting:
            return
        tensors: dict[fx.Node, int] = {}
        sizes: dict[Any, int] = {}

        def place(x: fx.Node) -> int:
            return tensors.setdefault(self.values[x], len(tensors))

        ends = [node.target.inputs + node.target.outputs for node in self.waiting]
        places = [[*map(place, x.args[:end])] for x, end in zip(self.waiting, ends, strict=True)]
        watched = [place(_origin(x.args[k])) for x in self.waiting for k in x.target.frozen]
        for node, end, own in zip(self.waiting, ends, places, strict=True):
            numbers = fx.node.map_arg(node.args[end:], self.values.__getitem__)
            own += [len(tensors) + sizes.setdefault(x, len(sizes)) for x in numbers]
        uses = [Use(node.target, own) for node, own in zip(self.waiting, places, strict=True)]
        launches = Launches(uses, len(tensors), len(sizes), watched)
        self.graph.call_function(launches, (*tensors, *sizes))
        self.waiting, self.written = [], set()
        self.spare.clear()

    def _can_precede_launches(self, node: fx.Node) -> bool:
        target = node.target
        if is_number(node) or target in _BLIND or isinstance(target, Constant):
            return True
        if makes_views(target):
            return True
        return target in _PURE and self.written.isdisjoint(map(_origin, node.all_input_nodes))


def _is_temporary(node: fx.Node) -> bool:
    return all(isinstance(user.target, Launch) for user in node.users)


def _origin(node: fx.Node) -> fx.Node:
    """The tensor of which this one may be a view, or a part."""
    while (
        makes_views(node.target)
        or node.target in (getattr, conform, "contiguous", "detach")
        or (node.target is operator.getitem and makes_views(node.args[0].target))
    ):
        node = node.args[0]
    return node
