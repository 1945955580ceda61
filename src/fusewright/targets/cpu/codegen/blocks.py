"""Emits the loop over a schedule's blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright.graph.index import Axis, Index, Size, at_most, ceil_div, minimum, unflatten, volume
from fusewright.llvm.builder import Reg, Variable
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.schedule.model import Loop

# Block counters are axes too, numbered apart from any kernel's.
_BLOCK_NUMBERS = 1 << 20


@dataclass(frozen=True)
class Stretch:
    """The part of a loop's axis that lies in one block, or in a run of joined ones."""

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
    joined: float = 1,
    is_over: Callable[[], Reg] | None = None,
) -> Iterator[tuple[Place, list[Stretch]]]:
    """Runs the body for each block, or for those whose numbers lie in `share`.

    It runs once for up to `joined` blocks that follow each other along one axis. If they are not
    joined, `is_over` is asked before each, and may end the loop.
    """
    divided = [loop for loop in loops if not at_most(loop.axis.extent, loop.block)]
    if joined == math.inf and share is None:
        divided = []
    shape = [ceil_div(loop.axis.extent, loop.block) for loop in divided]
    counters = {
        loop: Axis(_BLOCK_NUMBERS + loop.axis.number, count)
        for loop, count in zip(divided, shape, strict=True)
    }
    number = Axis(2 * _BLOCK_NUMBERS + len(place.bound), volume(shape))
    following = dict(zip(divided, unflatten(number + 1, shape), strict=True))
    lasts = dict(counters)
    # Rows whose length comes with the launch are mostly one block long, and then gain nothing.
    has_open_rows = joined == math.inf and len(shape) > 1 and not isinstance(shape[-1], int)
    if joined > 1 and divided and not has_open_rows:
        lasts[divided[-1]] = Axis(number.number + 1, shape[-1])
    stretches = []
    for loop in loops:
        axis = loop.axis
        start, stop = counters.get(loop, 0) * loop.block, limits.get(axis, axis.extent)
        if loop in counters:
            end = (lasts[loop] + 1) * loop.block
            stop = end if loop.block == 1 and axis not in limits else minimum(end, stop)
        next_start = following.get(loop, 0) * loop.block
        stretches.append(Stretch(loop, start, stop, next_start, axis in limits))

    def at_block(block: Reg) -> Place:
        inside = place.at(number, block)
        for counter, index in zip(counters.values(), unflatten(number, shape), strict=True):
            inside = inside.at(counter, inside.index(index))
        return inside

    if not counters and share is None:
        yield place, stretches
        return
    for size in (*shape, *(loop.block for loop in loops)):  # divisions are worked out once
        place.index(size)
    first, stop_at = share or (place.index(0), place.index(number.extent))
    if lasts == counters:
        with _until(first, stop_at, is_over) if is_over else place.fn.loop(first, stop_at) as block:
            yield at_block(block), stretches
        return
    with _runs(place, first, stop_at, shape, joined) as (block, count):
        inside = at_block(block)
        last = inside.bound[counters[divided[-1]]] + count - 1
        yield inside.at(lasts[divided[-1]], last), stretches


@contextmanager
def _until(first: Reg, stop: Reg, is_over: Callable[[], Reg]) -> Iterator[Reg]:
    fn = first.fn
    with fn.when((first < stop) & ~is_over()):
        block = Variable(first)
        with fn.repeat() as again:
            yield block.value
            block.value += 1
            again.value = (block.value < stop) & ~is_over()


@contextmanager
def _runs(
    place: Place, first: Reg, stop: Reg, shape: Sequence[Size], most: float
) -> Iterator[tuple[Reg, Reg]]:
    """Gives the first block and the length of each run along the last dimension of `shape`."""
    with place.fn.when(first < stop, likely=True):
        is_unlimited = most == math.inf or at_most(shape[-1], int(most))
        if len(shape) == 1 and is_unlimited:
            yield first, stop - first
            return
        length, block = place.index(shape[-1]), Variable(first)
        with place.fn.repeat() as again:
            start = block.value
            count = (length - start.binary("urem", length)).intrinsic("smin", stop - start)
            count = count if is_unlimited else count.intrinsic("smin", int(most))
            yield start, count
            block.value = start + count
            again.value = block.value < stop
