"""Where PyTorch's tracing departs from eager, whatever the back end: mended, or run eagerly."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import CallMethodItemSource, GlobalStateSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch.autograd_function import autograd_function_apply
from torch._guards import TracingContext
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._prims.rng_prims import run_with_rng_state
from torch._prims_common import is_contiguous_or_false, is_non_overlapping_and_dense_or_false
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils.checkpoint import checkpoint

from fusewright.frontends.torch.kinds import base_of, is_as_strided, is_view
from fusewright.frontends.torch.pieces import Piece, RunsEagerly, counts_from_storage, example_of

aten = torch.ops.aten
_SCATTERS = (
    aten.as_strided_scatter.default,
    aten.diagonal_scatter.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
)


def mend_custom_backwards(module: fx.GraphModule) -> None:
    """Changes what Dynamo has made of the `backward` of each autograd.Function."""
    bodies = {
        owner.get_submodule(node.args[1].target): node
        for owner in module.modules()
        if isinstance(owner, fx.GraphModule)
        for node in owner.graph.find_nodes(op="call_function", target=autograd_function_apply)
    }
    for body, call in bodies.items():
        # Dynamo wraps it in `no_grad`, which would silently leave it out of a second derivative.
        switches = body.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        if len(switches) > 1 and not switches[0].args[0]:
            body.graph.erase_node(switches[0])
            body.graph.erase_node(switches[-1])
        results = call.meta["example_value"]
        if isinstance(results, tuple | list):
            _tie_gradients(body.graph, [getattr(x, "requires_grad", False) for x in results])
        body.recompile()


def _tie_gradients(body: fx.Graph, are_gradients: Sequence[bool]) -> None:
    """Eager runs all of it if any output was used, with zeros for the others. One operator on all
    the gradients keeps our backward pass from leaving out those that no output of ours reaches."""
    placeholders = body.find_nodes(op="placeholder")
    gradients = list(itertools.compress(placeholders, are_gradients))
    if len(gradients) > 1:
        with body.inserting_before(placeholders[-1].next):
            tied = body.call_function(torch._foreach_mul, (gradients, 1))
            for k, gradient in enumerate(gradients):
                item = body.call_function(operator.getitem, (tied, k))
                gradient.replace_all_uses_with(item, lambda user: user is not tied)


def mend_one_hots(module: fx.GraphModule) -> None:
    """Eager's result is row-major. Tracing spells the operator out before we could say so."""
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.one_hot):
        if node.args and not is_contiguous_or_false(classes := example_of(node.args[0])):
            with module.graph.inserting_before(node), classes.fake_mode:
                node.update_arg(0, module.graph.call_method("contiguous", node.args[:1]))
                node.args[0].meta["example_value"] = classes.contiguous()


