"""Gives the dimensions of a model's inputs their symbols."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from fusewright.frontends.onnx.interface import NodeArg, working_type
from fusewright.frontends.onnx.sizes import NeedsFeeds, Sizes
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Atom, Size, Symbol, estimate, substitute
from fusewright.graph.nodes import Input, Node, parameter
from fusewright.graph.primitives import Array

# Typical sizes of a batch, a sequence and the side of an image. They steer speed only.
_BATCH, _LENGTH, _SIDE = 2, 128, 224
# A sequence that the model shortens to less than the first, as it does sound, is taken to be
# long enough to leave the second, up to this factor.
_DEGENERATE, _USEFUL, _GREATEST_STRETCH = 4, 64, 4096


class Dimensions:
    """Two of one name that a feed makes differ get a symbol each. An empty one gets none, so that
    all others are known to be at least 1."""

    def __init__(self, named_sizes: Mapping[str, int], feeds: Mapping[str, Array] | None) -> None:
        self._named_sizes, self._feeds = named_sizes, feeds
        self._symbols: dict[tuple[str, int | None], Symbol] = {}
        self._same: dict[Atom, Size] = {}
        self._length = _LENGTH

    @property
    def names(self) -> dict[Symbol, str]:
        return {symbol: name for (name, _), symbol in self._symbols.items()}

    def inputs(self, ports: Sequence[NodeArg], sizes: Sizes) -> list[Input]:
        self._symbols = {}
        return [parameter(self._shape(x, sizes), DType.of(working_type(x.dtype))) for x in ports]

    def learn(self, equalities: Iterable[tuple[Size, Size]], nodes: Iterable[Node]) -> bool:
        """Whether a translation has shown that other symbols would serve better.

        Dimensions that the model names apart, or not at all, often turn out to be equal. Giving
        them one symbol lets their loops be fused.
        """
        if self._length == _LENGTH and (stretch := self._stretch(nodes)) > 1:
            self._length, self._same = _LENGTH * stretch, {}
            return True
        before, free = self._same, set(self._symbols.values())
        for pair in equalities:
            sides = [substitute(size, self._same) for size in pair]
            if all(isinstance(size, int) or size in free for size in sides):
                kept, lost = sorted(sides, key=lambda n: n.number if isinstance(n, Symbol) else -1)
                if isinstance(lost, Symbol) and lost != kept:
                    step: dict[Atom, Size] = {lost: kept}
                    self._same = {x: substitute(n, step) for x, n in self._same.items()} | step
        return self._same != before

    def _stretch(self, nodes: Iterable[Node]) -> int:
        lengths = [symbol for symbol in self._symbols.values() if symbol.hint == _LENGTH]

        def stretched(size: Size, factor: int) -> int:
            values: dict[Atom, Size] = dict.fromkeys(lengths, _LENGTH * factor)
            return estimate(substitute(size, values))

        stretch = 1
        for size in {n for node in nodes for n in node.shape if not isinstance(n, int)}:
            if estimate(size) < _DEGENERATE and stretched(size, _GREATEST_STRETCH) >= _USEFUL:
                while stretched(size, stretch) < _USEFUL:
                    stretch *= 2
        return stretch

    def _shape(self, port: NodeArg, sizes: Sizes) -> list[Size]:
        if self._feeds is None and not port.has_rank:
            raise NeedsFeeds
        examples = [None] * len(port.shape) if self._feeds is None else self._feeds[port.name].shape
        shape: list[Size] = []
        for axis, example in enumerate(examples):
            size = port.shape[axis] if port.has_rank else None
            fixed = self._named_sizes.get(size) if isinstance(size, str) else size
            if example == 0 or (fixed is not None and example in (None, fixed)):
                shape.append(0 if example == 0 else fixed or 0)
                continue
            key = str(size or f"{port.name}_{axis}"), example
            if key not in self._symbols:
                hint = _SIDE if len(examples) == 4 and axis > 1 else self._length
                hint = _BATCH if axis == 0 and len(examples) > 1 else hint
                self._symbols[key] = sizes.symbol(1, hint, example)
            shape.append(substitute(self._symbols[key], self._same))
        return shape
