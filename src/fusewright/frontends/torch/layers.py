"""Finds the repeated layers in Dynamo's graph, so that one of them is compiled for all.

The search is only a guess at what repeats. Any cut is right, and two pieces share their code only
if their keys are equal.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import fx
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fusewright.frontends.torch.cutting import Cutter
from fusewright.frontends.torch.pieces import Piece, example_of
from fusewright.frontends.torch.tensors import is_plain, typical_bytes
from fusewright.runtime.system import host_processor

# A cut costs a trip through memory, which is worth it only if much compiling is saved.
_FEWEST_LAYERS = 3
_FEWEST_NODES = 8
_PERIODS_TRIED = 12

_CONVOLUTIONS = torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d
_EMBEDDINGS = functional.embedding, functional.embedding_bag, torch.embedding


def layer_cuts(cutter: Cutter) -> dict[int, str]:
    """The cuts, each with the title of the piece that starts there."""
    nodes = cutter.nodes
    if len(nodes) < _FEWEST_LAYERS * _FEWEST_NODES or not cutter.can_cut:
        return {}
    titles = {}
    for first, period, count in sorted(_Search(cutter).runs(0, len(nodes))):
        for k in range(count):
            titles[first + k * period] = f"layer {k + 1} of {count}, and those like it"
        titles[first + count * period] = "after the layers"
    return titles


def outgrows_caches(whole: Piece) -> bool:
    """Whether a pass reads far more weights than would fit if each thread had a last cache.

    No single layer can tell. An embedding reads only a few rows of its table.
    """
    weights = [
        x.given
        for node, x in whole.inputs.items()
        if x.is_weight and any(user.target not in _EMBEDDINGS for user in node.users)
    ]
    cached = host_processor().l3 * torch.get_num_threads()
    return bool(sum(map(_stored_bytes, weights)) > 2 * cached)


def _stored_bytes(x: torch.Tensor) -> int:
    """A quantised tensor keeps its integers in an attribute."""
    if is_traceable_wrapper_subclass(x):
        return sum(_stored_bytes(getattr(x, name)) for name in x.__tensor_flatten__()[0])
    return typical_bytes(x) if is_plain(x) and x.is_cpu else 0


def _images(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """Within a piece these lie channels last at no cost, so no cut should part them."""
    images: set[fx.Node] = set()
    for node in nodes:
        follows = node.target in _CONVOLUTIONS or not images.isdisjoint(node.all_input_nodes)
        if follows and getattr(example_of(node), "ndim", 0) >= 4:
            images.add(node)
    return images


class _Search:
    def __init__(self, cutter: Cutter) -> None:
        nodes, whole = cutter.nodes, cutter.whole
        self.nodes, self.places = nodes, cutter.places
        self.matrices = {
            node: str(x.example.shape)
            for node, x in whole.inputs.items()
            if x.is_weight and x.example.ndim > 1
        }
        kinds: dict[object, int] = {}
        self.kinds = np.array([kinds.setdefault(self._kind(node), len(kinds)) for node in nodes])
        self.costs = cutter.costs(_images(nodes))

    def runs(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The first node, the length and the count of the layers in each run of them."""
        found = filter(
            None, (self._run(start, end, period) for period in self._periods(start, end))
        )
        if best := max(found, key=lambda run: run[1] * (run[2] - 1), default=None):
            first, period, count = best
            yield best
            yield from self.runs(start, first)
            yield from self.runs(first + period * count, end)

    def _kind(self, node: fx.Node) -> object:
        arguments = fx.node.map_arg((node.args, node.kwargs), self.matrices.get)
        return node.op == "get_attr" or (node.target, repr(arguments))

    def _periods(self, start: int, end: int) -> list[int]:
        """The commonest distances between nodes of one kind. A layer may hold several such."""
        places = defaultdict(list)
        for k, kind in enumerate(self.kinds[start:end].tolist()):
            places[kind].append(k)
        distances = Counter(
            later - place
            for same in places.values()
            for step in range(1, 5)
            for place, later in zip(same, same[step:], strict=False)
            if _FEWEST_NODES <= later - place <= (end - start) // _FEWEST_LAYERS
        )
        return [period for period, _ in distances.most_common(_PERIODS_TRIED)]

    def _run(self, start: int, end: int, period: int) -> tuple[int, int, int] | None:
        """The longest stretch with this period, cut where the least is passed on."""
        kinds = self.kinds[start:end]
        breaks = [-1, *np.flatnonzero(kinds[period:] != kinds[:-period]), len(kinds) - period]
        before, after = max(itertools.pairwise(breaks), key=lambda pair: pair[1] - pair[0])
        low, high = start + int(before) + 1, start + int(after) + period
        first = min(range(low, low + period), key=lambda k: self._mean_cost(k, high, period))
        count = (high - first) // period
        if count < _FEWEST_LAYERS or math.isinf(self._mean_cost(first, high, period)):
            return None
        return (first, period, count) if self._has_own_weights(first, first + period) else None

    def _mean_cost(self, first: int, last: int, period: int) -> float:
        """The second cut stands for all, since the first and the last may pass on more or less."""
        costs = self.costs[first : last + 1 : period]
        return math.inf if len(costs) < 2 or math.inf in costs else costs[1]

    def _has_own_weights(self, start: int, end: int) -> bool:
        """An unrolled loop has none. Its rounds may fuse with one another, so it stays whole."""
        read = {x for node in self.nodes[start:end] for x in node.all_input_nodes}
        return any(
            all(start <= self.places.get(user, start) < end for user in weight.users)
            for weight in read & self.matrices.keys()
        )
