"""For operators that have no rule: PyTorch's decompositions, and a few more."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import _decomp
from torch._prims_common import (
    compute_elementwise_output_logical_to_physical_perm,
    invert_perm,
    is_contiguous_or_false,
    suggest_memory_format,
)
from torch._refs import _maybe_broadcast

from fusewright.frontends.torch.decompositions import movement, products
from fusewright.frontends.torch.kinds import makes_views
from fusewright.frontends.torch.rules import find_rule

aten = torch.ops.aten
# Core ATen keeps these whole.
_BEYOND_CORE = "dist narrow_copy permute_copy unbind_copy"

# Tracing would give the results of these other strides than eager does.
_KEEP_MEMORY_FORMAT = aten.channel_shuffle.default, aten.max_unpool2d.default
_KEEP_ORDER = (
    aten.copysign.Tensor,
    aten.div.Tensor_mode,
    aten.floor_divide.default,
    aten.xlogy.Tensor,
)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Views stay whole too: they cost us nothing."""
    packets = [getattr(aten, name) for name in _BEYOND_CORE.split()]
    table = _decomp._core_aten_decompositions_post_autograd() | _decomp.get_decompositions(packets)
    table[aten._transformer_encoder_layer_fwd.default] = products.encoder_layer
    table |= {aten._trilinear.default: products.trilinear, aten.roll.default: movement.roll}
    for kind, rank in itertools.product(("reflection", "replication"), (1, 2, 3)):
        name, reflects = f"{kind}_pad{rank}d", kind == "reflection"
        pad, gradient = (getattr(aten, x).default for x in (name, f"{name}_backward"))
        table[pad] = functools.partial(movement.pad, reflects, table[pad])
        table[gradient] = functools.partial(movement.pad_gradient, reflects)
    for operator in _KEEP_MEMORY_FORMAT:
        table[operator] = functools.partial(_in_memory_format, table[operator])
    table = {x: function for x, function in table.items() if not (makes_views(x) or find_rule(x))}
    return table | {x: functools.partial(_in_memory_order, x, table.get(x)) for x in _KEEP_ORDER}


def _in_memory_format(decompose: Callable[..., Any], x: torch.Tensor, *args: Any) -> Any:
    return decompose(x, *args).contiguous(memory_format=suggest_memory_format(x))


def _in_memory_order(
    operator: Any, decompose: Callable[..., Any] | None, *args: Any, **kwargs: Any
) -> Any:
    """Turns the operands so that the result is row-major, and then turns that back."""
    if all(is_contiguous_or_false(x) for x in args if isinstance(x, torch.Tensor)):
        return decompose(*args, **kwargs) if decompose else NotImplemented
    operands = _maybe_broadcast(*args)
    order, _ = compute_elementwise_output_logical_to_physical_perm(*operands)
    turned = [x.permute(order).contiguous() if getattr(x, "ndim", 0) else x for x in operands]
    return operator(*turned, **kwargs).permute(invert_perm(order))
