"""A whole module, function or ExportedProgram as one graph, for callers that have no PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from fusewright.compiler.unit import ArrayFunction, Original, Unit
from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.backend import compile_fx
from fusewright.frontends.torch.capture import FlatModule, capture, examples_of
from fusewright.frontends.torch.conditions import take_conditions, to_requirements
from fusewright.frontends.torch.partition import Partition, partition
from fusewright.frontends.torch.region import Fragment, describe
from fusewright.frontends.torch.tensors import DTYPES
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Input, parameter
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port, Signature
from fusewright.reference.comparison import sizes_of
from fusewright.targets.options import Options

aten = torch.ops.aten


def read_module(subject: Any, examples: Sequence[Any], name: str) -> Unit:
    """Its inputs are the tensors among the arguments, and its outputs are those returned.

    Each example is a call's arguments. Dimensions that differ between them become symbols.
    An ExportedProgram brings its own example and its own dynamic dimensions.
    """
    module, calls, dynamic = examples_of(subject, examples)
    program = capture(module, calls, dynamic)
    names = program.graph_signature.user_inputs
    arguments = [x for x in program.graph.find_nodes(op="placeholder") if x.name in names]
    conditions = take_conditions(program.graph, arguments, calls)
    arrays = [tuple(map(_as_array, call)) for call in calls]
    unit = _Assembler(program, module, arguments).unit(name, conditions.holding)
    unit = replace(unit, example=arrays[0], originals=(Original("PyTorch", partial(_run, module)),))
    if not all(map(unit.takes, arrays)):
        raise UnsupportedError("one kernel cannot serve all of its examples")
    for k in conditions.doubtful:
        kernel = unit.load(Options())
        if not all(unit.compare(kernel, x).is_close for x in (arrays[k], _shaken(arrays[k]))):
            shapes = ", ".join(str(list(x.shape)) for x in arrays[k])
            raise UnsupportedError(f"it takes another path for the example of shapes {shapes}")
    return unit


def _shaken(arrays: Sequence[Array]) -> list[Array]:
    """With random floats, since different paths often agree on an example of zeros or ones."""
    rng = np.random.default_rng(0)
    return [
        np.asarray(rng.standard_normal(x.shape), x.dtype) if DType.of(x.dtype).is_float else x
        for x in arrays
    ]


def as_function(subject: Any, examples: Sequence[Any]) -> ArrayFunction:
    """Its compiled form is `torch.compile`'s, which takes any module."""
    module, calls, _ = examples_of(subject, examples)

    def start() -> Callable[..., list[Array]]:
        compiled, _, _ = examples_of(subject, examples)
        compiled.function = torch.compile(compiled.function, backend=compile_fx)
        return partial(_run, compiled)

    original = Original("PyTorch", partial(_run, module))
    return ArrayFunction(tuple(map(_as_array, calls[0])), original, start)


