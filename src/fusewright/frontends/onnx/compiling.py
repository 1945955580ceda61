"""From a model's files to a plan. A session imports this only when the cache has none."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.compiler.debugging.switches import dump
from fusewright.compiler.frozen import FrozenCompilation, without_unread
from fusewright.compiler.repository import tilings
from fusewright.compiler.targets import graph_key
from fusewright.compiler.tuned import with_tilings
from fusewright.frontends.onnx.interface import Interface
from fusewright.frontends.onnx.plan import Plan, Stage
from fusewright.frontends.onnx.reader import Model
from fusewright.frontends.onnx.sizes import NeedsFeeds
from fusewright.frontends.onnx.stages import Piece, translate
from fusewright.graph.primitives import Array
from fusewright.runtime.binary import Binary
from fusewright.runtime.cache import cached
from fusewright.targets.options import Options
from fusewright.targets.reproducer import reproducible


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

    def compiled() -> tuple[Binary | None, list[int], Binary, list[int]]:
        compilation = with_tilings(untuned)
        with reproducible(compilation, "binaries"):
            once, always = compilation.halves()
            once, folded = without_unread(once, range(len(frozen)))
            always, kept = without_unread(always, frozen)
            prepare = once.artefact() if once.signature.results else None
            return prepare, folded, always.artefact(), [k - first for k in kept]

    dump(lambda: with_tilings(untuned))
    key = "stage", graph_key(piece.graph, piece.signature), first, untuned.machine(options)
    prepare, folded, binary, kept = cached((key, tilings(options)), compiled)
    weights = [tuple(piece.weights[k] for k in numbers) for numbers in (kept, folded)]
    return Stage(binary, piece.arguments, weights[0], prepare, weights[1], piece.probe)
