"""Keeps the random numbers of a compiled forward pass, and hands them to PyTorch in a replay."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.frontends.torch.rules.registry import BadValueError

aten = torch.ops.aten
NO_REPLAY = "the compiled forward pass cannot be run again for a higher derivative"
_RRELU = "rrelu_with_noise"


def _kind_of_draw(target: Any, args: Sequence[Any]) -> str | None:
    """The same for a random operator and for its in-place form. A dropout draws its mask."""
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return None
    name = str(target.overloadpacket.__name__).strip("_").removesuffix("_functional")
    if "attention" in name or "rnn" in name:  # These draw only for a dropout of their own.
        return None
    if name == "native_dropout":
        return "bernoulli" if args[1] not in (0, 1) and args[2] is not False else None
    return None if name == _RRELU and not any(args[4:5]) else name.removesuffix("_like")


def number_draws(joint: fx.Graph) -> list[str]:
    """The kinds of the forward pass's draws, before those that nothing reads are dropped."""
    kinds: list[str] = []
    for node in joint.nodes:
        kind = _kind_of_draw(node.target, node.args)
        if kind and node.meta.get("partitioner_tag") == "is_forward":
            node.meta["draw"] = len(kinds)
            kinds.append(kind)
    return kinds


def drawn_values(forward: fx.Graph, count: int) -> list[fx.Node | None]:
    """By number, with None for those that were dropped."""
    values: list[fx.Node | None] = [None] * count
    for node in [x for x in forward.nodes if "draw" in x.meta]:
        values[node.meta["draw"]] = node if torch.is_tensor(node.meta["val"]) else _second(node)
    return values


def _second(node: fx.Node) -> fx.Node:
    """A dropout's mask and the noise of `rrelu` follow the result."""
    with node.graph.inserting_after(node):
        item = node.graph.call_function(operator.getitem, (node, 1))
    known = next((x for x in node.users if x is not item and x.args == item.args), None)
    if known:
        node.graph.erase_node(item)
    else:
        item.meta["val"] = node.meta["val"][1]
    return known or item


@contextmanager
def redrawn(kinds: Sequence[str], values: Sequence[torch.Tensor | None]) -> Iterator[None]:
    """Gives each random operator the numbers that it drew in the compiled pass."""
    states, draws = _random_states(), zip(kinds, values, strict=True)
    with _Redraws(draws):
        yield
    if next(draws, None) or not all(map(torch.equal, states, _random_states())):
        raise BadValueError(f"{NO_REPLAY}: some of its random numbers were not kept")


def _random_states() -> list[torch.Tensor]:
    on_devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ()
    return [torch.get_rng_state(), *on_devices]


class _Redraws(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, draws: Iterator[tuple[str, torch.Tensor | None]]) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, target: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (kind := _kind_of_draw(target, args)):
            return target(*args, **kwargs or {})
        drawn_kind, drawn = next(self._draws, ("", None))
        if drawn_kind == kind and drawn is None:
            with torch.random.fork_rng(None if torch.cuda.is_initialized() else []):
                return target(*args, **kwargs or {})
        is_in_place, is_dropout = target._schema.is_mutable, target is aten.native_dropout.default
        has_own_shape = not (is_in_place or is_dropout)
        if (
            drawn is None
            or drawn_kind != kind
            or not (has_own_shape or drawn.shape == args[0].shape)
        ):
            raise BadValueError(f"{NO_REPLAY}: the numbers that {target} drew were not kept")
        if is_dropout:
            return args[0] * drawn * (1 / (1 - args[1])), drawn
        if kind == _RRELU:
            x, noise = args[0], args[1].copy_(drawn)
            return x.mul_(noise) if target is aten.rrelu_with_noise_.default else x * noise
        return args[0].copy_(drawn) if is_in_place else drawn.clone()
