"""Chooses the register tile: which axes go across the lanes, and how many registers that takes."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile

from fusewright.graph.index import Axis, axes_of, estimate, stride, volume
from fusewright.kernel.axes import axes_of_access
from fusewright.kernel.ir import Kernel, Op, Position, Total, cost
from fusewright.llvm.processor import Processor
from fusewright.schedule.tiling import (
    contiguous_axes,
    fastest_first,
    leading_accesses,
    longest,
    memory_order,
    once_per_kernel,
    traffic,
    walks,
)
from fusewright.targets.cpu.schedule.scans import scans_in_lanes, scans_of
from fusewright.targets.cpu.schedule.search import mark_of
from fusewright.targets.cpu.schedule.streams import stream_axis

# Rows up to this long are reduced many to a register. Longer ones need too many shuffles.
_SHORT_ROW = 15
_FUNCTION = 10  # from this many instructions on, an operation is one long chain of them
_INTERLEAVED_CODE = 400  # instructions compiled
_LONGEST_BATCHED_ROW, _OPEN_BATCH = 512, 16
TRANSPOSED_ROWS = 16
_TAPS, _UNROLLED_TAPS = 8, 16  # of a small window: fewer than this in a row, and so many in a tile
_GATHERED_ROWS, _SHORTEST_GATHERED_ROW = 8, 3
_SELECTED_REGISTERS = 8
_SCALAR_ROW = 4
_WORTH_A_COPY = 1 << 14  # points, for a second copy of the body to be worth compiling


@dataclass
class RegisterTile:
    """`crossing` is the axis of a transposition: unrolled, and contiguous in other operands."""

    lanes: int = 1
    packed: tuple[Axis, ...] = ()
    counts: dict[Axis, int] = field(default_factory=dict)
    crossing: Axis | None = None
    innermost: Axis | None = None  # the loop to run fastest, whatever the heaviest operand wants
    by_row: bool = False
    rows_at_once: int = 1

    @property
    def registers(self) -> int:
        return -(-math.prod(self.counts.values()) // self.lanes)


@once_per_kernel
def body_cost(kernel: Kernel) -> int:
    """Instructions for each vector of points, leaving out what is computed once a row."""
    return sum(cost(value) for value in kernel.values if len(value.axes) == len(kernel.axes))


def choose_tile(
    kernel: Kernel, processor: Processor, cut: Collection[Axis] = (), repeats: int = 1
) -> RegisterTile:
    """Axes that a user has `cut` cannot lie whole in the lanes. A call runs it `repeats` times."""
    if scans_in_lanes(kernel):
        itemsize = max(x.dtype.itemsize for x in scans_of(kernel))
        lanes = processor.vector_bytes // itemsize
        return RegisterTile(lanes, kernel.inner, dict.fromkeys(kernel.inner, 2 * lanes))
    shifts = [store.shift.axes for store in kernel.stores if store.shift]
    # A scatter's tile goes to one place, so it may hold neither two indices nor one twice.
    barred = kernel.limiting.union(*shifts, kernel.serial if shifts else ())
    barred = barred.union(kernel.outer if mark_of(kernel) else ())
    unpackable = barred | set(kernel.inner if kernel.is_scan else ())
    free = [axis for axis in kernel.axes if axis not in unpackable]
    if not free:
        return RegisterTile()
    lanes = processor.vector_bytes // _widest(kernel)
    run = _run_along_lanes(kernel, free, lanes)
    if shifts and isinstance(row := run[0].extent, int) and len(run) == 1 and row < _SCALAR_ROW:
        # A masked load would wait for the store to a neighbouring row.
        return RegisterTile(counts={run[0]: row})
    is_plain = not (barred or cut or kernel.is_scan or kernel.serial or kernel.limits)
    if is_plain and (own := _windows(kernel, run, lanes) or _rows_of_a_gather(kernel, run, lanes)):
        return own
    others = filter(None, map(contiguous_axes, leading_accesses(kernel)))
    across = next((other for other in others if _crosses(kernel, other[0], run[0])), [])
    if across:
        lanes = min(lanes, 2 * TRANSPOSED_ROWS)
        if across[0] in run and estimate(across[0].extent) > lanes:
            run = run[: run.index(across[0])]
    elif not kernel.inner and not kernel.serial:
        lanes *= _interleaving(kernel, run[0], lanes, processor, repeats)
    # A transposition multiplies the registers by its rows, and a heavy body the code.
    is_heavy = body_cost(kernel) > processor.heavy_body
    budget = 3 if across and across[0] not in run else 4 if is_heavy else 9
    tile = _pack(kernel, _before_indices(kernel, run), lanes, budget, {*cut, *kernel.limits})
    taken = barred.union(tile.counts)
    if across := list(takewhile(lambda axis: axis not in taken, across)):
        _cross(kernel, tile, across)
    elif not kernel.is_scan and not shifts:
        _unroll(kernel, tile, processor)
    return tile


def _run_along_lanes(kernel: Kernel, free: list[Axis], lanes: int) -> list[Axis]:
    """Free axes, fastest first, along which the heaviest operand is contiguous, if any is."""
    leaders = walks(kernel) or leading_accesses(kernel)
    runs = [list(takewhile(free.__contains__, contiguous_axes(access))) for access in leaders]
    runs = [run for run in runs if run]
    if not kernel.inner:  # of a transposition's two sides, the one that fills registers
        runs.sort(
            key=lambda run: (-min(estimate(run[0].extent), lanes), -_broadcasts(kernel, run[0]))
        )
    run = runs[0] if runs else [_fallback_axis(kernel, free, lanes)]
    return _gathered_row(kernel, run[0], free, lanes) or run


def _gathered_row(kernel: Kernel, along: Axis, free: list[Axis], lanes: int) -> list[Axis]:
    """If lanes `along` an axis would gather an element from each of many rows, such a row's axis.

    Loading the rows whole and transposing the results is several times quicker.
    """
    gathers = [x for x in kernel.loads if x.shift and len(x.axes) == len(kernel.axes)]
    if not gathers or not all(x.shift and along in x.shift.axes for x in gathers):
        return []
    rows = contiguous_axes(gathers[0])[:1]
    is_whole = all(x.shift and x.shift.axes.isdisjoint(rows) for x in gathers)
    return [a for a in rows if is_whole and a in free and 2 * estimate(a.extent) > lanes]


def _before_indices(kernel: Kernel, run: list[Axis]) -> list[Axis]:
    """Short rows that are gathered are loaded one by one. Side by side, each element would be."""
    picking = {
        a for x in kernel.loads if x.shift and run[0] in axes_of(x.offset) for a in x.shift.axes
    }
    if run[0] in picking or estimate(run[0].extent) < _SHORTEST_GATHERED_ROW:
        return run
    return list(takewhile(lambda axis: axis not in picking, run))


def _windows(kernel: Kernel, run: list[Axis], lanes: int) -> RegisterTile | None:
    """For a reduction of small windows that overlap: a window in each lane, and its taps unrolled.

    Along the taps, which are all that is contiguous, most lanes would be empty.
    """
    length = volume(axis.extent for axis in run)
    if not (run[0] in kernel.inner and isinstance(length, int) and length < _TAPS):
        return None
    leaders = leading_accesses(kernel)
    steps = [
        (a, stride(x.offset, a))
        for x in leaders
        if run[0] in axes_of(x.offset)
        for a in kernel.outer
    ]
    near = [axis for axis, step in steps if isinstance(step, int) and 0 < step <= length]
    if not near or 2 * estimate((along := longest(near)).extent) < lanes:
        return None
    runs = (contiguous_axes(x) for x in leaders if x in kernel.stores)
    phases = [axis for own in runs if along in own for axis in own[: own.index(along)]]
    counts = {along: lanes}
    for axis in dict.fromkeys((*phases, *run, *reversed(kernel.inner))):
        if (
            isinstance(axis.extent, int)
            and math.prod(counts.values()) * axis.extent <= _UNROLLED_TAPS * lanes
        ):
            counts[axis] = axis.extent
    return RegisterTile(lanes, (along,), counts)


def _rows_of_a_gather(kernel: Kernel, run: list[Axis], lanes: int) -> RegisterTile | None:
    """Rows whose lanes are gathered at the same indices share the work on those."""
    along = run[0]
    gathers = [x for x in kernel.loads if x.shift and along in x.shift.axes]
    if not gathers or along not in kernel.outer or estimate(kernel.points) < _WORTH_A_COPY:
        return None
    indexed = frozenset().union(*(x.shift.axes for x in gathers if x.shift))
    if 2 * estimate(along.extent) < lanes or len(gathers) > 2 * _GATHERED_ROWS:
        return None
    # Short rows are loaded whole, and transposed into the lanes.
    for axis in contiguous_axes(gathers[0])[:1]:
        if axis not in indexed and 1 < estimate(axis.extent) <= _GATHERED_ROWS:
            return RegisterTile(lanes, (along,), {along: lanes, axis: estimate(axis.extent)})
    rows = [a for a in fastest_first(kernel) if a in kernel.outer and a not in indexed]
    if not rows or len(gathers) > _GATHERED_ROWS:
        return None
    count = min(max(_GATHERED_ROWS // 2, _GATHERED_ROWS // len(gathers)), estimate(rows[0].extent))
    return RegisterTile(lanes, (along,), {along: lanes, rows[0]: count}) if count > 1 else None


def _broadcasts(kernel: Kernel, axis: Axis) -> int:
    """How many broadcast operands run along an axis. In the lanes, each takes only one load."""
    return sum(
        stride(load.offset, axis) == 1 and len(load.axes) < len(kernel.axes)
        for load in kernel.loads
    )


def _cross(kernel: Kernel, tile: RegisterTile, run: list[Axis]) -> None:
    """Unrolls the other side's run of a transposition, until that fills registers too."""
    tile.crossing, rows = run[0], 1
    for axis in run:
        is_short = isinstance(axis.extent, int) and rows * axis.extent <= tile.lanes
        count = estimate(axis.extent) if is_short else min(tile.lanes, TRANSPOSED_ROWS) // rows
        if rows > 1 and (count < 2 or kernel.inner or kernel.serial):
            return
        tile.counts[axis], rows = count, rows * count
        if not is_short:
            return


