"""Schedules kernels without reductions: elementwise code and transpositions."""

from __future__ import annotations

from fusewright.graph.index import Axis, Index, Size, axes_of, estimate, exact_quotient
from fusewright.kernel.axes import footprint, with_axes
from fusewright.kernel.ir import Kernel, Load, Store, cost
from fusewright.schedule.matrices import slowest_first
from fusewright.schedule.tiling import contiguous_axes, fastest_first, memory_order
from fusewright.targets.cuda.schedule.axes import (
    heavy,
    joined,
    vector_lanes,
    widest_lanes,
)
from fusewright.targets.cuda.schedule.model import (
    SHARED_BYTES,
    WARP,
    WAVES,
    Budget,
    Layout,
    Loop,
    Schedule,
    power_above,
    power_below,
)

# A multiprocessor needs about 32 kB of loads in flight to keep memory busy. This is each thread's
# share of that when registers leave room for only a quarter of the threads.
_BYTES_IN_FLIGHT = 64
_MOST_UNROLLED = 8  # groups; each keeps an address and a mask in registers
_UNROLLED_COST = 512  # instructions for all of a thread's points; more only slows the compiler
_TAIL_FROM = 1 << 14  # points; below this a second body is not worth compiling
_LONGEST_SIDE = 64  # of a transposed tile; its rows then fill whole cache lines of halves too


def body_cost(kernel: Kernel) -> int:
    return max(1, sum(cost(value) for value in kernel.values if value.axes))


def unrolling(kernel: Kernel, axis: Axis, lanes: int) -> int:
    """How many groups a thread takes at once, to have enough loads in flight."""
    loaded = sum(load.buffer.dtype.itemsize for load in heavy(kernel.loads, axis))
    wanted = _BYTES_IN_FLIGHT // (lanes * max(2, loaded))
    return power_below(min(wanted, _MOST_UNROLLED, _UNROLLED_COST // (lanes * body_cost(kernel))))


def _most_points(kernel: Kernel, budget: Budget) -> int:
    """For each thread, if every multiprocessor is still to get several blocks."""
    return estimate(kernel.points) // (budget.threads * budget.gpu.multiprocessors * WAVES)


def schedule_map(kernel: Kernel, budget: Budget) -> list[Schedule]:
    """The schedules cover different points, and can run together."""
    if transposed := _transposition(kernel, budget):
        return [transposed]
    flat = joined(kernel, [slowest_first(kernel.outer, fastest_first(kernel))])
    (axis,) = flat.outer
    lanes = widest_lanes(heavy(flat.accesses, axis))
    is_short = isinstance(axis.extent, int) and axis.extent < _TAIL_FROM
    if is_short or exact_quotient(axis.extent, lanes) is not None:
        return [_linear(flat, budget)]
    whole = axis.extent // lanes * lanes
    body = _linear(_stretch(flat, 0, whole), budget)
    if body.layout[0].lanes == 1:
        return [_linear(flat, budget)]
    tail = _stretch(flat, whole, axis.extent % lanes)
    return [body, Schedule(tail, (Loop(tail.outer[0], budget.threads),))]


def _stretch(kernel: Kernel, start: Index, length: Size) -> Kernel:
    axis = Axis(0, length)
    return with_axes(kernel, [axis], [], {kernel.outer[0]: axis + start})


def _linear(kernel: Kernel, budget: Budget) -> Schedule:
    (axis,) = kernel.outer
    lanes = vector_lanes(kernel.accesses, axis)
    unroll = power_below(min(unrolling(kernel, axis, lanes), _most_points(kernel, budget) // lanes))
    return Schedule(kernel, (Loop(axis, budget.threads, lanes, unroll),))


def _transposition(kernel: Kernel, budget: Budget) -> Schedule | None:
    """A tile over two runs of axes, if heavy accesses are contiguous along different ones."""
    largest = max(map(footprint, kernel.accesses))
    runs = {
        k: run
        for k, access in enumerate(kernel.accesses)
        if not access.shift
        and 8 * footprint(access) >= largest
        and (run := contiguous_axes(access))
    }
    if not runs or budget.threads < WARP:
        return None
    first = runs[max(runs, key=lambda k: footprint(kernel.accesses[k]))]
    others = [
        k
        for k, run in runs.items()
        if run[0] != first[0] and first[0] in axes_of(kernel.accesses[k].offset)
    ]
    if not others:
        return None
    second = runs[others[0]]
    along = _side(first, second[:1])
    across = _side(second, along)
    rest = [a for a in memory_order(kernel.stores[0]) if a not in (*along, *across)]
    rest += [a for a in kernel.outer if a not in (*along, *across, *rest)]
    flat = joined(kernel, [rest[::-1], across[::-1], along[::-1]])
    if len(flat.accesses) != len(kernel.accesses):  # two loads have turned out to be one
        return None
    crossing = [flat.accesses[k] for k in others if runs[k][0] == second[0]]
    return _tiled(flat, crossing, budget)


def _side(run: list[Axis], taken: list[Axis]) -> list[Axis]:
    return run[: next((k for k, axis in enumerate(run) if axis in taken), len(run))]


def _tiled(kernel: Kernel, crossing: list[Load | Store], budget: Budget) -> Schedule:
    batch, across, along = kernel.outer
    direct = [access for access in kernel.accesses if access not in crossing]
    itemsize = max(4, *(access.buffer.dtype.itemsize for access in crossing))
    # Padding may double a tile that is two points wide.
    room = SHARED_BYTES // 2 // itemsize // budget.threads
    wanted = 16 if _most_points(kernel, budget) >= 16 else 4
    each = power_below(min(wanted, room // len(crossing), _UNROLLED_COST // body_cost(kernel)))
    area = each * budget.threads
    short, long = sorted((across, along), key=lambda axis: estimate(axis.extent))
    side = min(power_above(estimate(short.extent)), _LONGEST_SIDE, power_below(int(area**0.5)))
    tiles = {short: side, long: area // side}

    def layout(fast: Axis, slow: Axis, accesses: list[Load | Store]) -> Layout:
        lanes = vector_lanes(accesses, fast, min(each, tiles[fast]))
        return (*tile_layout(fast, slow, tiles, lanes, budget.threads), Loop(batch))

    main, crossed = layout(along, across, direct), layout(across, along, crossing)
    return Schedule(kernel, main, crossed, tuple(crossing[: max(1, room // each)]))


def tile_layout(fast: Axis, slow: Axis, tiles: dict[Axis, int], lanes: int, threads: int) -> Layout:
    """Shares out a tile of at least `lanes * threads` points, with neighbours along `fast`."""
    groups = tiles[fast] // lanes
    near = min(groups, threads)
    far = threads // near
    return Loop(fast, near, lanes, groups // near), Loop(slow, far, 1, tiles[slow] // far)
