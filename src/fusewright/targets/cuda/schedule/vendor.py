"""Hands plain matrix products to the vendor's library, which the caller's arrays bring along."""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.dtypes import DType
from fusewright.graph.index import flatten
from fusewright.kernel.ir import Kernel, Op, Store, Value
from fusewright.schedule.matrices import Product, loaded
from fusewright.targets.cuda.schedule.model import LibraryProduct


def library_product(product: Product) -> tuple[LibraryProduct, list[Kernel]] | None:
    """The product, and its epilogue if it has one.

    Only floats that lie in memory as strided matrices qualify. The library rounds a product of
    halves, so the kernel must do that too.
    """
    kernel = product.kernel
    left = loaded(_unwidened(product.left), product.left_groups)
    right = loaded(_unwidened(product.right), product.right_groups)
    if not left or not right or not product.total.dtype.is_float:
        return None
    result = _only_use(product, left.buffer.dtype)
    if right.buffer.dtype is not left.buffer.dtype or result is None:
        return None
    if direct := product.stored(result):
        return LibraryProduct(kernel, left, right, direct), []
    scratch, epilogue = product.through_scratch(result)
    axes = [axis for group in product.result_groups for axis in group]
    store = Store(scratch.buffer, flatten(axes, [axis.extent for axis in axes]), result)
    return LibraryProduct(replace(kernel, stores=(store,)), left, right, scratch), [epilogue]


def _only_use(product: Product, dtype: DType) -> Value | None:
    """The product in the operands' type, if nothing needs it more exactly."""
    kernel, total = product.kernel, product.total
    if dtype is total.dtype:
        return total
    parts: list[Value | Store] = [*kernel.values, *kernel.stores]
    match [part for part in parts if total in part.operands]:
        case [Op(primitive="cast") as rounded] if rounded.dtype is dtype:
            return rounded
    return None


def _unwidened(value: Value) -> Value:
    is_cast = isinstance(value, Op) and value.primitive == "cast"
    return value.operands[0] if is_cast and value.operands[0].dtype.is_half else value
