"""Hands plain matrix products to the vendor's library, which the caller's arrays bring along."""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.index import Axis, Index, at_most, flatten, stride, substitute, volume
from fusewright.kernel.axes import merge_contiguous
from fusewright.kernel.ir import Buffer, Kernel, Load, Op, Store, Total, Value, Values
from fusewright.targets.cuda.schedule.model import LibraryProduct, Matrices


def library_product(kernel: Kernel, total: Total) -> tuple[LibraryProduct, list[Kernel]] | None:
    """The product of a kernel over (batch, rows, columns), and its epilogue if it has one.

    Only floats that lie in memory as strided matrices qualify. The library rounds a product of
    halves, so the kernel must do that too.
    """
    batch, rows, columns, inner = kernel.axes
    sides = sorted(total.operands, key=lambda operand: rows not in operand.axes)
    left = _operand(sides[0], (batch, rows, inner))
    right = _operand(sides[1], (batch, inner, columns))
    if not left or not right or not total.dtype.is_float:
        return None
    dtype, result = left.buffer.dtype, _only_use(kernel, total, left.buffer)
    if right.buffer.dtype is not dtype or result is None:
        return None
    store, *others = kernel.stores
    if not others and store.value is result and store.buffer not in kernel.reads:
        direct = _matrices(store.buffer, store.offset, kernel.outer)
        if direct:
            return LibraryProduct(kernel, left, right, direct), []
    shape = [axis.extent for axis in kernel.outer]
    buffer, offset = Buffer("product", dtype, volume(shape)), flatten(kernel.outer, shape)
    whole = Matrices(buffer, 0, tuple(shape), (shape[1] * shape[2], shape[2], 1))
    values = Values()
    loaded = {result: values.load(buffer, offset)}
    stores = values.copy(kernel.stores, {}, kernel.inner, loaded.get)
    epilogue = merge_contiguous(replace(kernel, inner=(), stores=tuple(stores)))
    product = replace(kernel, stores=(Store(buffer, offset, result),))
    return LibraryProduct(product, left, right, whole), [epilogue]


def _only_use(kernel: Kernel, total: Total, operand: Buffer) -> Value | None:
    """The product in the operands' type, if nothing needs it more exactly."""
    if operand.dtype is total.dtype:
        return total
    parts: list[Value | Store] = [*kernel.values, *kernel.stores]
    users = [part for part in parts if total in part.operands]
    match users:
        case [Op(primitive="cast") as rounded] if rounded.dtype is operand.dtype:
            return rounded
    return None


def _operand(value: Value, axes: tuple[Axis, ...]) -> Matrices | None:
    if isinstance(value, Op) and value.primitive == "cast" and value.operands[0].dtype.is_half:
        (value,) = value.operands
    if not isinstance(value, Load) or value.guarded or value.shift:
        return None
    return _matrices(value.buffer, value.offset, axes)


def _matrices(buffer: Buffer, offset: Index, axes: tuple[Axis, ...]) -> Matrices | None:
    steps = [step for a in axes if (step := stride(offset, a)) is not None and at_most(0, step)]
    if len(steps) < len(axes):
        return None
    start = substitute(offset, dict.fromkeys(axes, 0))
    return Matrices(buffer, start, tuple(axis.extent for axis in axes), tuple(steps))
