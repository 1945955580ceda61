"""PyTorch's own decompositions, for the operators that have no rule."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import _decomp

from fusewright.frontends.torch.kinds import makes_views
from fusewright.frontends.torch.rules import find_rule

# Core ATen keeps these whole.
_BEYOND_CORE = "dist narrow_copy permute_copy unbind_copy"


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Views stay whole too: they cost us nothing."""
    packets = [getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()]
    table = _decomp._core_aten_decompositions_post_autograd() | _decomp.get_decompositions(packets)
    return {
        operator: function
        for operator, function in table.items()
        if not (makes_views(operator) or find_rule(operator))
    }
