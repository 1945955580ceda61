"""For operators that have no rule: PyTorch's decompositions, and a few more."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import _decomp

from fusewright.frontends.torch.decompositions import movement, products
from fusewright.frontends.torch.decompositions.strides import with_eager_strides
from fusewright.frontends.torch.kinds import makes_views
from fusewright.frontends.torch.rules import find_rule

aten = torch.ops.aten
# Core ATen keeps these whole.
_BEYOND_CORE = "dist narrow_copy permute_copy unbind_copy"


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
    table = {x: function for x, function in table.items() if not (makes_views(x) or find_rule(x))}
    return table | with_eager_strides(table)
