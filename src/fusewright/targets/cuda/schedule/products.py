"""Schedules contractions as tiled matrix products. A convolution is one too, over joined axes."""

from __future__ import annotations

from fusewright.graph.index import Axis, estimate, volume
from fusewright.kernel.ir import Kernel, Load, Total, Value, cost
from fusewright.kernel.sweeps import needed
from fusewright.schedule.split import split_totals
from fusewright.schedule.tiling import memory_order, tile_count
from fusewright.targets.cuda.schedule.axes import joined, slowest_first, vector_lanes
from fusewright.targets.cuda.schedule.halves import as_halves
from fusewright.targets.cuda.schedule.maps import tile_layout
from fusewright.targets.cuda.schedule.model import Budget, Factor, LibraryProduct, ProductSchedule
from fusewright.targets.cuda.schedule.reductions import chunk_size
from fusewright.targets.cuda.schedule.vendor import library_product

THREADS = 256
_SMALL_TILE, _LARGE_TILE = 64, 128
_LEAST_SIDE = 12  # with fewer rows or columns, memory is the limit and a reduction does as well
_LARGE_TILE_COST = 60  # of the epilogue, or of a factor, for each point
_DEPTH, _TENSOR_DEPTH = 16, 32  # 64 bytes of float32 and of halves
_TENSOR_CORES_FROM = 80
_LEAST_CHUNK_STEPS = 8  # shorter chunks would not pay for writing their partial sums
_MOST_STEPS = 1024  # tiles whose sums one thread adds in a row; rounding errors grow with them


def schedule_product(
    kernel: Kernel, budget: Budget
) -> tuple[ProductSchedule | LibraryProduct, list[Kernel]] | None:
    """The product, and any kernels that must follow it."""
    if not kernel.is_contraction or budget.threads != THREADS:
        return None
    total = _product(kernel)
    first, second = (operand.axes.intersection(kernel.outer) for operand in total.operands)
    written = [*memory_order(kernel.stores[0]), *reversed(kernel.outer)]
    order = list(dict.fromkeys(written))
    rows, columns = (slowest_first(axes, order) for axes in (first - second, second - first))
    sides = [estimate(volume(axis.extent for axis in side)) for side in (rows, columns)]
    if min(sides) < _LEAST_SIDE or total.dtype.itemsize < 4:
        return None
    if order.index(rows[-1]) < order.index(columns[-1]):
        rows, columns = columns, rows
    batch = [axis for axis in kernel.outer if axis not in (*rows, *columns)]
    walked = [axis for load in _loads(kernel, total.operands[0]) for axis in memory_order(load)]
    summed = slowest_first(kernel.inner, list(dict.fromkeys([*walked, *reversed(kernel.inner)])))
    # Which factors are contiguous along the sum is plainest before the axes are joined.
    is_deep = [_fastest(kernel, operand) in kernel.inner for operand in total.operands]
    flat = joined(kernel, [batch, rows, columns], summed)
    if budget.vendor_products and (found := library_product(flat, _product(flat))):
        return found
    schedule = _tiled(flat, is_deep, budget)

    (inner,), blocks = flat.inner, max(1, estimate(tile_count(schedule.tiles)))
    length = estimate(inner.extent)
    chunks = min(
        budget.gpu.multiprocessors // blocks, length // schedule.depth // _LEAST_CHUNK_STEPS
    )
    chunks = max(chunks, -(-length // (_MOST_STEPS * schedule.depth)))
    if chunks < 2:
        return schedule, []
    head, *rest = split_totals(flat, inner, chunk_size(inner.extent, schedule.depth, chunks))
    return _tiled(head, is_deep, budget, vector_lanes_of=schedule), rest


def _product(kernel: Kernel) -> Total:
    (total,) = (value for value in kernel.values if isinstance(value, Total))
    return total


def _loads(kernel: Kernel, value: Value) -> list[Load]:
    return [found for found in needed(kernel, [value]) if isinstance(found, Load)]


def _fastest(kernel: Kernel, value: Value) -> Axis | None:
    orders = sorted(map(memory_order, _loads(kernel, value)), key=len)
    return orders[-1][0] if orders and orders[-1] else None


def _tiled(
    kernel: Kernel,
    is_deep: list[bool],
    budget: Budget,
    vector_lanes_of: ProductSchedule | None = None,
) -> ProductSchedule:
    """A chunk of a sum has the vectors of the whole, since the last chunk ends where that does."""
    *_, rows, columns, inner = kernel.axes
    total = _product(kernel)
    halves = as_halves(total.operands) if budget.gpu.capability >= _TENSOR_CORES_FROM else None
    depth = _TENSOR_DEPTH if halves else _DEPTH
    outside = needed(kernel, [value for store in kernel.stores for value in store.operands])
    heaviest = max(sum(map(cost, part)) for part in (outside, needed(kernel, [*total.operands])))
    large = dict.fromkeys(kernel.outer, 1) | {rows: _LARGE_TILE, columns: _LARGE_TILE}
    is_large = (
        estimate(tile_count(large)) >= budget.gpu.multiprocessors
        and total.dtype.itemsize == 4
        and heaviest <= _LARGE_TILE_COST
    )
    factors = {}
    for operand, value, deep in zip(total.operands, halves or total.operands, is_deep, strict=True):
        axis = rows if rows in operand.axes else columns
        tile = _LARGE_TILE if is_large and estimate(axis.extent) > _SMALL_TILE else _SMALL_TILE
        most = tile * depth // THREADS
        if whole := vector_lanes_of:
            most = min(most, (whole.rows if axis == rows else whole.columns).layout[0].lanes)
        fast, slow = (inner, axis) if deep else (axis, inner)
        lanes = vector_lanes(_loads(kernel, operand), fast, most)
        layout = tile_layout(fast, slow, {axis: tile, inner: depth}, lanes, THREADS)
        factors[axis] = Factor(value, axis, tile, layout)
    return ProductSchedule(kernel, total, factors[rows], factors[columns], depth)
