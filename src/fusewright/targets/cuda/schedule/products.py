"""Schedules contractions as tiled matrix products. A convolution is one too, over joined axes."""

from __future__ import annotations

from fusewright.graph.index import estimate
from fusewright.kernel.ir import Kernel, cost
from fusewright.kernel.sweeps import needed
from fusewright.schedule.halves import as_halves
from fusewright.schedule.matrices import as_product, loads_behind, total_of
from fusewright.schedule.split import split_totals
from fusewright.schedule.tiling import tile_count
from fusewright.targets.cuda.schedule.axes import joined, vector_lanes
from fusewright.targets.cuda.schedule.maps import tile_layout
from fusewright.targets.cuda.schedule.model import Budget, Factor, LibraryProduct, ProductSchedule
from fusewright.targets.cuda.schedule.reductions import chunk_size
from fusewright.targets.cuda.schedule.vendor import library_product

THREADS = 256
_SMALL_TILE, _LARGE_TILE = 64, 128
_LARGE_TILE_COST = 60  # of the epilogue, or of a factor, for each point
_DEPTH, _TENSOR_DEPTH = 16, 32  # 64 bytes of float32 and of halves
_TENSOR_CORES_FROM = 80
_LEAST_CHUNK_STEPS = 8  # shorter chunks would not pay for writing their partial sums
_MOST_STEPS = 1024  # tiles whose sums one thread adds in a row; rounding errors grow with them


def schedule_product(
    kernel: Kernel, budget: Budget
) -> tuple[ProductSchedule | LibraryProduct, list[Kernel]] | None:
    """The product, and any kernels that must follow it."""
    product = as_product(kernel) if budget.threads == THREADS else None
    if not product or product.total.dtype.itemsize < 4:
        return None
    if budget.vendor_products and (found := library_product(product)):
        return found
    # Which factors are contiguous along the sum is plainest before the axes are joined.
    is_deep = list(map(product.is_deep, product.total.operands))
    flat = joined(kernel, product.result_groups, product.summed)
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


def _tiled(
    kernel: Kernel,
    is_deep: list[bool],
    budget: Budget,
    vector_lanes_of: ProductSchedule | None = None,
) -> ProductSchedule:
    """A chunk of a sum has the vectors of the whole, since the last chunk ends where that does."""
    *_, rows, columns, inner = kernel.axes
    total = total_of(kernel)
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
        lanes = vector_lanes(loads_behind(kernel, operand), fast, most)
        layout = tile_layout(fast, slow, {axis: tile, inner: depth}, lanes, THREADS)
        factors[axis] = Factor(value, axis, tile, layout)
    return ProductSchedule(kernel, total, factors[rows], factors[columns], depth)
