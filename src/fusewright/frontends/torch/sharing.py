"""Guards what AOTAutograd assumes, and Dynamo does not check, of where arguments lie in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

Function = Callable[..., Any]


def guard_placement(
    compiled: Function,
    plain: Function,
    examples: Sequence[Any],
    written: Collection[int],
    reads_offsets: bool,
) -> Function:
    """Runs `plain` when an argument that is `written` shares memory otherwise than it did in the
    examples. If the graph `reads_offsets` from the start of a storage, those must be the same too.
    """
    if not written and not reads_offsets:
        return compiled
    numbers = [k for k, x in enumerate(examples) if _has_storage(x)]

    def placement(arguments: Sequence[Any]) -> object:
        sharers: dict[int, list[int]] = {}
        for k in numbers:
            sharers.setdefault(arguments[k].untyped_storage()._cdata, []).append(k)
        groups = [
            group
            for group in sharers.values()
            if reads_offsets or (len(group) > 1 and any(k in written for k in group))
        ]
        return [[(k, arguments[k].storage_offset()) for k in group] for group in groups]

    expected = placement(examples)

    def run(*arguments: Any) -> Any:
        return (compiled if placement(arguments) == expected else plain)(*arguments)

    return run


def _has_storage(x: object) -> bool:
    return isinstance(x, torch.Tensor) and torch._C._has_storage(x)