def _widest(kernel: Kernel) -> int:
    """The element size that fixes the lanes. Indices and rare wide steps take two registers."""
    varying = [a for a in kernel.accesses if len(axes_of_access(a)) == len(kernel.axes)]
    sizes = [access.buffer.dtype.itemsize for access in varying or kernel.accesses]
    for value in kernel.values:
        if isinstance(value, Total):
            sizes.append(value.dtype.itemsize)
        elif value.axes and isinstance(value, Op | Position):
            sizes.append(min(4, value.dtype.itemsize))
    return max(sizes)


def has_function(kernel: Kernel) -> bool:
    """Whether one is computed at every point, and not just once a row."""
    return any(cost(x) >= _FUNCTION and len(x.axes) == len(kernel.axes) for x in kernel.values)


def is_long_running(kernel: Kernel, lanes: int, processor: Processor) -> bool:
    """Whether a gain of a tenth is worth more code to compile."""
    return estimate(kernel.points) * body_cost(kernel) // lanes >= processor.long_running


def waits_for_memory(kernel: Kernel, lanes: int, processor: Processor) -> bool:
    """Whether it outgrows the caches, and moving its data takes longer than its arithmetic."""
    memory_ns = traffic(kernel) / processor.memory_bytes_per_cycle / processor.cycles_per_ns
    computing_ns = (
        estimate(kernel.points) * body_cost(kernel) / lanes / processor.instructions_per_ns
    )
    return traffic(kernel) > processor.l3 and memory_ns > computing_ns


