"""What Dynamo calls with each graph that it captures."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import msgspec
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from fusewright.errors import FusewrightError, UnsupportedError
from fusewright.frontends.torch import workarounds
from fusewright.frontends.torch.backward_partition import waists
from fusewright.frontends.torch.channels_last import turn_at_cuts
from fusewright.frontends.torch.collector import collector_paused
from fusewright.frontends.torch.decompositions import decompositions
from fusewright.frontends.torch.driver import holds_its_values, write_driver
from fusewright.frontends.torch.kinds import is_as_strided
from fusewright.frontends.torch.launch import load
from fusewright.frontends.torch.partition import Fallback, Partition, partition
from fusewright.frontends.torch.region import Traced, describe
from fusewright.frontends.torch.resizing import resizing_kept_whole
from fusewright.frontends.torch.saving import split_joint
from fusewright.frontends.torch.sharing import guard_gradients, guard_placement
from fusewright.targets.options import Options


@dataclass(frozen=True)
class Settings:
    """With `freeze`, parameters and buffers never change. With `strict`, nothing falls back."""

    freeze: bool = False
    strict: bool = False
    options: Options = field(default_factory=Options)

    @staticmethod
    def read(given: Mapping[str, Any] | None) -> Settings:
        """The compiler's own options stand beside the two above."""
        rest = dict(given or {})
        own = {name: rest.pop(name) for name in ("freeze", "strict") if name in rest}
        if unknown := rest.keys() - vars(Options()):
            raise FusewrightError(f"unknown option {min(map(str, unknown))!r}")
        try:
            return msgspec.convert(own | {"options": rest}, Settings)
        except msgspec.ValidationError as error:
            raise FusewrightError(f"options: {error}") from None


Observer = Callable[[str, Partition], None]


def compile_fx(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    observe: Observer = lambda name, parts: None,
) -> Callable[..., Any]:
    """`mode` names a preset of Inductor's, and has no effect."""
    compiler = _Compiler(module, examples, Settings.read(options), observe)
    trace = aot_autograd(
        fw_compiler=compiler.forward,
        bw_compiler=compiler.backward,
        partition_fn=split_joint,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    try:
        with collector_paused(), workarounds.scalar_tensors_kept(), resizing_kept_whole():
            compiled = trace(module, examples)
    except _Mistraced as error:
        if compiler.settings.strict:
            raise UnsupportedError(f"the graph cannot be compiled: {error}") from None
        end = module.graph.output_node()
        observe("forward", Partition(Traced(), [end], [Fallback(describe(end), str(error))]))
        return cast("Callable[..., Any]", module)
    return guard_placement(compiled, module, examples, compiler.written, compiler.reads_offsets)


class _Mistraced(Exception):
    """The traced graph is not what eager would run."""


class _Compiler:
    """Compiles the graphs that AOTAutograd makes of one of Dynamo's."""

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        settings: Settings,
        observe: Observer,
    ) -> None:
        self.settings, self.observe = settings, observe
        pairs = list(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True))
        self.weights = {k for k, pair in enumerate(pairs) if _is_weight(*pair)}
        self.guarded = {k for k, pair in enumerate(pairs) if _is_guarded(*pair)}
        self.written: set[int] = set()
        self.count = len(examples)
        self.reads_offsets = any(map(is_as_strided, module.graph.nodes))

    def forward(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        numbers = {
            node: node.meta["desc"].idx
            for node in module.graph.find_nodes(op="placeholder")
            if isinstance(node.meta.get("desc"), PlainAOTInput)
        }
        if torch._guards.TracingContext.get().fw_metadata.num_mutated_inp_runtime_indices:
            self.written.update(range(self.count))
        copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        targets = {node.args[0] for node in copies}
        for target in targets:
            self.written.update([numbers[target]] if target in numbers else range(self.count))
        written = [node for node, k in numbers.items() if k in self.written]
        self.reads_offsets |= workarounds.returns_placed_view()
        if reason := workarounds.reason_to_run_eagerly(module.graph, written, self.reads_offsets):
            raise _Mistraced(reason)
        weights = {node for node, k in numbers.items() if k in self.weights - self.written}
        guarded = {node for node, k in numbers.items() if k in self.guarded}
        observe = partial(self.observe, "forward")
        return compile_aten(module, self.settings, weights, observe, guarded=guarded)

    def backward(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        with collector_paused():
            observe = partial(self.observe, "backward")
            workarounds.describe_redraws(module.graph)
            cuts = turn_at_cuts(module.graph, waists(module.graph))
            compiled = compile_aten(module, self.settings, (), observe, cuts)
        return guard_gradients(compiled, module)


def compile_aten(
    module: fx.GraphModule,
    settings: Settings,
    weights: Container[fx.Node] = (),
    observe: Callable[[Partition], None] | None = None,
    cuts: Container[fx.Node] = (),
    guarded: Container[fx.Node] = (),
) -> Callable[[list[Any]], Any]:
    """Compiles a functional graph of ATen operators. `weights` and `guarded` are placeholders."""
    parts = partition(module.graph, cuts)
    if observe:
        observe(parts)
    for fallback in parts.fallbacks if settings.strict else ():
        if not fallback.is_chosen:
            raise UnsupportedError(f"{fallback.operator} cannot be compiled: {fallback.reason}")
    frozen = weights if settings.freeze else ()
    return write_driver(module, parts, lambda x: load(x, settings.options, frozen), guarded)


def _is_guarded(node: fx.Node, example: object) -> bool:
    """Whether Dynamo lets through only tensors that lie in memory as this one does.

    What passes between the pieces that DistributedDataParallel cuts a graph into has no source.
    """
    if getattr(node, "_dynamo_source", None) is None or not isinstance(example, torch.Tensor):
        return False
    return holds_its_values(example) and not has_free_symbols(node.meta["example_value"])


def _is_weight(node: fx.Node, example: object) -> bool:
    """Whether it is a parameter, or a buffer of a module."""
    source = getattr(node, "_dynamo_source", None)
    is_buffer = source is not None and "._buffers[" in source.name
    return is_buffer or isinstance(example, torch.nn.Parameter)
