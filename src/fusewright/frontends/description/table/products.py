"""Matrix products, with their blocked and packed operands."""

from __future__ import annotations

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.description.layouts import from_fractal
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.frontends.description.schema import capacity
from fusewright.frontends.description.table.movement import (
    fractal_as_declared,
    without_padding,
)
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, cast
from fusewright.graph.views import concatenate, narrow
from fusewright.operators.products import matmul
from fusewright.operators.shapes import merge_axes, move_axis, pad_axis, split_axis

_PANEL_WIDTHS = {"sse": 12, "neon": 12, "avx": 24, "avx2": 24, "avx512": 48}


@operator(
    "MatMul BatchMatMul",
    "a b bias?",
    "a @ b + bias; `transpose_a`, `transpose_b`, `pack_b`; either side may be FRACTAL_NZ",
)
def multiply(op: Operation, a: Node, b: Node, bias: Node | None = None) -> Node:
    if min(a.rank, b.rank) < 2:
        raise GraphError(f"needs matrices, not {a} and {b}")
    dtype = max(a.dtype, b.dtype, op.dtype, key=capacity).widened
    a, a_block = _matrices(op, cast(a, dtype), 0, "left_format", "transpose_a", "transpose_x1")
    stored = cast(b, dtype)
    b, b_block = _matrices(op, stored, 1, "right_format", "transpose_b", "transpose_x2")
    if a_block and not b_block:
        a = _without_last_block(op, a, -1, b.shape[-2], a_block[1])
    elif b_block and not a_block:
        b = _without_last_block(op, b, -2, a.shape[-1], b_block[0])
    message = f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied"
    a = op.sizes.conform_axis(a, -1, b.shape[-2], message)
    parts = _panels(op, stored, *b.shape[-2:]) if op.flag("pack_b") else [b]
    product = concatenate([_product(op, a, part) for part in parts], -1)
    is_blocked = bool(a_block or b_block)
    gives_fractal = len(op.result.shape) == product.rank + 2 and (
        is_blocked or op.result.is_fractal
    )
    if is_blocked and not gives_fractal:
        product = without_padding(op, product)
    if bias is not None:
        if b_block and bias.rank == 1 and bias.shape != (1,):
            bias = pad_axis(bias, 0, 0, _padding(op, bias.shape[0], product.shape[-1], b_block[1]))
        product = product + op.sizes.stretch(cast(bias, dtype), product.shape)
    return fractal_as_declared(op, product) if gives_fractal else product


def _product(op: Operation, a: Node, b: Node) -> Node:
    if min(a.rank, b.rank) > 2:
        a, b = op.sizes.broadcast([a, b], kept=2)
    return matmul(a, b)


def _matrices(
    op: Operation, x: Node, position: int, layout: str, *flips: str
) -> tuple[Node, tuple[Size, ...]]:
    """An operand as plain matrices after any transpose, and its block's shape if it had one."""
    block: tuple[Size, ...] = ()
    if op.tensors[position].is_fractal or (
        op.setting(layout, str, "") == "FRACTAL_NZ" and x.rank > 3
    ):
        x, block = from_fractal(x), x.shape[-2:]
    if op.setting(flips[0], bool, op.flag(flips[1])):
        return move_axis(x, -1, -2), block[::-1]
    return x, block


def _padding(op: Operation, size: Size, padded: Size, block: Size) -> Size:
    for slack in (padded - size, size + block - 1 - padded):
        op.sizes.require(slack, f"a dimension of {size} does not fit blocks that hold {padded}")
    return padded - size


def _without_last_block(op: Operation, x: Node, axis: int, size: Size, block: Size) -> Node:
    """Drops the padding of a blocked operand that meets a plain one."""
    _padding(op, size, x.shape[axis], block)
    return narrow(x, axis, 0, size)


def _panels(op: Operation, stored: Node, depth: Size, columns: Size) -> list[Node]:
    """The matrices of a `pack_b` buffer: the whole panels side by side, and the narrower last."""
    feature = (op.document.target_info and op.document.target_info.feature) or "avx"
    if feature not in _PANEL_WIDTHS or op.tensors[1].is_fractal:
        raise UnsupportedError(f"pack_b needs a plain operand and one of {list(_PANEL_WIDTHS)}")
    width = _PANEL_WIDTHS[feature]
    count, rest = columns // width, columns % width
    flat = merge_axes(stored, -2)
    end = count * depth * width
    whole = split_axis(narrow(flat, -1, 0, end), -1, (count, depth, width))
    last = split_axis(narrow(flat, -1, end, depth * rest), -1, (depth, rest))
    return [merge_axes(move_axis(whole, -3, -2), -2), last]
