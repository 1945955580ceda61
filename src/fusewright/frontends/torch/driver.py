"""Writes the Python that runs a partition: it allocates results and calls each step in turn."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fusewright.errors import ArgumentError
from fusewright.frontends.torch.kinds import is_size_query
from fusewright.frontends.torch.launch import Launch
from fusewright.frontends.torch.partition import Partition
from fusewright.frontends.torch.region import SCALAR_TYPES, Fragment, Seed
from fusewright.frontends.torch.sizes import expression


def write_driver(
    module: fx.GraphModule,
    partition: Partition,
    load: Callable[[Fragment], Launch],
    guarded: Container[fx.Node],
) -> Callable[[list[Any]], Any]:
    """The result takes its arguments as a list, which it empties so that each is freed early.

    Dynamo has already checked the sizes and strides of the `guarded` placeholders.
    """
    writer = _Writer(partition, guarded)
    writer.unpack(module.graph.find_nodes(op="placeholder"))
    for step in partition.steps:
        if isinstance(step, Fragment):
            writer.launch(step, load(step))
        else:
            writer.repeat(step)
    forward = fx.GraphModule(module, writer.graph).forward

    def run(arguments: list[Any]) -> Any:
        return forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class _Writer:
    def __init__(self, partition: Partition, guarded: Container[fx.Node]) -> None:
        self.traced, self.guarded = partition.traced, guarded
        self.graph = fx.Graph()
        self.values: dict[fx.Node, Any] = {}
        self.allocated: set[fx.Node] = set()
        self.numbers: dict[Any, Any] = {}

    def unpack(self, placeholders: Sequence[fx.Node]) -> None:
        arguments = self.graph.placeholder("arguments")
        for number, node in enumerate(placeholders):
            self.values[node] = self._call(operator.getitem, arguments, number)
        self.graph.call_method("clear", (arguments,))

    def repeat(self, node: fx.Node) -> None:
        self.values[node] = self.graph.node_copy(node, self.fetch)

    def fetch(self, wanted: fx.Node) -> Any:
        """Repeats the views and the arithmetic on sizes that lead to a node, however long."""
        waiting = [wanted]
        while waiting:
            node = waiting.pop()
            if node in self.values:
                continue
            if is_size_query(node) and self.traced.sizes.is_bound(node.meta["val"]):
                self.values[node] = self._number(node.meta["val"])
            elif missing := [x for x in node.all_input_nodes if x not in self.values]:
                waiting += [node, *missing]
            else:
                self.repeat(node)
        return self.values[wanted]

    def launch(self, fragment: Fragment, launch: Launch) -> None:
        written = {target for target, _ in fragment.graph.updates}
        inputs = [
            self.fetch(source) if x in written else self._input(source, fragment.device)
            for source, x in zip(fragment.sources, fragment.graph.inputs, strict=True)
        ]
        outputs = [self._allocate(node) for node in fragment.results]
        symbols = {own: theirs for theirs, own in self.traced.sizes.symbols.items()}
        sizes = [self._number(symbols[symbol]) for symbol in fragment.symbols]
        self._call(launch, *inputs, *outputs, *sizes)
        for node, output in zip(fragment.results, outputs, strict=True):
            is_dense = self.traced.layout(node).is_dense
            self.values[node] = output if is_dense else self._conformed(output, node)
        self.allocated.update(fragment.results)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(function, args, kwargs)

    def _input(self, source: fx.Node | Seed, device: torch.device) -> Any:
        if isinstance(source, Seed):
            return self._call(torch.randint, 2**63 - 1, (), dtype=torch.int64, device=device)
        value, example = self.fetch(source), source.meta["val"]
        if not isinstance(example, torch.Tensor):
            return self._call(
                torch.full, (), value, dtype=SCALAR_TYPES[type(example)], device=device
            )
        if source not in self.guarded and source not in self.allocated:
            value = self._conformed(value, source)
        return value if example.device == device else self.graph.call_method("to", (value, device))

    def _conformed(self, value: fx.Node, node: fx.Node) -> fx.Node:
        example = node.meta["val"]
        shape, strides = self._numbers(example.shape), self._numbers(example.stride())
        return self._call(conform, value, shape, strides, example.dtype)

    def _allocate(self, node: fx.Node) -> fx.Node:
        example, layout = node.meta["val"], self.traced.layout(node)
        shape, kind = (
            self._numbers(example.shape),
            {"dtype": example.dtype, "device": example.device},
        )
        if not layout.is_dense:
            return self._call(torch.empty_permuted, shape, layout.order, **kind)
        strides = self._numbers(example.stride())
        if example.device.type == "cpu":  # it skips the dispatcher, which saves a microsecond
            return self._call(_empty_strided_cpu, shape, strides, example.dtype)
        return self._call(torch.empty_strided, shape, strides, **kind)

    def _numbers(self, numbers: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(self._number, numbers))

    def _number(self, number: Any) -> Any:
        if isinstance(number, int):
            return number
        formula = expression(number)
        if formula not in self.numbers:
            tracer = fx.proxy.GraphAppendingTracer(self.graph)
            symbols = {s: fx.Proxy(self._symbol(s), tracer) for s in formula.free_symbols}
            value = sympy_interp(PythonReferenceAnalysis, symbols, formula)
            self.numbers[formula] = value.node if isinstance(value, fx.Proxy) else value
        return self.numbers[formula]

    def _symbol(self, symbol: Any) -> fx.Node:
        if symbol not in self.numbers:
            source = self.traced.sizes.sources[symbol]
            value = self.fetch(source.node)
            if source.method:
                value = self.graph.call_method(source.method, (value, source.axis))
            self.numbers[symbol] = value
        return self.numbers[symbol]


def holds_its_values(tensor: torch.Tensor) -> bool:
    """Some tensors only carry a flag that they are zero, or negated."""
    return not (tensor._is_zerotensor() or tensor.is_neg())


def conform(
    tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """The tensor, or a copy with the strides that tracing foresaw and kernels were built for.

    An operator may lay its result out otherwise, and so may a hook on saved tensors.
    """
    if tensor.shape != shape:
        raise ArgumentError(f"a tensor of shape {list(tensor.shape)} was traced as {list(shape)}")
    if tensor.dtype is dtype and holds_its_values(tensor):
        actual = tensor.stride()
        steps = zip(shape, actual, strides, strict=True)
        if actual == strides or all(size == 1 or a == b for size, a, b in steps):
            return tensor
    made = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(slice(None) if step else slice(1) for step in strides)
    made[distinct] = tensor[distinct]
    return made
