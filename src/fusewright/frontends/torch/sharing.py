"""Checks what tracing assumes, and Dynamo does not guard, of where arguments lie in memory."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.runtime.overlap import overlapping

_SAMPLE_BYTES = 256


@dataclass(frozen=True)
class Placement:
    """All are numbers of arguments. A `written` tensor must share no memory with the other
    `tensors`. If the graph counts from the start of storages, `offsets` holds the traced ones."""

    tensors: Sequence[int]
    written: Set[int]
    offsets: Mapping[int, int]

    def holds(self, arguments: Sequence[Any]) -> bool:
        if any(arguments[k].storage_offset() != offset for k, offset in self.offsets.items()):
            return False
        if not self.written:
            return True
        tensors = [*map(arguments.__getitem__, self.tensors)]
        storages = [*map(torch.Tensor.untyped_storage, tensors)]
        # A storage that cannot be resized borrows its memory, as from a NumPy array.
        if len(set(storages)) == len(storages) and all(
            map(torch.UntypedStorage.resizable, storages)
        ):
            return True
        if self.offsets:
            meeting = overlapping([x.data_ptr() for x in storages], [x.nbytes() for x in storages])
        else:
            meeting = overlapping([x.data_ptr() for x in tensors], [*map(_span, tensors)])
        return self.written.isdisjoint(self.tensors[k] for k in meeting)


def _span(x: torch.Tensor) -> int:
    """The bytes from its first element to its last."""
    if x.is_contiguous():
        return int(x.nbytes)
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return int((last + 1) * x.element_size())


def sample_at(address: int, length: int) -> Any:
    """A live view of some bytes in the middle, since a table's first row is often padding.

    A write through `.data`, by a fused optimiser or by batch norm is not counted in a tensor's
    version. It shows here if it changes the tensor throughout.
    """
    count = min(length, _SAMPLE_BYTES)
    return (ctypes.c_char * count).from_address(address + (length - count) // 2)


def sample_of(x: torch.Tensor) -> bytes:
    is_readable = x.is_cpu and has_storage(x) and x.numel() and x.untyped_storage().nbytes()
    return bytes(sample_at(x.data_ptr(), _span(x))) if is_readable else b""


def has_storage(x: object) -> bool:
    """Sparse tensors have none, nor those that `vmap` batches. A subclass may hide its own."""
    if not isinstance(x, torch.Tensor) or x.is_nested:
        return False
    return torch._C._has_storage(x) and not x._python_dispatch
