"""Gives a contraction a second form, for launches that turn out to have only a few rows.

Packing the other operand pays only if many rows use it. Both forms are steps of the program, and
each has a further outer axis: of extent 1 where it applies, and 0 where the other does.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from fusewright.graph.index import Axis, at_most, maximum, minimum
from fusewright.kernel.axes import swap_in, with_axes
from fusewright.kernel.ir import Buffer, Kernel
from fusewright.llvm.processor import Processor
from fusewright.targets.cpu.schedule.contraction.product import FEW_ROWS, Product


def forms(kernel: Kernel, processor: Processor, constants: Collection[Buffer]) -> list[Kernel]:
    rows = _uncertain_rows(Product(kernel, processor, constants))
    if rows is None:
        return [kernel]
    number = max(axis.number for axis in kernel.axes) + 1
    short = Axis(number, minimum(rows.extent, FEW_ROWS))
    few = with_axes(kernel, swap_in(kernel.outer, rows, [short]), kernel.inner, {rows: short})
    are_many = minimum(1, maximum(0, rows.extent - FEW_ROWS))
    return [
        replace(form, outer=(Axis(number + 1, applies), *form.outer))
        for form, applies in ((few, 1 - are_many), (kernel, are_many))
    ]


def _uncertain_rows(product: Product) -> Axis | None:
    """An operand's only own axis, if it is likely long but may be 1, and the other is large."""
    for own, other in zip(product.own, reversed(product.operands), strict=True):
        is_costly = (
            not other.is_constant and other.elements * product.itemsize > product.processor.l1
        )
        if len(own) == 1 and is_costly and not product.kernel.limits:
            (axis,) = own
            if product.extents[axis] > FEW_ROWS and not at_most(2, axis.extent):
                return axis
    return None
