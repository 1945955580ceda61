"""Estimates the cycles of a way to tile a contraction. Only the order of the estimates matters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from fusewright.kernel.ir import Kernel
from fusewright.llvm.processor import Processor
from fusewright.schedule.tiling import contiguous_axes, traffic
from fusewright.targets.cpu.schedule.contraction.cuts import Box
from fusewright.targets.cpu.schedule.contraction.operands import Operand
from fusewright.targets.cpu.schedule.contraction.product import (
    MOST_LOOSE_ROWS,
    Choice,
    Product,
    Reading,
)

# Each shape of tile is more code to compile, and many rows are many streams to fetch.
_SURCHARGE = 0.02
_THIN_ROWS = 2


def cycles(product: Product, choice: Choice) -> float:
    tile = choice.unrolled if choice.sums_lanes else choice.unrolled | choice.packed
    kernel, shapes = product.kernel, list(_shapes(product, tile))
    pairs = list(zip(product.operands, choice.readings, strict=True))
    loads = [_load(product, choice, *pair) for pair in pairs]
    tiles = sum(number * _tile(product, choice, counts, loads) for counts, number in shapes)
    tiles *= product.count([axis for axis in kernel.outer if axis not in tile])
    extra_rows = max(0, math.prod(choice.unrolled.values()) - MOST_LOOSE_ROWS)
    tiles *= 1 + (len(shapes) + extra_rows / 5) * _SURCHARGE
    stores = product.count(kernel.outer) / min(product.lanes, _stored_run(product, tile))
    stores *= _move(product.processor, is_transposed=product.stored[0] not in choice.packed)
    return tiles + stores + sum(_copy(product, choice, *pair) for pair in pairs)


def _stored_run(product: Product, tile: Box) -> int:
    """How many of a tile's results lie side by side."""
    run = 1
    for axis in contiguous_axes(product.kernel.stores[0]):
        run *= tile.get(axis, 1)
        if tile.get(axis) != axis.extent:
            break
    return run


def _shapes(product: Product, tile: Box) -> Iterator[tuple[Box, float]]:
    """The shapes that tiles come in, and how many have each."""
    lengths: list[list[tuple[int, float]]] = []
    for axis, count in tile.items():
        whole, rest = divmod(product.extents[axis], count)
        if not isinstance(axis.extent, int):
            # On average half of the last tile is idle, but the hinted size is as likely as any.
            average = max(1, whole + rest / count + (count - 1) / count / 2)
            is_hinted = product.is_likely_short(axis)
            lengths.append([(count, (average + whole + bool(rest)) / 2 if is_hinted else average)])
        else:
            lengths.append([(count, whole), (rest, 1)] if rest else [(count, whole)])
    for shape in itertools.product(*lengths):
        counts = {axis: count for axis, (count, _) in zip(tile, shape, strict=True)}
        yield counts, math.prod(number for _, number in shape)


