"""Emits a schedule's loops: over blocks, and over the tiles of a block, tails included."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright.backends.cpu.place import Place
from fusewright.backends.cpu.values import compute_ready
from fusewright.backends.llvm.builder import Reg
from fusewright.graph.index import Axis, Index, at_most, ceil_div, minimum, unflatten, volume
from fusewright.kernel.ir import Value
from fusewright.schedule.cpu.model import Loop, Tail

# Block counters are axes too, numbered apart from any kernel's.
_BLOCK_NUMBERS = 1 << 20


@dataclass(frozen=True)
class Stretch:
    """The part of a loop's axis that lies in one block."""

    loop: Loop
    start: Index
    stop: Index
    is_limited: bool


@contextmanager
def blocks(
    place: Place,
    loops: Sequence[Loop],
    limits: Mapping[Axis, Index],
    share: tuple[Reg, Reg] | None = None,
) -> Iterator[tuple[Place, list[Stretch]]]:
    """Runs the body for each block, or for those whose numbers lie in `share`."""
    counters, stretches = [], []
    for loop in loops:
        start: Index = 0
        axis, stop = loop.axis, limits.get(loop.axis, loop.axis.extent)
        if not at_most(axis.extent, loop.block):
            counters.append(Axis(_BLOCK_NUMBERS + axis.number, ceil_div(axis.extent, loop.block)))
            start = counters[-1] * loop.block
            is_inside = loop.block == 1 and axis not in limits
            stop = start + 1 if is_inside else minimum(start + loop.block, stop)
        stretches.append(Stretch(loop, start, stop, axis in limits))
    if not counters and share is None:
        yield place, stretches
        return
    shape = [counter.extent for counter in counters]
    number = Axis(2 * _BLOCK_NUMBERS + len(place.bound), volume(shape))
    for loop in loops:  # sizes that take a division are worked out once
        place.index(loop.block)
    with place.fn.loop(*(share or (0, place.index(number.extent)))) as block:
        place = place.at(number, block)
        for counter, index in zip(counters, unflatten(number, shape), strict=True):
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
    if tile == 1 or (extent is not None and extent % tile == 0):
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
