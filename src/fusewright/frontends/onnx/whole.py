"""A model as one graph, for the commands, the reports and export."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.frontends.onnx.files import ModelFiles, Source
from fusewright.frontends.onnx.reader import Model
from fusewright.frontends.onnx.sizes import NeedsFeeds
from fusewright.frontends.onnx.stages import Piece, Translation, translate
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Signature


@dataclass(frozen=True)
class WholeModel:
    """The graph takes the model's inputs, and then the `weights`."""

    graph: Graph
    signature: Signature
    weights: list[Array]
    size_names: Mapping[Symbol, str]


def read_model(source: Source, sizes: Mapping[str, int] | None = None) -> WholeModel:
    """`sizes` fixes named dimensions. One without a name goes by its input and axis: `x_0`."""
    files, sizes = ModelFiles(source), sizes or {}
    model = Model(files)
    interface = model.interface()
    inputs = tuple(
        replace(
            port, shape=[f"{port.name}_{k}" if n is None else n for k, n in enumerate(port.shape)]
        )
        for port in interface.inputs
    )
    names = sorted({size for port in inputs for size in port.shape if isinstance(size, str)})
    if unknown := sorted(set(sizes).difference(names)):
        raise ArgumentError(f"{files.name} has the dimensions {names}, not {unknown[0]!r}")
    try:
        translation = translate(model, replace(interface, inputs=inputs), sizes)
    except NeedsFeeds as need:
        reason = str(need) or "its shapes depend on what it is fed"
        hint = f"; fixing some of {names} may help" if set(names) - set(sizes) else ""
        raise UnsupportedError(f"{files.name} is not one program: {reason}{hint}") from None
    piece, *others = translation.pieces
    if others and piece.probe:
        place = piece.probe.key.rpartition(" #")[0]
        raise UnsupportedError(f"{files.name} is not one program: sizes come from data at {place}")
    return _whole(files, piece, translation)


def read_stages(source: Source, feeds: Mapping[str, Array]) -> list[WholeModel]:
    """The program of each native call that these feeds run. One takes the results of others."""
    model = Model(ModelFiles(source))
    interface = model.interface()
    translation = translate(model, interface, {}, interface.checked(feeds))
    return [_whole(model.files, piece, translation) for piece in translation.pieces]


def _whole(files: ModelFiles, piece: Piece, translation: Translation) -> WholeModel:
    signature = replace(piece.signature, name=files.path.stem if files.path else "model")
    names = {x: name for x, name in translation.size_names.items() if x in signature.sources}
    return WholeModel(piece.graph, signature, [*map(files.read, piece.weights)], names)
