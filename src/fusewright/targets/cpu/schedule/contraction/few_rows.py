"""Gives a contraction a second form, for launches that turn out to have only a few rows.

Packing the other operand pays only if many rows use it. A branch on their number picks the form.
"""

from __future__ import annotations

from collections.abc import Collection

from fusewright.graph.index import Axis, at_most, estimate, minimum
from fusewright.kernel.axes import swap_in, with_axes
from fusewright.kernel.ir import Buffer, IfStep, Kernel, Program
from fusewright.llvm.processor import Processor
from fusewright.targets.cpu.schedule.contraction.product import FEW_ROWS, Product


def choice_by_rows(
    kernel: Kernel, processor: Processor, constants: Collection[Buffer]
) -> IfStep | None:
    rows = _uncertain_rows(Product(kernel, processor, constants))
    if rows is None:
        return None
    short = Axis(max(axis.number for axis in kernel.axes) + 1, minimum(rows.extent, FEW_ROWS))
    few = with_axes(kernel, swap_in(kernel.outer, rows, [short]), kernel.inner, {rows: short})
    bodies = tuple(Program(kernel.reads, kernel.writes, (form,)) for form in (kernel, few))
    return IfStep(bodies, kernel.reads, kernel.writes, (), kernel.origins, rows.extent - FEW_ROWS)


def _uncertain_rows(product: Product) -> Axis | None:
    """An operand's only own axis, if it may be long or very short, and the other is large."""
    for own, other in zip(product.own, reversed(product.operands), strict=True):
        is_costly = (
            not other.is_constant and other.elements * product.itemsize > product.processor.l1
        )
        if len(own) == 1 and is_costly and not product.kernel.limits:
            (axis,) = own
            may_be_few = not at_most(2, axis.extent) or estimate(axis.extent) <= FEW_ROWS
            if product.extents[axis] > FEW_ROWS and may_be_few:
                return axis
    return None
