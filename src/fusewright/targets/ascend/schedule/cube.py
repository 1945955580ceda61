"""Schedules matrix products and convolutions for the cube unit.

The unit reads strided matrices from global memory and writes float32 sums there. Vector kernels
before and after it lay out any other factor, and do the epilogue.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, at_most, ceil_div, estimate
from fusewright.kernel.axes import merge_contiguous
from fusewright.kernel.ir import Invocation, Kernel, Step, Store, Value, Values
from fusewright.schedule.halves import as_halves
from fusewright.schedule.matrices import Group, Matrices, Product, as_product, dense, loaded
from fusewright.targets.ascend.schedule.capacity import round_up
from fusewright.targets.ascend.schedule.device import FRACTAL, Device

# Two tiles of float32 sums fill the 128 KiB of L0C, so one is written out while the next is summed.
_SIDES = (128, 64, 32)
_DEPTH_BYTES = 512  # two tiles of each factor then take half of the 512 KiB of L1


@dataclass(frozen=True)
class CubeProduct:
    """`result = left @ right`, in tiles of `rows` x `columns` x `depth`.

    Each factor is contiguous along its rows or its columns, and the result along its rows.
    """

    left: Matrices
    right: Matrices
    result: Matrices
    rows: int
    columns: int
    depth: int

    name: ClassVar[str] = "cube_product"

    @property
    def counts(self) -> tuple[Size, ...]:
        """Of the tiles along each dimension of the result."""
        batch, rows, columns = self.result.shape
        return batch, ceil_div(rows, self.rows), ceil_div(columns, self.columns)

    @property
    def tiles(self) -> Size:
        return self.counts[0] * self.counts[1] * self.counts[2]

    def __str__(self) -> str:
        return f"{self.tiles} tiles of {self.rows} x {self.columns} x {self.depth} on the cube unit"


def cube_steps(kernel: Kernel, device: Device) -> list[Step] | None:
    """The product among the kernels that surround it. None if the unit is of no use."""
    product = as_product(kernel)
    if not product or product.total.dtype is not DType.float32:
        return None
    steps: list[Step] = []
    factors = product.left, product.right
    first, second = as_halves(factors) or factors
    left = _factor(product, first, product.left_groups, product.is_deep(product.left), steps)
    right = _factor(
        product, second, product.right_groups, not product.is_deep(product.right), steps
    )
    result = product.stored(product.total)
    epilogue: list[Step] = []
    if not (result and _has_rows(result) and at_most(1, left.shape[2])):
        result, rest = product.through_scratch(product.total)
        epilogue.append(rest)
    reads = tuple(dict.fromkeys((left.buffer, right.buffer)))
    callee = _tiled(left, right, result, device)
    return [*steps, Invocation(callee, reads, (result.buffer,), kernel.origins), *epilogue]


def is_transposed(factor: Matrices) -> bool:
    return not _has_rows(factor)


def transposed(matrices: Matrices) -> Matrices:
    (batch, rows, columns), (far, down, along) = matrices.shape, matrices.strides
    return replace(matrices, shape=(batch, columns, rows), strides=(far, along, down))


def _has_rows(matrices: Matrices) -> bool:
    """Whether its rows are contiguous and do not overlap."""
    return matrices.strides[2] == 1 and at_most(matrices.shape[2], matrices.strides[1])


def _factor(
    product: Product, value: Value, groups: tuple[Group, ...], by_rows: bool, steps: list[Step]
) -> Matrices:
    """Where the unit finds the factor. If it cannot, a step that writes it out is added."""
    found = loaded(value, groups)
    if found and (_has_rows(found) or _has_rows(transposed(found))):
        return found
    groups = groups if by_rows else (groups[0], groups[2], groups[1])
    matrices, offset = dense("factor", value.dtype, groups)
    axes = tuple(axis for group in groups for axis in group)
    stores = Values().copy([Store(matrices.buffer, offset, value)], {}, ())
    steps.append(merge_contiguous(Kernel(axes, (), tuple(stores), {}, product.kernel.origins)))
    return matrices if by_rows else transposed(matrices)


def _tiled(left: Matrices, right: Matrices, result: Matrices, device: Device) -> CubeProduct:
    """The largest tiles that still give each core one."""

    def fitted(size: Size, most: int) -> int:
        return min(most, round_up(size, FRACTAL)) if isinstance(size, int) else most

    _, rows, columns = result.shape
    depth = fitted(left.shape[2], _DEPTH_BYTES // left.buffer.dtype.itemsize)
    choices = [
        CubeProduct(left, right, result, fitted(rows, side), fitted(columns, side), depth)
        for side in _SIDES
    ]
    return next((x for x in choices if estimate(x.tiles) >= device.cube_cores), choices[-1])
