"""What Dynamo calls with each graph that it captures."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch._dynamo.precompile_context import PrecompileContext
from torch._higher_order_ops.passes.inline_invoke_subgraph import inline_invoke_subgraph
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch import workarounds
from fusewright.frontends.torch.caching import Key, stored, surroundings
from fusewright.frontends.torch.cutting import Cutter, check_cuts
from fusewright.frontends.torch.gradients.passes import BackwardPasses
from fusewright.frontends.torch.gradients.visible import use_first_names, visible_cuts
from fusewright.frontends.torch.layers import layer_cuts, outgrows_caches
from fusewright.frontends.torch.linking import Linker
from fusewright.frontends.torch.partition import Fallback, Partition
from fusewright.frontends.torch.pieces import (
    Piece,
    RunsEagerly,
    counts_from_storage,
    example_of,
    grad_mode_after,
)
from fusewright.frontends.torch.program import PrecompiledProgram, Program, mark_dynamic
from fusewright.frontends.torch.region import Traced, describe
from fusewright.frontends.torch.settings import Settings
from fusewright.frontends.torch.sharing import Placement, has_storage
from fusewright.frontends.torch.tensors import is_plain
from fusewright.frontends.torch.tracing import Trace, Tracer
from fusewright.frontends.torch.wrapping import Compiled, compile_traced
from fusewright.llvm.parallel import release_compiler_memory
from fusewright.runtime.system import can_run_code
from fusewright.system.collector import collector_paused
from fusewright.system.frames import with_room_for_frames


@dataclass(frozen=True, eq=False)
class Observation:
    """What became of one pass of the piece with this title. `weights` are placeholders."""

    name: str
    title: str
    parts: Partition
    weights: Container[fx.Node] = ()


Observer = Callable[[Observation], None]


def compile_fx(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    observe: Observer | None = None,
) -> Any:
    """`mode` names a preset of Inductor's, and has no effect. To `observe` bypasses the cache."""
    settings = Settings.read(options)
    use_first_names(module.graph)  # First, since the copies of a region will share their examples.
    if module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
        inline_invoke_subgraph(module).recompile()  # We find repeated layers ourselves.
    workarounds.mend_custom_backwards(module)
    workarounds.mend_one_hots(module)
    if not can_run_code(settings.strict):
        return Program(module)
    try:
        with collector_paused():
            whole = Piece.whole(module, examples)
            program = with_room_for_frames(lambda: _compile(whole, settings, observe))
            release_compiler_memory()
    except RunsEagerly as reason:
        if settings.strict:
            raise UnsupportedError(f"the graph cannot be compiled: {reason}") from None
        if observe:
            end = module.graph.output_node()
            parts = Partition(Traced(), [end], [Fallback(describe(end), str(reason))])
            observe(Observation("forward", "", parts))
        program = Program(module)
    if torch._dynamo.config.caching_precompile and hasattr(module, "_backend_id"):
        data = Program.serialize_compile_artifacts(program)
        PrecompileContext.record_artifact(PrecompiledProgram(module._backend_id, data))
    return program


def _compile(whole: Piece, settings: Settings, observe: Observer | None) -> Program:
    workarounds.check_captured(whole)
    if outgrows_caches(whole):
        settings = replace(settings, options=replace(settings.options, streams_weights=True))
    cutter = Cutter(whole)

    def compile_with(layers: dict[int, str]) -> Program:
        cuts = dict.fromkeys(visible_cuts(cutter, layers), "after a result") | layers
        if cuts and has_floats:
            Tracer(whole).trace()  # It restarts Dynamo once, where each piece would in turn.
        return _Compiler(whole, settings, observe).link(cutter.pieces(cuts) if cuts else [whole])

    has_floats = any(isinstance(example_of(node), torch.SymFloat) for node in whole.nodes)
    if not has_floats and (layers := layer_cuts(cutter)):
        with suppress(RunsEagerly):  # A cut may have been the cause.
            return compile_with(layers)
    return compile_with({})


@dataclass(frozen=True)
class _Entry:
    """`guards` are what tracing assumed of the piece's sizes."""

    compiled: Compiled
    guards: str | None
    fingerprint: str


