"""Writes the Python that runs a partition: it allocates results and calls each step in turn."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._prims_common import make_contiguous_strides_for
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.frontends.torch.kinds import is_size_query
from fusewright.frontends.torch.launch import load
from fusewright.frontends.torch.partition import Partition
from fusewright.frontends.torch.region import SCALAR_TYPES, Fragment, Seed
from fusewright.frontends.torch.settings import Settings
from fusewright.frontends.torch.sizes import expression
from fusewright.frontends.torch.tensors import holds_its_values, typical_bytes
from fusewright.system.host import SYSTEM

# It skips the dispatcher, which saves a microsecond.
allocate = torch._C._dynamo.guards._empty_strided_cpu
_LARGE_BYTES = 32 << 20  # From here on, the C library gets fresh pages for each allocation.
_ARITHMETIC: set[Any] = {operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod}
_ARITHMETIC |= {operator.pow, torch.sym_sum, torch.sym_max, torch.sym_min}


@dataclass(frozen=True, eq=False)
class Constant:
    """The target of a node that gives a tensor or a subgraph, so that no module need hold it."""

    __name__ = "constant"

    value: Any

    def __call__(self) -> Any:
        return self.value


def allocate_large(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
    """Faulting in small pages can take ten times as long as writing them."""
    tensor = allocate(shape, strides, dtype)
    SYSTEM.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


ALLOCATORS = allocate, allocate_large


def is_number(node: fx.Node) -> bool:
    """Whether a driver's node is arithmetic on sizes. That on tensors has ATen's operators."""
    return node.target in _ARITHMETIC


def write_driver(
    module: fx.GraphModule,
    partition: Partition,
    settings: Settings,
    weights: Container[fx.Node] = (),
    guarded: Container[fx.Node] = (),
) -> fx.Graph:
    """A graph with the module's inputs and outputs. `weights` and `guarded` are placeholders.

    Dynamo has already checked the types and shapes of the `guarded` ones.
    """
    for fallback in partition.fallbacks if settings.strict else ():
        if not fallback.is_chosen:
            raise UnsupportedError(f"{fallback.operator} cannot be compiled: {fallback.reason}")
    writer = _Writer(module, partition, guarded)
    for step in partition.steps:
        if isinstance(step, Fragment):
            writer.launch(step, load(step, settings.options, weights if settings.freeze else ()))
        else:
            writer.repeat(step)
    return writer.graph


class _Writer:
    def __init__(
        self, module: fx.GraphModule, partition: Partition, guarded: Container[fx.Node]
    ) -> None:
        self.traced, self.guarded = partition.traced, guarded
        self.graph = fx.Graph()
        self.values: dict[fx.Node, Any] = {
            node: self.graph.placeholder(node.name)
            for node in module.graph.find_nodes(op="placeholder")
        }
        self.allocated: set[fx.Node] = set()
        self.numbers: dict[Any, Any] = {}

    def repeat(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            self.values[node] = self._call(
                Constant(operator.attrgetter(node.target)(node.graph.owning_module))
            )
        else:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.fetch)
            self.values[node] = self.graph.create_node(node.op, node.target, args, kwargs)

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

    def launch(self, fragment: Fragment, launch: Callable[..., None]) -> None:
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
        if example.device != device:
            return self._call(scalar_on, value, device)
        is_guarded = source in self.guarded and holds_its_values(example)
        if source in self.allocated or (is_guarded and not has_free_symbols(example)):
            return value
        if is_guarded and _is_row_major(example):
            return self.graph.call_method("contiguous", (value,))
        return self._conformed(value, source)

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
        if example.device.type == "cpu":
            is_large = typical_bytes(example) >= _LARGE_BYTES
            return self._call(
                allocate_large if is_large else allocate, shape, strides, example.dtype
            )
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


def _is_row_major(example: torch.Tensor) -> bool:
    pairs = zip(example.stride(), make_contiguous_strides_for(example.shape), strict=True)
    return all(expression(a) == expression(b) for a, b in pairs)


def scalar_on(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A 0-d CPU tensor on a device. A copy would wait for the stream, and a fill does not."""
    return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)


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
