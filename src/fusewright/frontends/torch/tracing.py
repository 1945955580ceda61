"""Traces a piece into graphs of ATen operators, by recording it or else with AOTAutograd."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._dynamo.exc import RestartAnalysis
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensor, FakeTensorMode

from fusewright.frontends.torch import workarounds
from fusewright.frontends.torch.decompositions import decompositions
from fusewright.frontends.torch.gradients.draws import number_draws
from fusewright.frontends.torch.gradients.saving import split_joint
from fusewright.frontends.torch.modes import Modes
from fusewright.frontends.torch.pieces import Argument, Piece, RunsEagerly, counts_from_storage
from fusewright.frontends.torch.recording import record
from fusewright.frontends.torch.resizing import resizing_kept_whole
from fusewright.frontends.torch.tensors import holds_its_values
from fusewright.system.collector import collector_paused

_CONFIGURATION = {
    "backward_pass_autocast": "off",  # Each gradient has the types of its own forward operator.
    "force_non_lazy_backward_lowering": True,
    "force_autograd_cache": False,
    "donated_buffer": False,
    "graphsafe_rng_functionalization": False,
    "functionalize_rng_ops": False,
}


@dataclass(frozen=True)
class Trace:
    """`results` describes the first outputs of `forward`, and the rest are saved for `backward`.

    Each placeholder has such a description too, as its `desc`. `draws` are the kinds of the random
    operators of a pass that has a backward one.
    """

    forward: fx.GraphModule
    backward: fx.GraphModule | None
    metadata: ViewAndMutationMeta | None  # of writes and views, if there may be any
    results: Sequence[Any]
    draws: Sequence[str] = ()

    def fingerprint(self) -> str:
        """Equal for two traces of a piece only if they save the same for the backward pass."""
        return hashlib.sha256(str(self.forward.graph).encode()).hexdigest() if self.backward else ""


class Tracer:
    """Holds no real tensor, so it can be kept to trace when a backward pass first needs it."""

    def __init__(self, piece: Piece) -> None:
        context = TracingContext.get()
        self.module, self.modes = piece.module(), Modes.now(piece.is_grad_enabled)
        self.fake_mode = context.fake_mode
        self.keeps_offsets = any(map(counts_from_storage, piece.nodes))
        self.examples = [_example(x, context, self.keeps_offsets) for x in piece.inputs.values()]

    @contextmanager
    def context(self) -> Iterator[None]:
        """For work on the traced graphs and their fake tensors."""
        with (
            collector_paused(),
            tracing(TracingContext(self.fake_mode)),
            torch._C._DisableAutocast(),
        ):
            yield

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(collector_paused())
            stack.enter_context(tracing(TracingContext(self.fake_mode)))
            stack.enter_context(self.modes.restored())
            stack.enter_context(torch._functorch.config.patch(_CONFIGURATION))
            # This keeps the draws that nothing reads, which a replay will make too.
            stack.enter_context(torch._inductor.config.patch(fallback_random=True))
            stack.enter_context(workarounds.scalar_tensors_kept())
            stack.enter_context(resizing_kept_whole())
            yield

    def trace(self) -> Trace:
        if not self.keeps_offsets:
            # Whatever goes wrong here, AOTAutograd either copes with it or says why not.
            with suppress(Exception), self._tracing(), self.fake_mode:
                return self._recorded()
        return self._trace_fully()

    def _recorded(self) -> Trace:
        module = record(self.module, self.examples)
        outputs = module.graph.output_node().meta["desc"]
        results = [x for x in outputs if isinstance(x, PlainAOTOutput)]
        if len(results) == len(outputs):
            return Trace(module, None, None, results)
        draws = number_draws(module.graph)
        forward, backward = split_joint(module, (), num_fwd_outputs=len(results))
        return Trace(forward, backward, None, results, draws)

    def _trace_fully(self) -> Trace:
        modules: list[fx.GraphModule] = []
        metadata: list[ViewAndMutationMeta] = []
        results: list[Any] = []
        draws: list[str] = []

        def split(joint: fx.GraphModule, examples: Any, **counts: Any) -> Any:
            results.extend(joint.graph.output_node().meta["desc"][: counts["num_fwd_outputs"]])
            draws.extend(number_draws(joint.graph))
            return split_joint(joint, examples, **counts)

        def keep(module: fx.GraphModule, _: Sequence[Any]) -> Any:
            modules.append(module)
            metadata.append(TracingContext.get().fw_metadata)
            return torch._functorch.aot_autograd.make_boxed_func(module)

        with self._tracing():
            try:
                aot_module_simplified(
                    self.module,
                    self.examples,
                    keep,
                    keep,
                    split,
                    decompositions(),
                    keep_inference_input_mutations=True,
                )
            except RestartAnalysis:
                raise
            except Exception as error:  # If the program is at fault, eager will say how.
                cause = str(error).partition("\n")[0] or type(error).__name__
                raise RunsEagerly(f"PyTorch cannot trace it: {cause}") from error
        if len(modules) == 1:
            return Trace(modules[0], None, metadata[0], modules[0].graph.output_node().meta["desc"])
        return Trace(modules[0], modules[1], metadata[0], results, draws)


def _example(argument: Argument, context: TracingContext, keeps_offsets: bool) -> Any:
    """A fake that shares memory with no other. Calls where that matters are caught as they come."""
    mode: FakeTensorMode = context.fake_mode
    x, given = argument.example, argument.at_entry
    if not isinstance(x, torch.Tensor):
        return x
    is_ordinary = type(x) is FakeTensor and x.layout is torch.strided and not x.is_nested
    if not is_ordinary or x.item_memo is not None or x.is_conj() or not holds_its_values(given):
        sizes = context.tensor_to_context.get(given)
        source = sizes and sizes.tensor_source
        return mode.from_tensor(given, symbolic_context=sizes, source=source, trace=not sizes)
    with mode:
        if keeps_offsets:
            memory = x.untyped_storage().nbytes() // x.element_size()
            made = torch.empty([memory], dtype=x.dtype, device=x.device)
            made = made.as_strided(x.shape, x.stride(), x.storage_offset()).detach()
        else:
            made = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        made.requires_grad_(given.requires_grad)
        if argument.given is None or given.is_leaf:
            return made
        with torch.enable_grad():  # It gains a history, so that it may be written in place.
            return torch._C._functions.DelayedError("a traced input has no gradient", 1)(made)