class _Compiler:
    def __init__(self, whole: Piece, settings: Settings, observe: Observer | None) -> None:
        self.whole, self.settings, self.observe = whole, settings, observe
        self.surroundings = None if observe else surroundings(whole, settings)
        self.entries: dict[str, _Entry] = {}
        self.stores: list[Callable[[], object]] = []
        self.backward_passes: list[BackwardPasses] = []
        self.observed: list[Observation] = []

    def link(self, pieces: Sequence[Piece]) -> Program:
        whole, linker = self.whole, Linker()
        values = dict(zip(whole.inputs, linker.inputs(len(whole.inputs)), strict=True))
        written: set[fx.Node] = set()
        reads_offsets = writes_early = False
        for piece in pieces:
            writes_early = bool(written)
            compiled = self._compiled(piece)
            results = linker.inline(compiled.graph, [values[x] for x in piece.inputs])
            values |= zip(piece.outputs, results, strict=True)
            written.update(x for k, x in enumerate(piece.inputs) if k in compiled.written)
            reads_offsets |= compiled.reads_offsets
        if len(pieces) > 1:
            check_cuts(whole, pieces, written)
            if reads_offsets:
                raise RunsEagerly("one of its pieces counts from the start of a storage")
        if varying := {x: axes for x in whole.outputs if x and (axes := _varying_axes(x))}:
            linker.call(mark_dynamic, [values[x] for x in varying], [*varying.values()])
        if (mode := grad_mode_after(whole.nodes, whole.is_grad_enabled)) != whole.is_grad_enabled:
            linker.call(torch._C._set_grad_enabled, mode)
        linker.graph.output([values[x] for x in whole.outputs])
        if self.observe:
            for observation in self.observed:
                self.observe(observation)
        for passes in reversed(self.backward_passes):
            passes.anticipate()
        for store in self.stores:  # Only now, so that LLVM has worked while pieces were traced.
            store()
        placement = _placement(whole, written, reads_offsets)
        can_repeat = bool(written) and not writes_early and all(map(_is_repeatable, whole.nodes))
        return Program(whole.root, linker.graph, placement, can_repeat)

    def _compiled(self, piece: Piece) -> Compiled:
        key = Key(piece)
        if (known := self.entries.get(key.text)) and key.assume(known.guards):
            return known.compiled
        tracer = functools.cache(lambda: Tracer(piece))
        traces: list[Trace] = []

        def observer(name: str) -> Callable[..., None]:
            return lambda *found: self.observed.append(Observation(name, piece.title, *found))

        def make() -> _Entry:
            traces.append(trace := tracer().trace())
            fingerprint = trace.fingerprint()
            with tracer().context():
                compiled = compile_traced(
                    piece, tracer(), trace, self.settings, observer("forward")
                )
            return _Entry(compiled, key.guards(), fingerprint)

        lasting = (self.surroundings, key.text) if self.surroundings and key.is_lasting else None
        entry, store = stored(lasting, make)
        self.stores.append(store)
        if not traces and not key.assume(entry.guards):
            entry, lasting = make(), None
        if training := entry.compiled.training:
            trace = traces[0] if traces else None
            count = len(training.plan.places)
            passes = BackwardPasses(
                tracer(), trace, entry.fingerprint, count, lasting, self.settings
            )
            training.source = passes
            if self.observe:
                passes.compile(frozenset(range(count)), observer("backward"))
            else:
                self.backward_passes.append(passes)
        self.entries[key.text] = entry
        return entry.compiled


def _is_repeatable(node: fx.Node) -> bool:
    """Collectives and the user's own operators may have effects that we cannot see."""
    is_operator = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return not is_operator or str(node.target).startswith("aten.")


def _varying_axes(node: fx.Node) -> list[int]:
    value = example_of(node)
    sizes = value.shape if isinstance(value, torch.Tensor) and not value.is_nested else ()
    return [axis for axis, size in enumerate(sizes) if not is_concrete_int(size)]


def _placement(whole: Piece, written: set[fx.Node], reads_offsets: bool) -> Placement | None:
    if not written and not reads_offsets:
        return None
    arguments = [*whole.inputs.values()]
    tensors = [
        k
        for k, x in enumerate(arguments)
        if has_storage(x.given) or (is_fake(x.given) and is_plain(x.given))
    ]
    keeps_offsets = any(map(counts_from_storage, whole.nodes))
    offsets = {
        k: int(arguments[k].given.storage_offset()) if keeps_offsets else 0
        for k in (tensors if reads_offsets else ())
    }
    return Placement(tensors, {k for k, x in enumerate(whole.inputs) if x in written}, offsets)
