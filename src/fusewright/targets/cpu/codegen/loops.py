"""Emits a schedule's loops: over blocks, and over the tiles of a block, tails included."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright.graph.index import Axis, Index, at_most, ceil_div, minimum, unflatten, volume
from fusewright.kernel.ir import Value
from fusewright.llvm.builder import Reg
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.values import compute_ready
from fusewright.targets.cpu.schedule.model import Loop, Tail

# Block counters are axes too, numbered apart from any kernel's.
_BLOCK_NUMBERS = 1 << 20


@dataclass(frozen=True)
class Stretch:
    """The part of a loop's axis that lies in one block."""

    loop: Loop
    start: Index
    stop: Index
    next_start: Index  # that of the block after this one
    is_limited: bool


@contextmanager
def blocks(
    place: Place,
    loops: Sequence[Loop],
    limits: Mapping[Axis, Index],
    share: tuple[Reg, Reg] | None = None,
) -> Iterator[tuple[Place, list[Stretch]]]:
    """Runs the body for each block, or for those whose numbers lie in `share`."""
    divided = [loop for loop in loops if not at_most(loop.axis.extent, loop.block)]
    shape = [ceil_div(loop.axis.extent, loop.block) for loop in divided]
    counters = {
        loop: Axis(_BLOCK_NUMBERS + loop.axis.number, count)
        for loop, count in zip(divided, shape, strict=True)
    }
    number = Axis(2 * _BLOCK_NUMBERS + len(place.bound), volume(shape))
    following = dict(zip(divided, unflatten(number + 1, shape), strict=True))
    stretches = []
    for loop in loops:
        axis = loop.axis
        start, stop = counters.get(loop, 0) * loop.block, limits.get(axis, axis.extent)
        if loop in counters:
            is_inside = loop.block == 1 and axis not in limits
            stop = start + 1 if is_inside else minimum(start + loop.block, stop)
        next_start = following.get(loop, 0) * loop.block
        stretches.append(Stretch(loop, start, stop, next_start, axis in limits))
    if not counters and share is None:
        yield place, stretches
        return
    for size in (*shape, *(loop.block for loop in loops)):  # divisions are worked out once
        place.index(size)
    with place.fn.loop(*(share or (0, place.index(number.extent)))) as block:
        place = place.at(number, block)
        for counter, index in zip(counters.values(), unflatten(number, shape), strict=True):
            place = place.at(counter, place.index(index))
        yield place, stretches


def walk(
    place: Place,
    stretches: Sequence[Stretch],
    values: Sequence[Value],
    body: Callable[[Place], None],
) -> None:
    """Emits `body` for the tiles of a block, computing each of `values` as early as it can."""
    compute_ready(place, values)
    if not stretches:
        body(place)
        return
    stretch, rest = stretches[0], stretches[1:]
    loop, fn = stretch.loop, place.fn
    axis, tile = loop.axis, loop.tile
    is_tiled = tile > 1 or axis in place.packed

    def visit(start: Reg, count: int = tile, live: Reg | None = None) -> None:
        walk(place.at(axis, start, count if is_tiled else None, live), rest, values, body)

    def whole_tiles(stop: Index) -> None:
        if stop - stretch.start == tile:
            visit(place.index(stretch.start))
        elif not at_most(stop, stretch.start):
            with fn.loop(place.index(stretch.start), place.index(stop), tile) as start:
                visit(start)

    def cut_tiles(first: Index, count: int) -> None:
        stop = place.index(stretch.stop)
        with fn.loop(place.index(first), stop, count) as start:
            visit(start, count, stop - start)

    extent = None if stretch.is_limited or not isinstance(axis.extent, int) else axis.extent
    if loop.tail is Tail.MASK and tile > 1 and loop.block != axis.extent and loop.block % tile != 0:
        cut_tiles(stretch.start, tile)
    elif tile == 1 or (extent is not None and extent % tile == 0):
        whole_tiles(stretch.stop)
    elif extent is not None and loop.tail is Tail.OVERLAP:
        with fn.loop(place.index(stretch.start), place.index(stretch.stop), tile) as start:
            visit(start.intrinsic("smin", extent - tile))
    elif loop.tail is Tail.MASK and (extent is None or extent > tile):
        cut_tiles(stretch.start, tile)
    elif extent is None:
        length = stretch.stop - stretch.start
        end = stretch.start + (length - minimum(length, 0)) // tile * tile
        whole_tiles(end)
        cut_tiles(end, min(tile, place.lanes) if place.packed == (axis,) else tile)
    else:
        end = extent - extent % tile
        whole_tiles(minimum(stretch.stop, end))
        if stretch.stop == extent:
            visit(place.index(end), extent - end)
        else:
            with fn.when(place.index(stretch.stop).eq(extent)):
                visit(place.index(end), extent - end)