def with_eager_checkpoints(module: fx.GraphModule, recomputes: bool = True) -> fx.GraphModule:
    """Dynamo's form of a checkpoint is for tracing. If it is run, it draws new random numbers."""
    graphs = (x.graph for x in module.modules() if isinstance(x, fx.GraphModule))
    if not any(x.find_nodes(op="call_function", target=tag_activation_checkpoint) for x in graphs):
        return module
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        with graph.inserting_after(node):
            call = _checkpoint if recomputes else operator.call
            node.replace_all_uses_with(graph.call_function(call, node.args))
        graph.erase_node(node)
    mended = fx.GraphModule(module, graph)
    for name, child in list(mended.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(mended, name, with_eager_checkpoints(child, recomputes))
    return mended


def _checkpoint(body: fx.GraphModule, *arguments: Any) -> Any:
    return checkpoint(body, *arguments, use_reentrant=False)


def check_captured(whole: Piece) -> None:
    """Raises if Dynamo's graph, or the state in which it is called, cannot be traced truly."""
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    if forward_ad._current_level >= 0:
        raise RunsEagerly("tracing drops the tangents of forward-mode differentiation")
    if torch._C._are_functorch_transforms_active():
        raise RunsEagerly("it is called inside a transform of torch.func")
    if any(isinstance(x.given, list | tuple | dict) for x in whole.inputs.values()):
        raise RunsEagerly("it takes a list, as the graphs of compiled autograd do")
    if any(getattr(x.given, "is_nested", False) for x in whole.inputs.values()):
        raise RunsEagerly("it takes a nested tensor")
    if hasattr(whole.root, "saved_tensors_hooks_pack_0"):
        raise RunsEagerly("its hooks on saved tensors are graphs")
    graphs = (x.graph for x in whole.root.modules() if isinstance(x, fx.GraphModule))
    if any(_names_a_stream(node) for graph in graphs for node in graph.nodes):
        raise RunsEagerly("it chooses CUDA streams, and our kernels all run on the current one")


def _names_a_stream(node: fx.Node) -> bool:
    is_annotated = (node.meta.get("custom") or {}).get("stream") is not None
    is_operator = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    is_object = isinstance(node.meta.get("example_value"), torch.Stream | torch.Event)
    return is_annotated or is_object or (is_operator and str(node.target).startswith("streams."))


def check_traced(captured: fx.Graph, traced: fx.Graph, written: Sequence[fx.Node]) -> None:
    """Raises if the traced forward graph is not what eager runs. It writes the inputs `written`."""
    # A write through `unfold` is traced as its gradient, which zeroes or adds up elements.
    if any("unfold_backward" in str(node.meta.get("original_aten")) for node in traced.nodes):
        raise RunsEagerly("tracing misplaces a write through unfold")
    if not any(map(counts_from_storage, captured.nodes)):
        return
    if any(map(_is_slice, written)):
        raise RunsEagerly("tracing misplaces a view of a written argument that is itself a slice")
    sources = [node.args[0] for node in traced.nodes if is_as_strided(node)]
    if any(map(_is_scattered_slice, sources)):
        raise RunsEagerly("tracing forgets that a scatter into a slice keeps the storage around it")
    if not _have_certain_strides(traced).issuperset(sources):
        raise RunsEagerly("as_strided reads a result whose strides may not be the traced ones")


def _have_certain_strides(graph: fx.Graph) -> set[fx.Node]:
    """Tracing only imitates how operators choose strides. It is sure where all is row-major."""
    certain: set[fx.Node] = set()
    for node in graph.nodes:
        tensors = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor)]
        values = [x.meta.get("val") for x in (node, *tensors)]
        is_row_major = all(is_contiguous_or_false(x) for x in values if isinstance(x, torch.Tensor))
        follows = not node.all_input_nodes or is_view(node) or node.target in _SCATTERS
        if (follows or is_row_major) and certain.issuperset(node.all_input_nodes):
            certain.add(node)
    return certain


def _is_scattered_slice(node: fx.Node) -> bool:
    while (base := base_of(node)).target in _SCATTERS:
        if _is_slice(node := base.args[0]):
            return True
    return False


def _is_slice(node: fx.Node) -> bool:
    """Whether other elements may lie before its own, or between them."""
    x = node.meta["val"]
    return isinstance(x, torch.Tensor) and not (
        guard_or_false(x.storage_offset() == 0) and is_non_overlapping_and_dense_or_false(x)
    )


@contextmanager
def scalar_tensors_kept() -> Iterator[None]:
    """Dynamo takes a 0-d float64 tensor for a Python float, traces again to fix its value, and then
    drops the writes to it. It does not trace again for those that count as fixed already."""
    symbols = TracingContext.get().fake_mode.shape_env.var_to_sources.items()
    names = {str(s) for s, sources in symbols if isinstance(sources[0], CallMethodItemSource)}
    TensorifyState.force_specializations.update(names)
    try:
        yield
    finally:
        TensorifyState.force_specializations.difference_update(names)


def describe_redraws(graph: fx.Graph) -> None:
    """A random operator that checkpointing repeats comes with no record of its results."""
    for node in graph.find_nodes(op="call_function", target=run_with_rng_state):
        (operator, *args), kwargs = fx.node.map_arg(
            (node.args[1:], node.kwargs), lambda x: x.meta["val"]
        )
        with TracingContext.get().fake_mode:
            node.meta["val"] = operator(*args, **kwargs)