def _tile(product: Product, choice: Choice, counts: Box, loads: list[float]) -> float:
    """All the steps of one tile."""
    inner, processor = product.kernel.inner, product.processor
    latency = (
        product.dot.instruction.latency_cycles if product.dot else processor.fma_latency_cycles
    )
    rows = {axis: counts[axis] for axis in choice.unrolled}
    vectors = -(-math.prod(counts.get(axis, 1) for axis in choice.packed) // product.lanes)
    sums, loading = math.prod(rows.values()) * vectors, 0.0
    for operand, price in zip(product.operands, loads, strict=True):
        axes = operand.value.axes
        needed: float = math.prod(count for axis, count in rows.items() if axis in axes)
        window = operand.window_at(choice.steps[-1])
        if choice.slides and window:
            needed = 1 + needed * min(1, window.step / product.extents[window.tap])
        loading += price * needed * (1 if axes.isdisjoint(choice.packed) else vectors)
    row = vectors * processor.vector_bytes
    is_near = row * math.prod(choice.chunk.values()) < processor.l1 // 2
    fetching = 0 if is_near or choice.sums_lanes else row / processor.l2_bytes_per_cycle
    step = max(sums * _multiply_add(product), loading, fetching, latency)
    step += loading / 8 + vectors / 10
    chunks = math.prod(-(-product.extents[a] // choice.chunk.get(a, 1)) for a in product.stepped)
    ending = sums * _move(processor, is_transposed=choice.sums_lanes) + processor.tile_cycles
    return product.tiles(choice, inner) * step + chunks * ending


def _multiply_add(product: Product) -> float:
    """Integers without a dot instruction need a slower multiplication, and an addition."""
    is_single = product.dot or product.total.dtype.is_float
    return (1 if is_single else 2) / product.processor.fmas_per_cycle


def least_cycles(product: Product) -> float:
    """No tile does better."""
    return product.count(product.kernel.axes) / product.lanes * _multiply_add(product)


def kernel_cycles(kernel: Kernel, processor: Processor) -> float:
    """Of an ordinary kernel that prepares an operand."""
    moved = traffic(kernel)
    each = processor.copy_cycles + _trip(processor, is_far=moved > processor.l2)
    return moved / 2 / processor.vector_bytes * each + processor.launch_cycles


def _move(processor: Processor, is_transposed: bool) -> float:
    return processor.transposition_cycles if is_transposed else processor.copy_cycles


def _trip(processor: Processor, is_far: bool) -> float:
    """For a register's worth to pass through the second cache, or through memory."""
    rate = processor.memory_bytes_per_cycle if is_far else processor.l2_bytes_per_cycle
    return processor.vector_bytes / rate


def _load(product: Product, choice: Choice, operand: Operand, reading: Reading) -> float:
    """One register, inside the steps. Elements that lie apart take more loads, and shuffles."""
    fastest, aligned = list(choice.packed)[-1], 1 / product.processor.loads_per_cycle
    straddling = 2 * aligned  # a register that may lie in two lines
    if reading is Reading.COPIED and product.stays_narrow(operand):
        return aligned + operand.computing_cycles
    if reading is not Reading.IN_PLACE:
        steps = [window.step for window in operand.windows if window.outer == fastest]
        return straddling * steps[0] ** 2 if steps else aligned
    if fastest not in operand.value.axes:
        return aligned + operand.computing_cycles
    distance = operand.strides.get(fastest, product.lanes)
    return straddling * min(distance**2, 2 * product.lanes) + operand.computing_cycles


def _copy(product: Product, choice: Choice, operand: Operand, reading: Reading) -> float:
    processor = product.processor
    if reading is Reading.IN_PLACE:
        return 0
    if reading is Reading.COPIED and operand.is_constant:
        # Memory sets the rate for a row or two, so a second copy of long rows would gain nothing.
        fastest = operand.order[0] if operand.order else None
        is_streamed = fastest in product.stepped and product.uses(operand) <= _THIN_ROWS
        return operand.elements / product.lanes * processor.copy_cycles * is_streamed
    along = [axis for axis in choice.packed if axis in operand.value.axes]
    across = choice.chunk if reading is Reading.PANELS else operand.order
    if not along or operand.strides.get(along[-1]) == 1 or product.stays_narrow(operand):
        each = processor.copy_cycles
    elif any(operand.strides.get(axis) == 1 for axis in across):
        each = processor.transposition_cycles
    else:
        each = processor.copy_cycles * product.lanes * len(operand.main_loads)
    each += operand.computing_cycles / 2
    registers = operand.elements / product.lanes
    is_far = operand.elements * product.itemsize > processor.l2 // 2
    trip = _trip(processor, is_far)
    if reading is Reading.PANELS:
        uses = product.uses(operand)
        waiting = max(0, trip - uses / 2) if is_far else 0  # what the steps do not hide
        return registers * (each + waiting) * -(-uses // processor.panel_rows)
    return registers * (each + trip) + processor.launch_cycles
