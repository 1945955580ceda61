"""Rolls and paddings as concatenations. PyTorch's own decompositions index each element."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import get_computation_dtype, suggest_memory_format
from torch.nn import functional


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Eager makes it in the same way, so the strides agree too."""
    if not x.numel():
        return x.clone()
    if not dims:
        return roll(x.contiguous().view(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        kept = -shift % x.shape[dim]
        x = torch.cat([x.narrow(dim, kept, x.shape[dim] - kept), x.narrow(dim, 0, kept)], dim)
    return x


def pad(reflects: bool, otherwise: Callable[..., Any], x: Tensor, widths: Sequence[int]) -> Any:
    """Reflects at the edges, or repeats them. Cropping is left to the decomposition `otherwise`."""
    if any(width < 0 for width in widths):
        return otherwise(x, widths)
    padded = x
    for axis, before, after in _sides(widths):
        length = x.shape[axis]
        if reflects:
            first = padded.narrow(axis, 1, before).flip(axis)
            last = padded.narrow(axis, length - 1 - after, after).flip(axis)
        else:
            first = _repeated(padded.narrow(axis, 0, 1), axis, before)
            last = _repeated(padded.narrow(axis, length - 1, 1), axis, after)
        padded = torch.cat([first, padded, last], axis)
    return padded.contiguous(memory_format=suggest_memory_format(x))


def pad_gradient(reflects: bool, gradient: Tensor, x: Tensor, widths: Sequence[int]) -> Any:
    """Adds each margin to the elements that it was copied from."""
    if any(width < 0 for width in widths):
        return NotImplemented
    gradient = gradient.to(get_computation_dtype(gradient.dtype))
    for axis, before, after in reversed([*_sides(widths)]):
        length = x.shape[axis]
        first, middle, last = gradient.split([before, length, after], axis)
        if reflects:
            margins = [(first.flip(axis), 1), (last.flip(axis), length - 1 - after)]
        else:
            margins = [(first.sum(axis, True), 0), (last.sum(axis, True), length - 1)]
        for margin, start in margins:
            around = [start, length - start - margin.shape[axis]]
            middle = middle + functional.pad(margin, [0, 0] * (-1 - axis) + around)
        gradient = middle
    return gradient.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _sides(widths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each axis from the last, with its two widths."""
    return ((-1 - k, widths[2 * k], widths[2 * k + 1]) for k in range(len(widths) // 2))


def _repeated(edge: Tensor, axis: int, count: int) -> Any:
    return edge.expand([count if k == axis else -1 for k in range(-edge.ndim, 0)])
