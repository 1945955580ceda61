"""Gives eager's strides to the results of operators for which tracing would choose others."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch._prims_common import (
    compute_elementwise_output_logical_to_physical_perm,
    invert_perm,
    is_contiguous_for_memory_format_or_false,
    is_contiguous_or_false,
    suggest_memory_format,
)
from torch._refs import _maybe_broadcast

aten = torch.ops.aten
Decomposition = Callable[..., Any]


def with_eager_strides(table: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    """Each rearranges the operands or the result, which costs nothing within a region."""
    mends: dict[Callable[..., Any], list[Any]] = {
        _result_in_format: [aten.channel_shuffle.default, aten.max_unpool2d.default],
        _input_in_format: [
            aten._batch_norm_with_update_functional.default,
            aten._native_batch_norm_legit.no_stats,
            aten._native_batch_norm_legit_functional.default,
            aten._native_batch_norm_legit_no_training.default,
        ],
        _row_major: [aten.log_sigmoid_forward.default, aten.pow.Scalar],
        _in_memory_order: [
            aten.copysign.Tensor,
            aten.div.Tensor_mode,
            aten.floor_divide.default,
            aten.xlogy.Tensor,
        ],
    }
    return {
        operator: partial(mend, operator, table.get(operator, _kept_whole))
        for mend, operators in mends.items()
        for operator in operators
    }


def _kept_whole(*_: Any, **__: Any) -> Any:
    return NotImplemented


def _are_row_major(args: tuple[Any, ...]) -> bool:
    return all(is_contiguous_or_false(x) for x in args if isinstance(x, torch.Tensor))


def _result_in_format(operator: Any, usual: Decomposition, x: torch.Tensor, *args: Any) -> Any:
    return usual(x, *args).contiguous(memory_format=suggest_memory_format(x))


def _input_in_format(operator: Any, usual: Decomposition, x: torch.Tensor, *args: Any) -> Any:
    layout = suggest_memory_format(x)
    if x.device.type != "cpu" or is_contiguous_for_memory_format_or_false(x, memory_format=layout):
        return usual(x, *args)
    return operator(x.contiguous(memory_format=layout), *args)


def _row_major(operator: Any, usual: Decomposition, *args: Any) -> Any:
    if _are_row_major(args):
        return usual(*args)
    return operator(*(x.contiguous() if isinstance(x, torch.Tensor) else x for x in args))


def _in_memory_order(operator: Any, usual: Decomposition, *args: Any, **kwargs: Any) -> Any:
    """Turns the operands so that the result is row-major, and then turns that back."""
    if _are_row_major(args):
        return usual(*args, **kwargs)
    operands = _maybe_broadcast(*args)
    order, _ = compute_elementwise_output_logical_to_physical_perm(*operands)
    turned = [x.permute(order).contiguous() if getattr(x, "ndim", 0) else x for x in operands]
    return operator(*turned, **kwargs).permute(invert_perm(order))
