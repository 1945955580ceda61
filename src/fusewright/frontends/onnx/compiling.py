"""From a model's files to a plan. A session imports this only when the cache has none."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.compiler.debugging.switches import dump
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
from fusewright.runtime.cache import cached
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
    return Plan(translation.feeds, tuple(map(_stage, translation.pieces)), translation.outputs)


def _stage(piece: Piece) -> Stage:
    first, options = len(piece.arguments), Options()
    frozen = tuple(range(first, first + len(piece.weights)))
    untuned = FrozenCompilation(piece.graph, piece.signature, options, frozen=frozen)

    def compiled() -> list[tuple[Binary, list[int]]]:
        """The code for each call and then for each batch, with the weights that it reads."""
        compilation = with_tilings(untuned)
        with reproducible(compilation, "binaries"):
            once, always = compilation.halves()
            always, kept = without_unread(always, frozen)
            parts = [(always, [k - first for k in kept])]
            size = max(_LEAST_BATCH_BYTES, sum(x.nbytes for x in piece.weights) // _MOST_BATCHES)
            parts += [without_unread(x, range(len(frozen))) for x in in_batches(once, size)]
            return [(part.artefact(), numbers) for part, numbers in parts]

    dump(lambda: with_tilings(untuned))
    key = "stage", graph_key(piece.graph, piece.signature), first, untuned.machine(options)
    main, *preparations = (
        Code(binary, tuple(piece.weights[k] for k in numbers))
        for binary, numbers in cached((key, tilings(options)), compiled)
    )
    return Stage(main, piece.arguments, tuple(preparations), piece.probe)
