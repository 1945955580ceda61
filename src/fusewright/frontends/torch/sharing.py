"""Guards what AOTAutograd assumes, and Dynamo does not check, of where arguments lie in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import fx

from fusewright.runtime.overlap import overlapping

Function = Callable[..., Any]
Sharers = dict[torch.UntypedStorage, list[int]]  # the numbers of the arguments that lie in each


def guard_placement(
    compiled: Function,
    plain: Function,
    examples: Sequence[Any],
    written: Set[int],
    reads_offsets: bool,
) -> Function:
    """Runs `plain` when an argument that is `written` shares memory otherwise than it did in the
    examples. If the graph `reads_offsets` from the start of a storage, those must be the same too.
    """
    if not written and not reads_offsets:
        return compiled
    numbers = [k for k, x in enumerate(examples) if _has_storage(x)]

    def placement(arguments: Sequence[Any], sharers: Sharers) -> object:
        groups = [
            group
            for group in sharers.values()
            if reads_offsets or (len(group) > 1 and any(k in written for k in group))
        ]
        return [[(k, arguments[k].storage_offset()) for k in group] for group in groups]

    expected = placement(examples, _sharers(examples, numbers))

    def run(*arguments: Any) -> Any:
        sharers = _sharers(arguments, numbers)
        is_as_traced = placement(arguments, sharers) == expected and not _meet(sharers, written)
        return (compiled if is_as_traced else plain)(*arguments)

    return run


def _sharers(arguments: Sequence[Any], numbers: Sequence[int]) -> Sharers:
    sharers: Sharers = {}
    for k in numbers:
        sharers.setdefault(arguments[k].untyped_storage(), []).append(k)
    return sharers


def _meet(sharers: Sharers, written: Set[int]) -> bool:
    """Whether a written storage overlaps another, as two that borrow from one NumPy array may."""
    if all(map(torch.UntypedStorage.resizable, sharers)):  # each owns its memory
        return False
    storages = list(sharers)
    meeting = overlapping([x.data_ptr() for x in storages], [x.nbytes() for x in storages])
    return any(not written.isdisjoint(sharers[storages[k]]) for k in meeting)


def guard_gradients(compiled: Function, module: fx.GraphModule) -> Function:
    """PyTorch runs a backward pass whose gradients have no storage, as when `vmap` batches them."""
    placeholders = module.graph.find_nodes(op="placeholder")
    numbers = [k for k, node in enumerate(placeholders) if node.name.startswith("tangents")]

    def run(arguments: list[Any]) -> Any:
        is_stored = all(_has_storage(arguments[k]) for k in numbers)
        return compiled(arguments) if is_stored else module(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _has_storage(x: object) -> bool:
    return isinstance(x, torch.Tensor) and torch._C._has_storage(x)
