"""From a model's files to a plan. A session imports this only when the cache has none."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from fusewright.compiler.debugging.switches import checked, dump
from fusewright.compiler.frozen import FrozenCompilation, in_batches, without_unread
from fusewright.compiler.repository import tilings
from fusewright.compiler.targets import graph_key
from fusewright.compiler.tuned import with_tilings
from fusewright.frontends.onnx.interface import Interface
from fusewright.frontends.onnx.plan import Code, Plan, Stage
from fusewright.frontends.onnx.reader import Model
from fusewright.frontends.onnx.sizes import NeedsFeeds
from fusewright.frontends.onnx.stages import Piece, translate
from fusewright.graph.primitives import Array
from fusewright.runtime.binary import Binary
from fusewright.runtime.cache import cached_later, is_checking
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.system import host_processor
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from fusewright.targets.reproducer import reproducible

# Weights are packed in batches. Each takes a little time to compile, and twice its size in memory.
_LEAST_BATCH_BYTES, _MOST_BATCHES = 16 << 20, 16


def compile_plan(
    model: Model,
    interface: Interface,
    named_sizes: Mapping[str, int],
    feeds: Mapping[str, Array] | None,
    observed: Mapping[str, Array],
) -> Plan | None:
    """Without feeds, None if the model cannot be translated until there are some."""
    try:
        translation = translate(model, interface, named_sizes, feeds, observed)
    except NeedsFeeds:
        return None
    ends = [*map(_start, translation.pieces)]
    return Plan(translation.feeds, tuple(end() for end in ends), translation.outputs)


def _start(piece: Piece) -> Callable[[], Stage]:
    """LLVM works on one stage while the next is planned."""
    first, options = len(piece.arguments), Options()
    frozen = tuple(range(first, first + len(piece.weights)))

    def compilation() -> FrozenCompilation:
        untuned = FrozenCompilation(piece.graph, piece.signature, options, frozen=frozen)
        return with_tilings(untuned)

    def start() -> Callable[[], list[tuple[Binary, list[int]]]]:
        whole = compilation()
        with reproducible(whole, "start_halves"):
            parts = _parts(whole, sum(x.nbytes for x in piece.weights))
            started = [(part.start(), numbers) for part, numbers in parts]
        return lambda: [(binary(), numbers) for binary, numbers in started]

    dump(compilation)
    graph = graph_key(piece.graph, piece.signature)
    key = "stage", graph, first, host_processor(), tilings(options), is_checking()
    compiled = cached_later(key, start)

    def end() -> Stage:
        main, *preparations = (
            Code(binary, tuple(piece.weights[k] for k in numbers)) for binary, numbers in compiled()
        )
        stage = Stage(main, piece.arguments, tuple(preparations), piece.probe)
        if is_checking():
            return replace(stage, load=lambda binary: checked(Kernel(binary), compilation))
        return stage

    return end


def _parts(whole: FrozenCompilation, weight_bytes: int) -> list[tuple[CpuCompilation, list[int]]]:
    """What each call runs and then each batch of packing, with the weights that it reads."""
    once, always = whole.halves()
    kept = list(whole.frozen)  # which the interpreter needs for a check
    if not is_checking():
        always, kept = without_unread(always, whole.frozen)
    batches = in_batches(once, max(_LEAST_BATCH_BYTES, weight_bytes // _MOST_BATCHES))
    return [
        (always, [k - whole.frozen[0] for k in kept]),
        *(without_unread(batch, range(len(whole.frozen))) for batch in batches),
    ]
