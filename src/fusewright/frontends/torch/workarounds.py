"""Where PyTorch's tracing departs from eager, whatever the back end: mended, or at least seen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import CallMethodItemSource, GlobalStateSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch._aot_autograd.descriptors import SyntheticBaseAOTInput, ViewBaseAOTInput
from torch._functorch._aot_autograd.schemas import OutputAliasInfo, OutputType
from torch._guards import TracingContext
from torch._prims.rng_prims import run_with_rng_state
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusewright.frontends.torch.kinds import base_of, is_as_strided

aten = torch.ops.aten
_SCATTERS = (
    aten.as_strided_scatter.default,
    aten.diagonal_scatter.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
)
_COMMON_BASES = SyntheticBaseAOTInput, ViewBaseAOTInput


def reason_to_run_eagerly(
    graph: fx.Graph, written: Sequence[fx.Node], reads_offsets: bool
) -> str | None:
    """Why the forward graph being compiled is not what eager runs. It writes `written`.

    If it `reads_offsets`, some view is placed from the start of a storage.
    """
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    if forward_ad._current_level >= 0:
        return "tracing drops the tangents of forward-mode differentiation"
    # A write through `unfold` is traced as its gradient, which zeroes or adds up elements.
    if any("unfold_backward" in str(node.meta.get("original_aten")) for node in graph.nodes):
        return "tracing misplaces a write through unfold"
    if reads_offsets and any(map(_is_slice, written)):
        return "tracing misplaces a view of a written argument that is itself a slice"
    bases = [x for x in graph.nodes if isinstance(x.meta.get("desc"), _COMMON_BASES)]
    if bases and (_returned_views() or any(map(_is_slice, bases))):
        return "tracing misplaces a view of arguments that overlap and are written"
    if any(_is_scattered_slice(node.args[0]) for node in graph.nodes if is_as_strided(node)):
        return "tracing forgets that a scatter into a slice keeps the storage around it"
    return None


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


def returns_placed_view() -> bool:
    """Whether a returned view of a written argument is made from the strides and the offset that
    it has in the argument's new value. That is so where dynamic sizes shape the view."""
    return any(
        x.view_meta_sequence is None
        or any(step.has_symbolic_inputs for step in x.view_meta_sequence.sequence)
        for x in _returned_views()
    )


def _returned_views() -> list[OutputAliasInfo]:
    """Those of the arguments that the graph writes."""
    metadata = TracingContext.get().fw_metadata
    return [
        result
        for result in metadata.output_info
        if result.output_type is OutputType.alias_of_input
        and metadata.input_info[result.base_idx].mutates_data
    ]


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
