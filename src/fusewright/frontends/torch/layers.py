"""Cuts Dynamo's graph between repeated layers, so that one of them is compiled for all.

The search is only a guess at what repeats. Any cut is right, and two pieces share their code only
if their keys are equal.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_symbols

from fusewright.frontends.torch.pieces import Argument, Piece, counts_from_storage, grad_mode_after
from fusewright.frontends.torch.tensors import DTYPES, Strided, is_plain, typical, typical_bytes

# A cut costs a trip through memory, which is worth it only if much compiling is saved.
_FEWEST_LAYERS = 3
_FEWEST_NODES = 8
_PERIODS_TRIED = 12

_CONVOLUTIONS = torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d
# Of the calls that touch no tensor, these leave no state behind that a cut would lose.
_HARMLESS = (
    torch._C._set_grad_enabled,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    torch._check,
    torch._assert,
    torch.ops.aten._assert_scalar.default,
)
# These change or follow the autograd history of a tensor, which an earlier piece may have made.
_NEEDS_HISTORY = "requires_grad_", "detach_", torch.autograd.grad


def split_layers(whole: Piece) -> list[Piece]:
    """The pieces in the order in which they run, or none if nothing repeats."""
    nodes = _live(whole.nodes)
    if len(nodes) < _FEWEST_LAYERS * _FEWEST_NODES or not all(map(_allows_cuts, nodes)):
        return []
    search = _Search(whole, nodes)
    titles = {0: "the start"}
    for first, period, count in sorted(search.runs(0, len(nodes))):
        titles |= {
            first + k * period: f"layer {k + 1} of {count}, and those like it" for k in range(count)
        }
        titles[first + count * period] = "after the layers"
    bounds = sorted({*titles, len(nodes)})
    if len(bounds) == 2:
        return []
    cutter = _Cutter(whole, nodes)
    return [replace(cutter.piece(a, b), title=titles[a]) for a, b in itertools.pairwise(bounds)]


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _live(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Dynamo leaves sizes that nothing reads, and they differ from layer to layer."""
    dead: set[fx.Node] = set()
    for node in reversed(nodes):
        is_size = isinstance(_example(node), torch.SymInt | int) and node.target != "item"
        if node.target is torch._C._log_api_usage_once or (is_size and dead.issuperset(node.users)):
            dead.add(node)
    return [node for node in nodes if node not in dead]


def _allows_cuts(node: fx.Node) -> bool:
    value = _example(node)
    if node.meta.get("unbacked_bindings") or isinstance(value, torch.SymFloat):
        return False
    if node.target in _NEEDS_HISTORY or counts_from_storage(node):
        return False
    return (
        node.op == "get_attr"
        or value is not None
        or node.target in _HARMLESS
        or any(isinstance(_example(x), torch.Tensor) for x in node.all_input_nodes)
    )


class _Search:
    def __init__(self, whole: Piece, nodes: Sequence[fx.Node]) -> None:
        self.nodes = nodes
        self.places = {node: k for k, node in enumerate(nodes)}
        self.matrices = {
            node: str(x.example.shape)
            for node, x in whole.inputs.items()
            if x.is_weight and x.example.ndim > 1
        }
        kinds: dict[object, int] = {}
        self.kinds = np.array([kinds.setdefault(self._kind(node), len(kinds)) for node in nodes])
        self.costs = self._costs()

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

    def _costs(self) -> list[float]:
        """The bytes that would cross a cut before each node, or infinity where none may be."""
        changes = np.zeros((2, len(self.nodes) + 2), np.int64)
        images: set[fx.Node] = set()  # Within a piece these lie channels last, at no cost.
        for k, node in enumerate(self.nodes):
            value = _example(node)
            is_image = node.target in _CONVOLUTIONS or not images.isdisjoint(node.all_input_nodes)
            if is_image and getattr(value, "ndim", 0) >= 4:
                images.add(node)
            can_cross = isinstance(value, torch.SymInt) or (
                type(value) is FakeTensor and is_plain(value) and node not in images
            )
            last = max((self.places.get(user, k) for user in node.users), default=k)
            change = typical_bytes(value), not can_cross
            changes[:, k + 1] += change
            changes[:, last + 1] -= change
        sizes, barred = changes.cumsum(1).tolist()
        return [math.inf if is_barred else n for n, is_barred in zip(sizes, barred, strict=True)]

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


class _Cutter:
    def __init__(self, whole: Piece, nodes: Sequence[fx.Node]) -> None:
        self.whole, self.nodes = whole, nodes
        self.live = {*nodes, whole.root.graph.output_node()}
        self.symbols = {
            x.example.node.expr: node
            for node, x in reversed(whole.inputs.items())
            if isinstance(x.example, torch.SymInt)
        }
        # Copying a tensor changes nothing unless the caller would see it share memory.
        given, returned = (
            Counter(x.untyped_storage() for x in map(_example, filter(None, side)) if is_plain(x))
            for side in (whole.inputs, whole.outputs)
        )
        self.shared = {*given, *(storage for storage, count in returned.items() if count > 1)}

    def piece(self, start: int, end: int) -> Piece:
        nodes = self.nodes[start:end]
        own = set(nodes)
        read = {x: None for node in nodes for x in node.all_input_nodes if x not in own}
        symbols = (s for x in read for s in sorted(_symbols_of(_example(x)), key=str))
        inputs = [*(self.symbols[s] for s in symbols if s in self.symbols), *read]
        outputs = [x for x in nodes if any(y in self.live and y not in own for y in x.users)]
        ends_with_grad = grad_mode_after(self.nodes[:end], self.whole.is_grad_enabled)
        return Piece(
            self.whole.root,
            nodes,
            {x: self.whole.inputs.get(x) or Argument(_example(x)) for x in inputs},
            outputs,
            grad_mode_after(self.nodes[:start], self.whole.is_grad_enabled),
            {x for x in outputs if self._can_copy(_example(x), ends_with_grad)},
        )

    def _can_copy(self, value: Any, is_grad_enabled: bool) -> bool:
        if not is_plain(value) or value.untyped_storage() in self.shared:
            return False
        if value.requires_grad and not is_grad_enabled:
            return False
        # The traced sizes will do, and are far quicker to judge than formulas.
        return Strided(
            DTYPES[value.dtype], (*typical(value.shape),), (*typical(value.stride()),)
        ).is_dense


def _symbols_of(value: Any) -> Any:
    return free_symbols(value) if isinstance(value, torch.Tensor | torch.SymInt) else ()
