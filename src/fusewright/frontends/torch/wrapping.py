"""Compiles a traced piece, and wraps it in what tracing took out: subclasses, writes and views."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import descriptors
from torch._functorch._aot_autograd.schemas import OutputType

from fusewright.frontends.torch import workarounds
from fusewright.frontends.torch.driver import write_driver
from fusewright.frontends.torch.gradients.nodes import Differentiable
from fusewright.frontends.torch.gradients.planning import plan_training
from fusewright.frontends.torch.kinds import base_of, is_as_strided, is_view
from fusewright.frontends.torch.linking import Linker
from fusewright.frontends.torch.partition import Partition, partition
from fusewright.frontends.torch.pieces import Piece, RunsEagerly
from fusewright.frontends.torch.settings import Settings
from fusewright.frontends.torch.tracing import Trace, Tracer

aten = torch.ops.aten
Observe = Callable[[Partition, Set[fx.Node]], None]  # takes the weights too
_RESULTS = (
    descriptors.PlainAOTOutput,
    descriptors.InputMutationAOTOutput,
    descriptors.IntermediateBaseAOTOutput,
    descriptors.ForwardTokenAOTOutput,
)
_OF_INPUT = OutputType.alias_of_input, OutputType.is_input
_OF_BASE = OutputType.alias_of_intermediate, OutputType.alias_of_intermediate_save_as_output


@dataclass(frozen=True)
class Compiled:
    """`graph` takes a piece's inputs and gives its outputs. It writes the inputs `written`.

    If it `reads_offsets`, the inputs must lie as far into their storages as they did when traced.
    """

    graph: fx.Graph
    written: Set[int]
    reads_offsets: bool
    training: Differentiable | None


def compile_traced(
    piece: Piece,
    tracer: Tracer,
    trace: Trace,
    settings: Settings,
    observe: Observe,
) -> Compiled:
    return _Wrapper(piece, tracer, trace).compile(settings, observe)


class _Wrapper:
    def __init__(self, piece: Piece, tracer: Tracer, trace: Trace) -> None:
        self.arguments, self.tracer, self.trace = [*piece.inputs.values()], tracer, trace
        self.outputs, self.graph = piece.outputs, trace.forward.graph
        self.placeholders = self.graph.find_nodes(op="placeholder")
        self.numbers = {x: _number_of(x.meta["desc"]) for x in self.placeholders}
        self.results = dict(zip(trace.results, self.graph.output_node().args[0], strict=False))
        if not all(isinstance(what, _RESULTS) for what in self.results):
            raise RunsEagerly("it returns a subclass of Tensor")
        known = trace.metadata
        self.output_info = known.output_info if known else []
        self.counted = known.mutated_graph_handled_indices_seen_by_autograd if known else []
        if known and any(info.mutates_metadata for info in known.input_info):
            raise RunsEagerly("it changes the shape or the storage of an argument")
        # The value that each written input is left with.
        copies = self.graph.find_nodes(op="call_function", target=aten.copy_.default)
        self.updates = {node.args[0]: node.args[1] for node in copies}
        by_description = {x.meta["desc"]: x for x in self.placeholders}
        for what, value in self.results.items():
            if isinstance(what, descriptors.InputMutationAOTOutput):
                self.updates[by_description[what.mutated_input]] = value
        if not all(isinstance(x.meta.get("desc"), descriptors.PlainAOTInput) for x in self.updates):
            raise RunsEagerly("it writes a subclass of Tensor")
        self.written = {x.meta["desc"].idx for x in self.updates}

    def compile(self, settings: Settings, observe: Observe) -> Compiled:
        workarounds.check_traced(self.tracer.module.graph, self.graph, [*self.updates])
        views = self._returned_views()
        sizes = {x: x for _, chain in views.values() for x in _sizes_in(chain)}
        wanted: dict[Any, Any] = {
            what: x
            for what, x in self.results.items()
            if what not in views and not isinstance(what, descriptors.ForwardTokenAOTOutput)
        }
        wanted |= sizes
        training = None
        if self.trace.backward:
            plan, outputs = plan_training(self.trace, self.tracer.modes, wanted, self.written)
        else:
            outputs = [*wanted.values()]
        self.graph.output_node().args = (outputs,)
        reads_offsets = self.tracer.keeps_offsets or self._reads_offsets()
        forward = self._forward(settings, observe)

        linker = Linker()
        inputs = linker.inputs(len(self.arguments))
        if changed := [inputs[self._plain_inputs[k]] for k in self.counted]:
            linker.call(torch.autograd.graph.increment_version, changed)
        if self.trace.backward:
            training = Differentiable(forward, plan)
            made = linker.call(training, *inputs)
            values = [linker.call(operator.getitem, made, k) for k in range(len(wanted))]
        else:
            values = linker.inline(forward, inputs)
        returned = self._returned(linker, inputs, dict(zip(wanted, values, strict=True)), views)
        linker.graph.output(returned)
        return Compiled(linker.graph, self.written, reads_offsets, training)

    @property
    def _plain_inputs(self) -> list[int]:
        """For each entry of the metadata's `input_info`, the number of its argument."""
        return [k for k in self.numbers.values() if k is not None]

    def _reads_offsets(self) -> bool:
        graphs = [self.graph, *([self.trace.backward.graph] if self.trace.backward else [])]
        bases = (base_of(x.args[0]) for graph in graphs for x in graph.nodes if is_as_strided(x))
        return any(isinstance(x.meta.get("desc"), descriptors.PlainAOTInput) for x in bases)

    def _forward(self, settings: Settings, observe: Observe) -> fx.Graph:
        """The driver, on the piece's own inputs."""
        known = {x: self.arguments[k] for x, k in self.numbers.items() if k is not None}
        weights = {x for x in known if known[x].is_weight and self.numbers[x] not in self.written}
        guarded = {x for x in known if known[x].is_guarded}
        parts = partition(self.graph)
        observe(parts, weights)
        driver = write_driver(self.trace.forward, parts, settings, weights, guarded)
        linker = Linker()
        inputs = linker.inputs(len(self.arguments))
        if torch.is_grad_enabled() and not self.trace.backward:  # PyTorch's steps would record.
            inputs = [
                linker.graph.call_method("detach", (x,))
                if getattr(argument.at_entry, "requires_grad", False)
                else x
                for x, argument in zip(inputs, self.arguments, strict=True)
            ]
        unwrapped = [_unwrapped(linker, x.meta["desc"], inputs) for x in self.placeholders]
        linker.graph.output(linker.inline(driver, unwrapped))
        return linker.graph

    def _returned_views(self) -> dict[Any, tuple[Any, list[fx.Node]]]:
        """The outputs that must be made again, from the caller's tensor or from one with a history.

        Each has the description of its base, and the views that lead from there to it.
        """
        views = {}
        bases = [x for x in self.results if isinstance(x, descriptors.IntermediateBaseAOTOutput)]
        for k, info in enumerate(self.output_info):
            if info.output_type in _OF_INPUT:
                base = descriptors.PlainAOTInput(self._plain_inputs[info.base_idx])
                ends = [x for x in self.placeholders if x.meta["desc"] == base]
                ends += [self.updates[x] for x in ends if x in self.updates]
            elif info.output_type in _OF_BASE:
                base = bases[info.base_idx]
                ends = [self.results[base]]
            elif info.output_type is OutputType.alias_of_intermediate_base_is_user_output:
                base = descriptors.PlainAOTOutput(info.base_idx)
                ends = [self.results[base]]
            else:
                continue
            what = descriptors.PlainAOTOutput(k)
            is_same = info.output_type is OutputType.is_input
            views[what] = base, [] if is_same else _views_between(ends, self.results[what])
        return views

    def _returned(
        self,
        linker: Linker,
        inputs: Sequence[fx.Node],
        values: dict[Any, Any],
        views: Mapping[Any, tuple[Any, list[fx.Node]]],
    ) -> list[Any]:
        """Makes the writes that autograd must see, and then the views."""
        needs_grad_mode = self.trace.backward is not None and not torch.is_grad_enabled()
        if needs_grad_mode:
            linker.call(torch._C._set_grad_enabled, True)
        for what, value in values.items():
            if isinstance(what, descriptors.InputMutationAOTOutput):
                linker.call(write_back, inputs[what.mutated_input.idx], value)
        values |= {descriptors.PlainAOTInput(k): x for k, x in enumerate(inputs)}
        for what, (base, chain) in sorted(views.items(), key=lambda item: item[1][0] in views):
            value = values[base]
            for node in chain:
                if node not in values:
                    args, kwargs = fx.node.map_arg((node.args[1:], node.kwargs), values.__getitem__)
                    values[node] = linker.graph.call_function(node.target, (value, *args), kwargs)
                value = values[node]
            if chain and not self.output_info[what.idx].requires_grad:
                value = linker.call(without_history, value)
            elif chain and _is_unrecorded_view(self.outputs[what.idx]):
                value = linker.call(unrecorded, value)
            values[what] = value
        if needs_grad_mode:
            linker.call(torch._C._set_grad_enabled, False)
        return [values[descriptors.PlainAOTOutput(k)] for k in range(len(self.outputs))]


