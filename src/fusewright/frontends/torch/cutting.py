"""Cuts Dynamo's graph into pieces that run one after another. A cut comes before a node."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.symbolic_shapes import free_symbols

from fusewright.frontends.torch.pieces import (
    Argument,
    Piece,
    RunsEagerly,
    counts_from_storage,
    example_of,
    grad_mode_after,
)
from fusewright.frontends.torch.tensors import DTYPES, Strided, is_plain, typical, typical_bytes

# Of the calls that touch no tensor, these leave no state behind that a cut would lose.
_HARMLESS = (
    torch._C._set_grad_enabled,
    _enter_autocast,
    _exit_autocast,
    torch._check,
    torch._assert,
    torch.ops.aten._assert_scalar.default,
)
_CONTEXTS = {"_sdpa_kernel", "_backend_from_string", "lazy_load_decompositions"}
_CONTEXTS |= {"_vmap_increment_nesting", "_vmap_decrement_nesting"}
# These change or follow the autograd history of a tensor, which an earlier piece may have made.
_NEEDS_HISTORY = "requires_grad_", "detach_", torch.autograd.grad


class Cutter:
    def __init__(self, whole: Piece) -> None:
        self.whole, self.nodes = whole, _live(whole.nodes)
        self.places = {node: k for k, node in enumerate(self.nodes)}
        barring = [node for node in self.nodes if not allows_cuts(node)]
        self.can_cut = all(map(_is_context, barring))
        # Contexts are left before the graph ends, so only the cuts among them would lose state.
        self._inside = (
            range(self.places[barring[0]] + 1, self.places[barring[-1]] + 1)
            if barring
            else range(0)
        )

    def costs(self, barred: Set[fx.Node] = frozenset()) -> list[float]:
        """The bytes that would cross each cut. They are infinite where a value cannot cross."""
        changes = np.zeros((2, len(self.nodes) + 2), np.int64)
        for k, node in enumerate(self.nodes):
            last = max((self.places.get(user, k) for user in node.users), default=k)
            change = typical_bytes(example_of(node)), node in barred or not _can_cross(node)
            changes[:, k + 1] += change
            changes[:, last + 1] -= change
        changes[1, self._inside.start] += 1
        changes[1, self._inside.stop] -= 1
        pairs = zip(*changes.cumsum(1).tolist(), strict=True)
        return [size if self.can_cut and not is_barred else math.inf for size, is_barred in pairs]

    def pieces(self, titles: Mapping[int, str]) -> list[Piece]:
        """`titles` names the piece that starts at each cut."""
        whole = self.whole
        symbols = {
            x.example.node.expr: node
            for node, x in reversed(whole.inputs.items())
            if isinstance(x.example, torch.SymInt)
        }
        # Copying a tensor changes nothing unless the caller would see it share memory.
        given, returned = (
            Counter(x.untyped_storage() for x in map(example_of, filter(None, side)) if is_plain(x))
            for side in (whole.inputs, whole.outputs)
        )
        shared = {*given, *(storage for storage, count in returned.items() if count > 1)}
        bounds = itertools.pairwise(sorted({0, *titles, len(self.nodes)}))
        return [self._piece(a, b, titles.get(a, "the start"), symbols, shared) for a, b in bounds]

    def _piece(
        self, start: int, end: int, title: str, symbols: Mapping[Any, fx.Node], shared: Set[Any]
    ) -> Piece:
        whole, own = self.whole, self.nodes[start:end]
        exits = [user for x in reversed(self._autocasts_at(end)) for user in x.users]
        nodes = [*self._autocasts_at(start), *own, *exits]
        known = set(nodes)
        read = {x: None for node in nodes for x in node.all_input_nodes if x not in known}
        needed = (s for x in read for s in sorted(_symbols_of(example_of(x)), key=str))
        inputs = [*(symbols[s] for s in needed if s in symbols), *read]
        outputs = [
            x
            for x in own
            if any(y not in known and (y in self.places or y.op == "output") for y in x.users)
        ]
        return Piece(
            whole.root,
            nodes,
            {x: whole.inputs.get(x) or Argument(example_of(x)) for x in inputs},
            outputs,
            grad_mode_after(self.nodes[:start], whole.is_grad_enabled),
            {x for x in outputs if _can_copy(example_of(x), shared)},
            title,
        )

    def _autocasts_at(self, cut: int) -> list[fx.Node]:
        """The contexts that are open. The piece before a cut leaves them, and the next reenters."""
        entries = self.whole.root.graph.find_nodes(op="call_function", target=_enter_autocast)
        places = self.places
        return [x for x in entries if any(places[x] < cut <= places[user] for user in x.users)]


def check_cuts(whole: Piece, pieces: Sequence[Piece], written: Set[fx.Node]) -> None:
    """Each piece was traced as if its inputs shared no memory, as the caller's must not."""
    passed = [example_of(x) for piece in pieces for x in piece.inputs if x not in whole.inputs]
    storages = {x.untyped_storage() for x in passed if is_plain(x)}
    if any(example_of(x).untyped_storage() in storages for x in written):
        raise RunsEagerly("a tensor that passes between two of its pieces is written")


def _live(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Dynamo leaves sizes that nothing reads, and they differ from layer to layer."""
    dead: set[fx.Node] = set()
    for node in reversed(nodes):
        is_size = isinstance(example_of(node), torch.SymInt | int) and node.target != "item"
        if node.target is torch._C._log_api_usage_once or (is_size and dead.issuperset(node.users)):
            dead.add(node)
    return [node for node in nodes if node not in dead]


def adds_hook(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "register_hook"


def allows_cuts(node: fx.Node) -> bool:
    if node.target in _NEEDS_HISTORY or adds_hook(node) or counts_from_storage(node):
        return False
    return (
        node.op == "get_attr"
        or example_of(node) is not None
        or node.target in _HARMLESS
        or any(isinstance(example_of(x), torch.Tensor) for x in node.all_input_nodes)
    )


def _is_context(node: fx.Node) -> bool:
    """Whether it enters or leaves `sdpa_kernel` or `vmap`."""
    name = getattr(node.target, "__name__", "")
    return name in _CONTEXTS and getattr(node.target, "__module__", "").startswith("torch.")


def _can_cross(node: fx.Node) -> bool:
    value = example_of(node)
    if isinstance(value, torch.SymInt) or (type(value) is FakeTensor and is_plain(value)):
        return not _has_sizes_from_data(value)
    return node.target is _enter_autocast


def _has_sizes_from_data(value: Any) -> bool:
    sizes = [value] if isinstance(value, torch.SymInt) else [*value.shape, value.storage_offset()]
    return any(not isinstance(size, int) and size.node.hint is None for size in sizes)


def _can_copy(value: Any, shared: Set[Any]) -> bool:
    if not is_plain(value) or value.requires_grad or value.untyped_storage() in shared:
        return False
    # The traced sizes will do, and are far quicker to judge than formulas.
    shape, strides = tuple(typical(value.shape)), tuple(typical(value.stride()))
    return Strided(DTYPES[value.dtype], shape, strides).is_dense


def _symbols_of(value: Any) -> Any:
    return free_symbols(value) if isinstance(value, torch.Tensor | torch.SymInt) else ()
