"""Keeps PyTorch's resizing operators whole while a graph is traced.

Tracing would turn them into indexing before autograd sees them. That gives a backward pass of
scatters, and a formula that eager does not follow for bytes or for some scales.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import guard_or_false

NEAREST = [f"upsample_nearest{rank}d" for rank in (1, 2, 3)]
NEAREST_EXACT = [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)]
LINEAR = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]
CUBIC = ["upsample_bicubic2d"]

_FINEST_SCALE, _LONGEST = 1024, 1 << 22
_KEYS = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd


def _resize(
    x: torch.Tensor,
    size: Sequence[int],
    name: str,
    align_corners: bool,
    scales: Sequence[float],
    is_gradient: bool,
    is_ambiguous: bool,
) -> torch.Tensor:
    """Eager's operator `name`, or its gradient. A scale of 0 is one that was not given."""
    flags = [align_corners] * (name in LINEAR + CUBIC) + [scale or None for scale in scales]
    if not is_gradient:
        return _laid_out_like(getattr(torch.ops.aten, name).default(x, size, *flags), x)
    gradient = getattr(torch.ops.aten, f"{name}_backward").default
    return _laid_out_like(gradient(x, x.shape[2:], [*x.shape[:2], *size], *flags), x)


def _laid_out_like(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return y.contiguous(memory_format=suggest_memory_format(x))


def _described(x: torch.Tensor, size: Sequence[int], *_: object) -> torch.Tensor:
    layout = suggest_memory_format(x)
    return torch.empty([*x.shape[:2], *size], dtype=x.dtype, device=x.device, memory_format=layout)


def _remember(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.size, ctx.settings = inputs[0].shape[2:], inputs[2:]


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    *settings, is_gradient, is_ambiguous = ctx.settings
    return _operator(gradient, ctx.size, *settings, not is_gradient, is_ambiguous), *[None] * 6


_operator = torch.library.custom_op("fusewright::resize", _resize, mutates_args=())
_operator.register_fake(_described)
_operator.register_autograd(_differentiate, setup_context=_remember)


def _by_size(name: str, x: torch.Tensor, size: Sequence[int], *rest: Any) -> Any:
    align_corners, *given = rest if name in LINEAR + CUBIC else (False, *rest)
    scales = [float(scale or 0) for scale in given] + [0.0] * (len(size) - len(given))
    # Some of eager's kernels ignore a scale that leaves a length unchanged or exactly doubled,
    # and others do not. Which of them runs depends on the device, the layout and the size.
    is_ambiguous = any(
        scale > 0 and factor < scale < factor + 1 and bool(new == factor * old)
        for old, new, scale in zip(x.shape[2:], size, scales, strict=True)
        for factor in (1, 2)
    )
    # On so long an axis, they also round a position in float32 differently.
    is_ambiguous |= any(guard_or_false(n > _LONGEST) for n in (*x.shape[2:], *size))
    return _operator(x, size, name, align_corners, scales, False, is_ambiguous)


def _by_size_or_scales(name: str, x: torch.Tensor, size: Any, *rest: Any) -> Any:
    *flags, scales = rest
    size = upsample_compute_output_size(x.shape, size, scales)
    for axis, scale in enumerate(scales or ()):
        # Such a product is exact, and as a quotient of integers it can serve as a size.
        if isinstance(scale, float) and scale * _FINEST_SCALE % 1 == 0:
            times, parts = scale.as_integer_ratio()
            size[axis] = x.shape[2 + axis] * times // parts
    return _by_size(name, x, size, *flags, *scales or ())


def resizing_rules() -> dict[Any, Callable[..., Any]]:
    """For each of PyTorch's resizing operators, a decomposition into ours."""
    rules: dict[Any, Callable[..., Any]] = {}
    for name in NEAREST + NEAREST_EXACT + LINEAR + CUBIC:
        packet = getattr(torch.ops.aten, name)
        rules[packet.default] = partial(_by_size, name)
        rules[packet.vec] = partial(_by_size_or_scales, name)
    return rules


@contextmanager
def resizing_kept_whole() -> Iterator[None]:
    """Only tracing looks at these tables, and Dynamo lets one thread trace at a time."""
    saved = []
    for overload, rule in resizing_rules().items():
        saved.append((overload, overload.py_kernels))
        overload.py_kernels = overload.py_kernels | dict.fromkeys(_KEYS, rule)
        overload._dispatch_cache.clear()
    try:
        yield
    finally:
        for overload, kernels in saved:
            overload.py_kernels = kernels
            overload._dispatch_cache.clear()
