"""Works out which gradients and saved tensors go with which outputs, and compiles backward passes.

Eager's backward pass visits only what lies behind the outputs that were used. Ours is compiled for
each such set of outputs, so the rest gives no gradient, and no 0 times infinity either.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import descriptors

from fusewright.frontends.torch import workarounds
from fusewright.frontends.torch.driver import write_driver
from fusewright.frontends.torch.gradients.channels_last import turn_at_cuts
from fusewright.frontends.torch.gradients.cuts import find_cuts
from fusewright.frontends.torch.gradients.draws import drawn_values
from fusewright.frontends.torch.gradients.nodes import Group, Plan
from fusewright.frontends.torch.gradients.replay import Replay, Result
from fusewright.frontends.torch.kinds import base_of
from fusewright.frontends.torch.modes import Modes
from fusewright.frontends.torch.partition import Partition, partition
from fusewright.frontends.torch.pieces import RunsEagerly
from fusewright.frontends.torch.settings import Settings
from fusewright.frontends.torch.sizes import SYMBOLIC
from fusewright.frontends.torch.tensors import is_plain
from fusewright.frontends.torch.tracing import Trace

aten = torch.ops.aten
Outputs = frozenset[int]  # numbers of tangents, which are the gradients of outputs
_NONE: Outputs = frozenset()


def plan_training(
    trace: Trace, modes: Modes, wanted: Mapping[Any, Any], written: Set[int]
) -> tuple[Plan, list[Any]]:
    """The plan, and the outputs that the forward graph must have for it.

    `wanted` holds the caller's results by their descriptions.
    """
    assert trace.backward
    if trace.metadata and trace.metadata.indices_of_inputs_that_requires_grad_with_mutations_in_bw:
        raise RunsEagerly("its backward pass writes a tensor that needs gradients")
    forward, backward = trace.forward.graph, trace.backward.graph
    saved = list(forward.output_node().args[0][len(trace.results) :])
    saved.sort(key=lambda x: not isinstance(x.meta.get("val"), SYMBOLIC))  # Sizes go in first.
    described = [x.meta["desc"].output for x in _tangents(backward)]
    if not all(what in wanted for what in described):
        raise RunsEagerly("it takes the gradient of a subclass of Tensor")
    results = [wanted[what] for what in described]

    sources = _sources(backward)
    needs = _needs(backward, sources)
    inputs, checked = defaultdict(list), defaultdict(list)
    for k, gradient in _gradients(backward).items():
        inputs[sources[gradient] or _reached(forward, k, results)].append(k)
    placeholders = backward.find_nodes(op="placeholder")
    for k, (node, placeholder) in enumerate(zip(saved, placeholders, strict=False)):
        is_checked = not node.meta.get("saved_tensor_with_no_vc_check")
        if isinstance(node.meta.get("val"), torch.Tensor) and is_checked:
            checked[needs[placeholder] or frozenset(range(len(results)))].append(k)
    sets = [*{**inputs, **checked}]
    if unreached := frozenset(range(len(results))).difference(*sets):
        sets.append(unreached)

    bases = [*map(base_of, results)]
    plan = Plan(
        tuple(Group(outputs, inputs[outputs], checked[outputs]) for outputs in sets),
        [[*wanted].index(what) for what in described],
        [x.op == "placeholder" or bases.count(x) > 1 for x in bases],
        len(placeholders) - len(saved) - len(results),
        Replay(modes, [*map(_result, described)], written, trace.draws),
    )
    return plan, [[*wanted.values()], saved, drawn_values(forward, len(trace.draws))]


def compile_backward(
    trace: Trace, used: Outputs, settings: Settings, observe: Callable[[Partition], None]
) -> fx.Graph | None:
    """A driver that reads the `used` tangents, and gives gradients by their inputs' numbers."""
    assert trace.backward
    module = fx.GraphModule(trace.backward, copy.deepcopy(trace.backward.graph))
    graph = module.graph
    graph.output_node().meta["desc"] = trace.backward.graph.output_node().meta["desc"]
    sources = _sources(graph)
    unused = {x: None for x, outputs in sources.items() if outputs and outputs.isdisjoint(used)}
    gradients = {k: x for k, x in _gradients(graph).items() if x not in unused}
    graph.output_node().args = (gradients,)
    for node in unused:
        for user in [x for x in node.users if x not in unused]:
            if not is_plain(node.meta.get("val")):
                return None
            with graph.inserting_before(user):
                user.replace_input_with(node, _zeros_for(node))
    for node in reversed(unused):
        if node.op != "placeholder":
            graph.erase_node(node)
    if unused:
        graph.eliminate_dead_code()
    workarounds.describe_redraws(graph)
    parts = partition(graph, turn_at_cuts(graph, find_cuts(graph)))
    observe(parts)
    return write_driver(module, parts, settings)


def _zeros_for(node: fx.Node) -> fx.Node:
    """The rule takes the shape from the example, and not from the arguments."""
    zeros = node.graph.call_function(aten.zeros.default, ([],))
    zeros.meta["val"] = node.meta["val"]
    return zeros


def _tangents(graph: fx.Graph) -> list[fx.Node]:
    placeholders = graph.find_nodes(op="placeholder")
    return [x for x in placeholders if isinstance(x.meta.get("desc"), descriptors.TangentAOTInput)]


def _gradients(graph: fx.Graph) -> dict[int, fx.Node]:
    end, gradients = graph.output_node(), {}
    for node, what in zip(end.args[0], end.meta["desc"], strict=True):
        if node is None or isinstance(what, descriptors.BackwardTokenAOTOutput):
            continue
        if not isinstance(getattr(what, "grad_of", None), descriptors.PlainAOTInput):
            raise RunsEagerly("it takes the gradient of a subclass of Tensor")
        gradients[what.grad_of.idx] = node
    return gradients


def _sources(graph: fx.Graph) -> dict[fx.Node, Outputs]:
    """The tangents that each node is computed from. A size is known without any."""
    sources = {node: frozenset([k]) for k, node in enumerate(_tangents(graph))}
    for node in graph.nodes:
        is_size = isinstance(node.meta.get("val"), SYMBOLIC) and not node.meta.get(
            "unbacked_bindings"
        )
        if node not in sources:
            inputs = () if is_size or node.op == "output" else node.all_input_nodes
            sources[node] = _NONE.union(*map(sources.__getitem__, inputs))
    return sources


def _needs(graph: fx.Graph, sources: Mapping[fx.Node, Outputs]) -> dict[fx.Node, Outputs]:
    """The tangents of which any one makes each node necessary."""
    needs = {graph.output_node(): frozenset(range(len(_tangents(graph))))}
    for node in reversed(graph.nodes):
        needs.setdefault(node, sources[node] or _NONE.union(*map(needs.__getitem__, node.users)))
    return needs


def _reached(forward: fx.Graph, number: int, results: Sequence[fx.Node]) -> Outputs:
    """The outputs that are computed from an input, for a gradient that is made of no tangent."""
    what = descriptors.PlainAOTInput(number)
    reached = {x for x in forward.find_nodes(op="placeholder") if x.meta["desc"] == what}
    for node in forward.nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    outputs = frozenset(k for k, x in enumerate(results) if x in reached)
    return outputs or frozenset(range(len(results)))


def _result(what: Any) -> Result:
    if isinstance(what, descriptors.InputMutationAOTOutput):
        return Result("input", what.mutated_input.idx)
    if isinstance(what, descriptors.IntermediateBaseAOTOutput):
        return Result("base", what.base_of.idx)
    return Result("output", what.idx)
