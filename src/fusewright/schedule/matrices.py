"""Sees a contraction as a product of stacks of matrices, which is what matrix units take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Axis,
    Index,
    Shape,
    Size,
    at_most,
    bind,
    estimate,
    flatten,
    rejoin,
    stride,
    substitute,
    unflatten,
    volume,
)
from fusewright.kernel.axes import merge_contiguous
from fusewright.kernel.ir import Buffer, Kernel, Load, Total, Value, Values
from fusewright.kernel.sweeps import needed
from fusewright.schedule.tiling import memory_order

Group = tuple[Axis, ...]  # axes that count as one, slowest first

_LEAST_SIDE = 12  # with fewer rows or columns, memory is the limit and a reduction does as well


@dataclass(frozen=True)
class Matrices:
    """A stack of matrices in a buffer. `start` and `strides` count elements."""

    buffer: Buffer
    start: Size
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Product:
    """`total` is `left @ right`. The columns are the side that the kernel stores fastest."""

    kernel: Kernel
    total: Total
    left: Value
    right: Value
    batch: Group
    rows: Group
    columns: Group
    summed: Group

    @property
    def left_groups(self) -> tuple[Group, ...]:
        return self.batch, self.rows, self.summed

    @property
    def right_groups(self) -> tuple[Group, ...]:
        return self.batch, self.summed, self.columns

    @property
    def result_groups(self) -> tuple[Group, ...]:
        return self.batch, self.rows, self.columns

    def is_deep(self, factor: Value) -> bool:
        """Whether a factor is contiguous along the sum."""
        orders = sorted(map(memory_order, loads_behind(self.kernel, factor)), key=len)
        return bool(orders and orders[-1]) and orders[-1][0] in self.summed

    def stored(self, result: Value) -> Matrices | None:
        """Where the kernel stores this value, if it does nothing else."""
        store, *others = self.kernel.stores
        if others or store.value is not result or store.buffer in self.kernel.reads:
            return None
        return _strided(store.buffer, store.offset, self.result_groups)

    def through_scratch(self, result: Value) -> tuple[Matrices, Kernel]:
        """Scratch memory for the value, and a kernel that does the rest from there. That reads
        zeros if the sum has no terms, whatever the memory holds."""
        kernel, values = self.kernel, Values()
        matrices, offset = dense("product", result.dtype, self.result_groups)
        found, zero = values.load(matrices.buffer, offset), values.const(result.dtype, 0)
        if not at_most(1, length := extent(self.summed)):
            has_terms = values.op("lt", values.position(0), values.position(length))
            found = values.op("select", has_terms, found, zero)
        stores = values.copy(kernel.stores, {}, kernel.inner, {result: found}.get)
        return matrices, merge_contiguous(replace(kernel, inner=(), stores=tuple(stores)))


def as_product(kernel: Kernel) -> Product | None:
    """None unless the kernel is a contraction with enough rows and columns."""
    if not kernel.is_contraction:
        return None
    total = total_of(kernel)
    left, right = total.operands
    first, second = (operand.axes.intersection(kernel.outer) for operand in total.operands)
    order = list(dict.fromkeys([*memory_order(kernel.stores[0]), *reversed(kernel.outer)]))
    rows, columns = (slowest_first(axes, order) for axes in (first - second, second - first))
    if min(estimate(extent(side)) for side in (rows, columns)) < _LEAST_SIDE:
        return None
    walked = [axis for load in loads_behind(kernel, left) for axis in memory_order(load)]
    summed = slowest_first(kernel.inner, list(dict.fromkeys([*walked, *reversed(kernel.inner)])))
    if order.index(rows[-1]) < order.index(columns[-1]):
        rows, columns, left, right = columns, rows, right, left
    batch = tuple(axis for axis in kernel.outer if axis not in (*rows, *columns))
    return Product(kernel, total, left, right, batch, rows, columns, summed)


def total_of(contraction: Kernel) -> Total:
    (total,) = (value for value in contraction.values if isinstance(value, Total))
    return total


def loads_behind(kernel: Kernel, value: Value) -> list[Load]:
    return [found for found in needed(kernel, [value]) if isinstance(found, Load)]


def slowest_first(axes: Iterable[Axis], fastest: Sequence[Axis]) -> Group:
    chosen = set(axes)
    return tuple(axis for axis in reversed(fastest) if axis in chosen)


def extent(group: Iterable[Axis]) -> Size:
    return volume(axis.extent for axis in group)


def loaded(value: Value, groups: Sequence[Group]) -> Matrices | None:
    """The matrices that a value is, if it is a plain load with a stride for each group."""
    if not isinstance(value, Load) or value.guarded or value.shift:
        return None
    return _strided(value.buffer, value.offset, groups)


def dense(name: str, dtype: DType, groups: Sequence[Group]) -> tuple[Matrices, Index]:
    """New row-major matrices, and the offset in them of a point of the groups' axes."""
    shape, axes = tuple(map(extent, groups)), list(chain(*groups))
    strides = tuple(volume(shape[k + 1 :]) for k in range(len(shape)))
    matrices = Matrices(Buffer(name, dtype, volume(shape)), 0, shape, strides)
    return matrices, flatten(axes, [axis.extent for axis in axes])


def _strided(buffer: Buffer, offset: Index, groups: Sequence[Group]) -> Matrices | None:
    wholes = [Axis(number, extent(group)) for number, group in enumerate(groups)]
    parts: dict[Axis, Index] = {}
    for whole, group in zip(wholes, groups, strict=True):
        parts |= bind(group, unflatten(whole, [axis.extent for axis in group]))
    offset = rejoin(substitute(offset, parts))
    steps = [step for x in wholes if (step := stride(offset, x)) is not None and at_most(0, step)]
    if len(steps) < len(wholes):
        return None
    start = substitute(offset, dict.fromkeys(wholes, 0))
    return Matrices(buffer, start, tuple(whole.extent for whole in wholes), tuple(steps))