def write_back(target: torch.Tensor, value: torch.Tensor) -> None:
    """A leaf that needs gradients can only have been written where autograd did not look."""
    (target.detach() if target.is_leaf and target.requires_grad else target).copy_(value)


def without_history(view: torch.Tensor) -> torch.Tensor:
    return view.detach() if view.requires_grad else view


def unrecorded(view: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return aten.alias.default(view)


def _is_unrecorded_view(node: fx.Node | None) -> bool:
    """One that is made under `no_grad` says that it requires gradients, but passes none on."""
    x, autograd = node and node.meta.get("example_value"), torch._C._autograd
    if not isinstance(x, torch.Tensor) or not x._is_view():
        return False
    return bool(autograd._get_creation_meta(x) == autograd.CreationMeta.NO_GRAD_MODE)


def _views_between(ends: Sequence[fx.Node], node: fx.Node) -> list[fx.Node]:
    chain: list[fx.Node] = []
    while node not in ends:
        if not is_view(node):
            raise RunsEagerly("tracing loses the tensor of which a result is a view")
        chain.append(node)
        node = node.args[0]
    return chain[::-1]


def _sizes_in(chain: Sequence[fx.Node]) -> list[fx.Node]:
    return [x for node in chain for x in node.all_input_nodes if x is not node.args[0]]


def _number_of(what: Any) -> int | None:
    """The argument that an input is, or is a part of. Tokens, which order effects, have none."""
    while hasattr(what, "base"):
        what = what.base
    if not isinstance(what, descriptors.PlainAOTInput | descriptors.ForwardTokenAOTInput):
        raise RunsEagerly(f"tracing gives it an input of the kind {type(what).__name__}")
    return int(what.idx) if isinstance(what, descriptors.PlainAOTInput) else None


def _unwrapped(linker: Linker, what: Any, inputs: Sequence[fx.Node]) -> fx.Node | None:
    if isinstance(what, descriptors.PlainAOTInput):
        return inputs[what.idx]
    if isinstance(what, descriptors.ForwardTokenAOTInput):
        return None
    whole = _unwrapped(linker, what.base, inputs)
    if isinstance(what, descriptors.SubclassGetAttrAOTInput):
        return linker.call(getattr, whole, what.attr)
    method = "size" if isinstance(what, descriptors.SubclassSizeAOTInput) else "stride"
    return linker.graph.call_method(method, (whole, what.idx))
