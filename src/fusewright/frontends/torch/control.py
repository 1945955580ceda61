"""Lowers `torch.cond` and `torch.while_loop`, whose bodies are graphs, to branches and loops."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.kinds import is_as_strided, is_view
from fusewright.frontends.torch.region import SCALAR_TYPES, Region, Traced, describe
from fusewright.frontends.torch.rules import find_rule
from fusewright.frontends.torch.rules.registry import BadValueError, as_node
from fusewright.frontends.torch.sizes import SYMBOLIC
from fusewright.frontends.torch.tensors import dtype_of
from fusewright.graph.control import Block, branch, counter, loop
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Bounded
from fusewright.graph.nodes import Node, parameter, size_value
from fusewright.graph.signature import Failure
from fusewright.graph.views import reshape
from fusewright.operators.arithmetic import equal
from fusewright.operators.noise import derived_key

aten, higher_order = torch.ops.aten, torch.ops.higher_order
CONTROL_FLOW = higher_order.cond, higher_order.while_loop

# Arithmetic on the Python numbers that a loop carries.
_ON_NUMBERS: dict[Any, Any] = {
    function: function
    for function in (
        *(operator.add, operator.sub, operator.mul),
        *(operator.lt, operator.le, operator.gt, operator.ge),
    )
}
_ON_NUMBERS |= {operator.eq: equal, operator.ne: lambda a, b: ~equal(a, b)}
_BY_INDEX = {
    aten.select.int: aten.index.Tensor,
    aten.select_scatter.default: aten.index_put.default,
}


def add_control_flow(region: Region, node: fx.Node, /) -> None:
    """Like `Region.add`."""
    if node.kwargs:
        raise UnsupportedError("its body writes a tensor from around it")
    depth = region.depth if isinstance(region, _Body) else 0
    lower = _cond if node.target is higher_order.cond else _while_loop
    results, bodies = lower(region, node, depth)
    count = len(node.meta["val"])
    for item in node.users:
        is_tensor = isinstance(item.meta["val"], torch.Tensor)
        if not is_tensor and not depth:
            raise UnsupportedError("Python reads a number that it returns")
        if is_tensor and region.traced.layout(item).shape != results[item.args[1]].shape:
            raise UnsupportedError("the shape of a result depends on the data")
    region.members[node] = results[:count]
    failures = [failure for body in bodies for failure, _ in body.checks]
    region.nested_checks += zip(failures, results[count:], strict=True)
    for body in bodies:
        region.requirements |= body.requirements


def _cond(region: Region, node: fx.Node, depth: int) -> tuple[list[Node], list[_Body]]:
    condition, *branches, operands = node.args
    values = _values(region, node, operands)
    bodies = [_Body(region, depth + 1) for _ in branches]
    then, otherwise = [
        body.block(body.run(x, values)) for body, x in zip(bodies, branches, strict=True)
    ]
    (is_true,) = _values(region, node, [condition])
    return branch(as_node(is_true, DType.bool), then, otherwise, _nodes(values)), bodies


def _while_loop(region: Region, node: fx.Node, depth: int) -> tuple[list[Node], list[_Body]]:
    """The condition is worked out before the loop, and again at the end of each round."""
    condition, step, given, others = node.args
    fixed = _values(region, node, others)
    initial = [_as_carried(x) for x in _values(region, node, given)]
    rounds = counter(depth, None)
    before, body = _Body(region, depth + 1), _Body(region, depth + 1, rounds)
    starts = before.run(condition, [*initial, *fixed], DType.bool)
    carried = [parameter(x.shape, x.dtype) for x in (*starts, *initial)]
    following = body.run(step, [*carried[1:], *fixed])
    goes_on = body.run(condition, [*following, *fixed], DType.bool)
    block = body.block([*goes_on, *following])
    _, *results = loop(rounds, carried, [*starts, *initial], block, _nodes(fixed), True)
    count = len(initial)
    first_checks = [check for _, check in before.checks]
    return [*results[:count], *first_checks, *results[count:]], [before, body]


def _values(region: Region, user: fx.Node, arguments: Sequence[Any]) -> list[Any]:
    return [*fx.node.map_arg(arguments, lambda x: region.argument(user, x))]


def _nodes(values: Sequence[Any]) -> list[Node]:
    return [x for x in values if isinstance(x, Node)]


def _as_carried(value: Any) -> Node:
    if isinstance(value, bool | float):
        raise UnsupportedError(f"it carries a Python {type(value).__name__}")
    return value if isinstance(value, Node) else as_node(value, DType.int64)


class _Body(Region):
    """Lowers subgraphs on values of the region around it, whose inputs it shares."""

    def __init__(self, outer: Region, depth: int, rounds: Bounded | None = None) -> None:
        super().__init__(Traced(outer.traced.sizes), outer.device)
        self.outer, self.depth, self.rounds, self.inputs = outer, depth, rounds, outer.inputs
        self.numbers: dict[fx.Node, Any] = {}  # the Python numbers that are no sizes

    def run(self, name: fx.Node, values: Sequence[Any], dtype: DType = DType.int64) -> list[Node]:
        """The results of the subgraph that a node names. Python numbers get the `dtype`."""
        graph = name.graph.owning_module.get_submodule(name.target).graph
        for node, value in zip(graph.find_nodes(op="placeholder"), values, strict=True):
            if not isinstance(node.meta.get("val"), torch.Tensor):
                self.numbers[node] = value
            elif self.traced.layout(node).shape == value.shape:
                self.members[node] = value
            else:
                raise UnsupportedError("the shape of an operand differs inside it")
        for node in graph.nodes:
            if node.op == "call_function":
                try:
                    self._visit(node)
                except UnsupportedError as error:
                    raise UnsupportedError(f"it holds {describe(node)}: {error}") from None
        end = graph.output_node()
        returned = end.args[0] if isinstance(end.args[0], Sequence) else end.args
        return [
            x if isinstance(x, Node) else as_node(x, dtype) for x in _values(self, end, returned)
        ]

    def block(self, results: Sequence[Node]) -> Block:
        return Block(results, [check for _, check in self.checks], self.origins)

    def seed(self) -> Node:
        """Each round draws other numbers."""
        seed = self.outer.seed()
        return seed if self.rounds is None else derived_key(seed, size_value(self.rounds))

    def argument(self, user: fx.Node, node: fx.Node) -> Any:
        value = self.numbers.get(node)
        if isinstance(value, Node) and "SymInt" in str(getattr(user.target, "_schema", "")):
            raise UnsupportedError("a size depends on the data")
        if value is None and isinstance(node.meta.get("val"), SYMBOLIC):
            return self.traced.sizes.size(node.meta["val"])
        return super().argument(user, node) if value is None else value

    def _visit(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        if node.target is aten._assert_tensor_metadata.default:
            return
        if isinstance(value, SYMBOLIC):
            self._number(node)
        elif node.target in CONTROL_FLOW:
            add_control_flow(self, node)
        elif node.target is aten._assert_scalar.default:
            holds = as_node(_values(self, node, node.args[:1])[0], DType.bool)
            self.nested_checks.append((Failure(BadValueError, node.args[1]), ~holds))
        elif node.target in _BY_INDEX and self.numbers.get(node.args[-1]) is not None:
            self._row(node)
        elif is_view(node):
            base = self.traced.base(node.args[0])
            if is_as_strided(node) or not self.traced.is_readable_view(node, base):
                raise UnsupportedError("where it reads depends on the data or on the layout")
            self.traced.bases[node] = base
        elif node.target is operator.getitem or find_rule(node.target):
            self.add(node)
        else:
            raise UnsupportedError("there is no rule for it")

    def _row(self, node: fx.Node) -> None:
        """Reads or writes at a position that comes from data."""
        x, *value, axis = _values(self, node, node.args[:-1])
        indices = [*[None] * (axis % x.rank), as_node(self.numbers[node.args[-1]], DType.int64)]
        self.add_as(node, _BY_INDEX[node.target], (x, indices, *value), {})

    def _number(self, node: fx.Node) -> None:
        """A size needs nothing, since its example has its formula."""
        value = node.meta["val"]
        if isinstance(value, torch.SymInt) and self.traced.sizes.is_bound(value):
            return
        if node.target is operator.getitem:
            self.numbers[node] = self.members[node.args[0]][node.args[1]]
            return
        operands = _values(self, node, node.args)
        if node.target is aten._local_scalar_dense.default:
            dtype = dtype_of(SCALAR_TYPES[type(value)])
            self.numbers[node] = as_node(reshape(operands[0], ()), dtype)
        elif node.target in _ON_NUMBERS:
            is_real = any(isinstance(x, float) or _is_real(x) for x in operands)
            dtype = DType.float64 if is_real else DType.int64
            self.numbers[node] = _ON_NUMBERS[node.target](*(as_node(x, dtype) for x in operands))
        else:
            raise UnsupportedError("there is no rule for it")


def _is_real(value: object) -> bool:
    return isinstance(value, Node) and value.dtype.is_float
