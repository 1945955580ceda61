"""The fused operators of `nn.Bilinear`, and of `nn.TransformerEncoderLayer` in inference."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
_PADDING_MASK = 1  # the `mask_type` of one that has a row for each sequence


def trilinear(
    first: Tensor,
    second: Tensor,
    third: Tensor,
    first_lacks: Sequence[int],
    second_lacks: Sequence[int],
    third_lacks: Sequence[int],
    summed: Sequence[int],
    unrolled: int = 1,
) -> Any:
    """The product of three tensors that each lack some of the axes, summed over some."""
    rank = first.ndim + len(first_lacks)
    *operands, result = (
        "".join(string.ascii_lowercase[k] for k in range(rank) if k not in left_out)
        for left_out in (first_lacks, second_lacks, third_lacks, summed)
    )
    return torch.einsum(f"{','.join(operands)}->{result}", first, second, third).contiguous()


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """A query that sees no key gives NaN, as in the fused operator."""
    attend = aten._scaled_dot_product_flash_attention_for_cpu.default
    if mask is None:
        return attend(queries, keys, values)[0]
    bias = torch.zeros_like(mask, dtype=queries.dtype).masked_fill(mask, -math.inf)
    mixed = attend(queries, keys, values, attn_mask=bias)[0]
    return torch.where(mask.all(-1, keepdim=True), math.nan, mixed)


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    """The arguments are those of the operator's schema. On a GPU the fused one stays."""
    if x.device.type != "cpu":
        return NotImplemented
    if mask is not None:  # Eager hides whatever is not zero, even in a mask of floats.
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask).bool()

    def attend(y: Tensor) -> Tensor:
        parts = functional.linear(y, in_weight, in_bias).unflatten(-1, (3, heads, width // heads))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4).unbind()
        mixed = _attend(queries, keys, values, mask)
        return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(y: Tensor) -> Tensor:
        activate = functional.gelu if use_gelu else functional.relu
        hidden = activate(functional.linear(y, up_weight, up_bias))
        return functional.linear(hidden, down_weight, down_bias)

    for block, scale, shift in (
        (attend, first_scale, first_shift),
        (feed_forward, second_scale, second_shift),
    ):
        if norm_first:
            x = block(functional.layer_norm(x, [width], scale, shift, epsilon)) + x
        else:
            x = functional.layer_norm(block(x) + x, [width], scale, shift, epsilon)
    return x