def _interleaving(
    kernel: Kernel, axis: Axis, lanes: int, processor: Processor, repeats: int
) -> int:
    """How many machine registers should act as one, so that long chains of instructions overlap.

    Each doubling gains about a tenth, and doubles the code to compile.
    """
    instructions, extent = body_cost(kernel), estimate(axis.extent)
    run = repeats * estimate(kernel.points) * instructions // lanes
    is_chained = has_function(kernel)
    if run < processor.long_running or not (is_chained or instructions > processor.heavy_body):
        return 1
    most = processor.registers // (4 if is_chained and run >= 5 * processor.long_running else 8)
    most = min(most, _INTERLEAVED_CODE // instructions)
    if waits_for_memory(kernel, lanes, processor):
        most = min(most, 2)
    fits = (n for n in (8, 4, 2) if extent % (n * lanes) == 0 or extent >= 16 * n * lanes)
    return next((n for n in fits if n <= most), 1)


def _fallback_axis(kernel: Kernel, free: list[Axis], lanes: int) -> Axis:
    """With nothing contiguous: the fastest axis that is long enough."""
    fastest = [axis for access in leading_accesses(kernel) for axis in memory_order(access)]
    candidates = [axis for axis in (*fastest, *reversed(free)) if axis in free]
    return max(candidates, key=lambda axis: min(estimate(axis.extent), lanes))


def _crosses(kernel: Kernel, axis: Axis, along: Axis) -> bool:
    """Whether some access is contiguous along `axis` and jumps along the lanes."""
    return axis != along and any(
        stride(access.offset, axis) in (1, -1) and along in axes_of(access.offset)
        for access in kernel.accesses
    )


def _pack(kernel: Kernel, run: list[Axis], lanes: int, budget: int, cut: set[Axis]) -> RegisterTile:
    """Takes short axes of a contiguous run whole, until `budget` registers are well filled."""
    counts: dict[Axis, int] = {}
    points = 1
    for axis in run[:-1]:
        if not isinstance(axis.extent, int) or axis in cut:
            break
        whole = points * axis.extent
        most = min(_SHORT_ROW, 2 * lanes) if axis in kernel.inner else 2 * lanes
        if whole > most or whole % lanes == 0:
            break
        counts[axis], points = axis.extent, whole
    last = run[len(counts)]
    if points == 1:
        count = lanes
    elif last in kernel.outer and not counts.keys().isdisjoint(kernel.inner):
        count = lanes  # so that the rows' totals fill a register
    else:
        fitting = range(1, budget * lanes // points + 1)
        # The fewest registers for each point; a partial register costs a mask too.
        count = min(
            fitting, key=lambda n: (-(-n * points // lanes) + (n * points % lanes > 0) / 2) / n
        )
    counts[last] = min(count, last.extent) if points > 1 and isinstance(last.extent, int) else count
    return RegisterTile(lanes, tuple(reversed(counts)), counts)


def _unroll(kernel: Kernel, tile: RegisterTile, processor: Processor) -> None:
    first, lanes, most = tile.packed[0], tile.lanes, processor.accumulators
    vectors = -(-estimate(first.extent) // lanes)
    if not isinstance(first.extent, int):  # the rows may be far longer than their hint
        vectors = max(vectors // 4, 2)
    is_heavy = body_cost(kernel) > processor.heavy_body
    totals = sum(isinstance(value, Total) for value in kernel.values)
    chains = 2 if is_heavy or totals * most > processor.registers // 2 else most
    streams = None if is_heavy else stream_axis(kernel, processor)
    if streams and streams not in tile.counts:
        tile.counts[streams] = estimate(streams.extent)
        chains = max(1, chains // tile.counts[streams])
    if not kernel.inner:
        _unroll_rows(kernel, tile, chains, processor)
        return
    if len(tile.packed) == 1:
        tile.counts[first] = lanes * max(1, min(chains, vectors))
    if tile.packed[-1] in kernel.outer:
        rows = longest(kernel.inner)
        if rows not in tile.counts and tile.registers < chains:
            tile.counts[rows] = max(1, min(chains // tile.registers, estimate(rows.extent)))
    elif (
        tile.packed == (first,)
        and totals
        and set(kernel.outer[-1:]) - kernel.limiting
        and not mark_of(kernel)
    ):
        row = volume(axis.extent for axis in kernel.inner)
        batch = min(lanes, estimate(kernel.outer[-1].extent))
        if isinstance(row, int):
            batch = min(batch, 2048 // max(1, row)) if row <= _LONGEST_BATCHED_ROW else 1
        else:  # the blocks hold fewer rows if they turn out to be long
            batch = min(batch, _OPEN_BATCH)
        if batch > 1:
            tile.counts[kernel.outer[-1]] = 1 << batch.bit_length() - 1
            tile.by_row, tile.innermost = True, kernel.outer[-1]
            tile.rows_at_once = _rows_at_once(kernel, tile, processor)


def _unroll_rows(kernel: Kernel, tile: RegisterTile, chains: int, processor: Processor) -> None:
    """Several rows of a tile share the accumulators of their columns, or a stencil's loads."""
    # From memory, long runs are fetched faster than pieces of several rows of many operands.
    is_cached = 2 * traffic(kernel) <= processor.l3
    if kernel.serial:
        runs = sum(axes_of(x.offset) == set(kernel.axes) for x in kernel.accesses)
        has_room = is_cached or runs * chains <= processor.prefetch_streams // 4
        if has_room and (rows := longest(kernel.serial)) not in tile.counts:
            tile.counts[rows] = min(chains, estimate(rows.extent))
        return
    if _unrolls_whole(kernel, tile, processor):
        tile.counts[tile.packed[0]] = estimate(tile.packed[0].extent)
    is_narrow = len(tile.packed) == 1 and 4 * tile.lanes <= processor.vector_bytes
    if is_cached and is_narrow and estimate(kernel.points) >= _WORTH_A_COPY:
        others = [axis for axis in fastest_first(kernel) if axis not in tile.counts]
        if others and others[0] not in kernel.limiting and _shares_loads(kernel, others[0]):
            tile.counts[others[0]] = 2


def _unrolls_whole(kernel: Kernel, tile: RegisterTile, processor: Processor) -> bool:
    """Whether a row is a few whole registers, and so light that a loop over them would show.

    In a short padded row, it is then known which piece each lane comes from.
    """
    along, *others = tile.packed
    if (
        others
        or len(kernel.outer) < 2
        or along in kernel.limits
        or not isinstance(along.extent, int)
    ):
        return False
    is_light = body_cost(kernel) <= processor.heavy_body and not has_function(kernel)
    registers, rest = divmod(along.extent, tile.lanes)
    is_few = 1 < registers <= processor.accumulators and not rest
    if any(isinstance(value, Position) and value.axes == {along} for value in kernel.values):
        is_few |= any(x.guarded for x in kernel.loads) and 0 < registers < _SELECTED_REGISTERS
    return is_light and is_few and estimate(kernel.points) >= _WORTH_A_COPY


def _shares_loads(kernel: Kernel, axis: Axis) -> bool:
    """Whether a third or more of the loads are repeated one step further along an axis."""
    loads = [load for load in kernel.loads if not load.guarded and not load.shift]
    offsets = {(load.buffer, load.offset) for load in loads}
    steps = ((load, stride(load.offset, axis)) for load in loads)
    shared = sum(bool(step and (x.buffer, x.offset + step) in offsets) for x, step in steps)
    return shared >= 2 and 3 * shared >= len(kernel.loads)


def short_row(kernel: Kernel, tile: RegisterTile, processor: Processor) -> int:
    """See `Schedule.short_row`. Over a few registers, entering the loops takes most of the time."""
    if not tile.by_row or len(kernel.inner) != 1 or kernel.limits or kernel.serial:
        return 0
    length = kernel.inner[0].extent
    registers = -(-estimate(length) // tile.lanes)
    is_open = not isinstance(length, int) and registers <= processor.accumulators
    is_worth_compiling = estimate(kernel.points) >= _WORTH_A_COPY
    return registers * tile.lanes if is_open and is_worth_compiling else 0


def _rows_at_once(kernel: Kernel, tile: RegisterTile, processor: Processor) -> int:
    """A function is one long chain of instructions, so a sweep should have several in flight."""
    rows = kernel.outer[-1]
    if (
        not has_function(kernel)
        or not is_long_running(kernel, tile.lanes, processor)
        or kernel.serial
    ):
        return 1
    if not isinstance(rows.extent, int) or rows in kernel.limits:
        return 1
    wanted = max(1, processor.accumulators * tile.lanes // tile.counts[tile.packed[0]])
    return math.gcd(1 << wanted.bit_length() - 1, tile.counts[rows], rows.extent)