class _Assembler:
    """Lowers a captured program, and puts its inputs and outputs in the caller's order."""

    def __init__(
        self, program: ExportedProgram, module: FlatModule, arguments: Sequence[fx.Node]
    ) -> None:
        self.program, self.module, self.arguments = program, module, arguments
        self.ends = _dense_results(program.graph)
        parts = partition(program.graph)
        self.traced, self.fragment = parts.traced, _only_fragment(parts)
        self.read = dict(zip(self.fragment.sources, self.fragment.graph.inputs, strict=True))
        if not all(isinstance(source, fx.Node) for source in self.read):
            raise UnsupportedError("it draws random numbers; if that is dropout, call eval() first")

    def unit(self, name: str, conditions: Sequence[Any]) -> Unit:
        fragment, weights = self.fragment, self._weights()
        given = {node.name: self._argument(node) for node in self.arguments}
        made = dict(zip(fragment.results, fragment.graph.outputs, strict=True))
        returned, written = self._results()
        graph = replace(
            fragment.graph,
            inputs=(*given.values(), *weights),
            outputs=tuple(made[node] for node in returned),
            updates=tuple((given[target], made[node]) for target, node in written.items()),
        )
        held = (Port(f"weight{k}", x.dtype.numpy, x.shape) for k, x in enumerate(weights))
        assumed = (x for each in conditions for x in to_requirements(each, self.traced.sizes))
        signature = Signature(
            name,
            (*map(self._port, self.module.input_names, self.arguments), *held),
            tuple(map(self._port, self.module.outputs.names, returned)),
            tuple(k for k, target in enumerate(given) if target in written),
            tuple({x.size: x for x in (*fragment.requirements, *assumed)}.values()),
            fragment.failures,
        )
        if not set(fragment.symbols) <= signature.sources.keys():
            raise UnsupportedError("it needs a size that is no dimension of an input")
        return Unit(graph, signature, tuple(weights.values()))

    def _argument(self, node: fx.Node) -> Input:
        layout = self.traced.layout(node)
        return self.read.get(node) or parameter(layout.shape, layout.dtype)

    def _port(self, name: str, node: fx.Node) -> Port:
        layout = self.traced.layout(node)
        return Port(name, layout.dtype.numpy, layout.shape)

    def _weights(self) -> dict[Input, Array]:
        program = self.program
        stored = {**program.state_dict, **program.constants}
        targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
        return {
            weight: _memory_of(stored[targets[node.name]], weight)
            for node, weight in self.read.items()
            if isinstance(node, fx.Node) and node not in self.arguments
        }

    def _results(self) -> tuple[list[fx.Node], dict[str, fx.Node]]:
        """What it returns, and the new value of each argument that it writes, by name."""
        returned, written = [], {}
        for node, spec in zip(self.ends, self.program.graph_signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                returned.append(node)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                written[str(spec.target)] = node
            else:
                target = str(spec.target).removeprefix("function.")
                raise UnsupportedError(f"it writes to {target}; if it is training, call eval()")
        return returned, written


def _dense_results(graph: fx.Graph) -> list[fx.Node]:
    """Makes each result a row-major tensor of its own, where PyTorch might give a view."""
    end, copies = graph.output_node(), []
    for node in end.args[0]:
        value, layout = node.meta["val"], {"memory_format": torch.contiguous_format}
        with graph.inserting_before(end), value.fake_mode:
            copies.append(graph.call_function(aten.clone.default, (node,), layout))
            copies[-1].meta = node.meta | {"val": aten.clone.default(value, **layout)}
    end.args = (tuple(copies),)
    return copies


def _only_fragment(parts: Partition) -> Fragment:
    if parts.fallbacks:
        causes = dict.fromkeys(f"{x.operator}: {x.reason}" for x in parts.fallbacks)
        raise UnsupportedError("; ".join(causes))
    *steps, _ = parts.steps
    if left := [describe(step) for step in steps if not isinstance(step, Fragment)]:
        raise UnsupportedError(f"only PyTorch can run {', '.join(dict.fromkeys(left))}")
    if len(steps) != 1 or not isinstance(fragment := steps[0], Fragment):
        raise UnsupportedError("it returns and writes no tensor, or it uses two devices")
    return fragment


def _memory_of(tensor: torch.Tensor, node: Input) -> Array:
    """A weight's elements as they lie in memory, which is how its node has them."""
    flat = _as_array(tensor.detach().as_strided((node.size,), (1,)))
    return flat.reshape(sizes_of(node.shape, {}))


def _as_array(tensor: torch.Tensor) -> Array:
    """It goes as bytes, since `numpy` refuses bfloat16."""
    flat = tensor.detach().cpu().contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    array: Array = flat.view(torch.uint8).numpy().view(DTYPES[tensor.dtype].numpy)
    return array.reshape(tensor.shape)


def _as_tensor(array: Array) -> torch.Tensor:
    flat = torch.from_numpy(array.reshape(-1).view("u1"))
    return flat.view(getattr(torch, array.dtype.name)).view(array.shape)


def _run(module: FlatModule, *arrays: Array) -> list[Array]:
    with torch.no_grad():
        return list(map(_as_array, module(*map(_as_tensor, arrays))))
