"""Emits the loops around a contraction's register tile. See `ContractionSchedule` for the nest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright.graph.index import Axis, Index, estimate, maximum, unflatten
from fusewright.kernel.ir import Kernel
from fusewright.llvm.builder import I8, Reg
from fusewright.llvm.processor import LINE
from fusewright.targets.cpu.codegen.contraction.prefetch import Lookahead, fetch_for_epilogue
from fusewright.targets.cpu.codegen.contraction.tile import emit_tile, needs_panel
from fusewright.targets.cpu.codegen.kernel import emit_kernel
from fusewright.targets.cpu.codegen.outline import outlined
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.schedule.contraction.model import (
    ContractionSchedule,
    Nested,
    counter_symbol,
    points,
)


def emit_contraction(
    place: Place, kernel: Kernel, schedule: ContractionSchedule, share: tuple[Reg, Reg] | None
) -> None:
    """Emits the tiles whose numbers lie in `share`, or all."""
    fn, sums = place.fn, schedule.sums.buffer
    numbers = itertools.count(max(axis.number for axis in kernel.axes) + 1)
    group = Axis(next(numbers), schedule.groups)
    blocks = (*schedule.batch, group, *schedule.panels)
    first, last = share or (place.index(0), place.index(schedule.blocks))
    size, chunks = place.index(schedule.group), place.index(maximum(1, points(schedule.depth)))
    # Between chunks, each tile of a group keeps sums of its own.
    distance = estimate(sums.nbytes) if schedule.depth else 0
    stack = fn.alloca(max(distance * schedule.largest_group, estimate(sums.nbytes)), LINE)
    pointers = dict(place.pointers)
    if schedule.panel:
        spare = LINE  # that packing may write in front of the panel: see `tidied`
        room = fn.alloca(spare + estimate(schedule.panel.nbytes), LINE)
        pointers[schedule.panel] = room.offset(I8, spare)
    place = replace(
        place, pointers=pointers, packed=schedule.packed, lanes=schedule.lanes, known={}
    )

    def at_chunk(number: Reg) -> Place:
        block = _at(place, blocks, number.binary("udiv", chunks), numbers)
        return _at(block, schedule.depth, number.binary("urem", chunks), numbers)

    ends = (end.binary("udiv", size) * chunks for end in (first, last + size - 1))
    with fn.when(first < last), fn.loop(*ends) as number:
        chunk, following = at_chunk(number), at_chunk(number + 1)
        passed, turn = number.binary("udiv", chunks) * size, number.binary("urem", chunks)
        origin = chunk.bound[group] * size
        start = (first - passed).intrinsic("smax", 0)
        stop = (last - passed).intrinsic("smin", size)
        stop = stop.intrinsic("smin", place.index(points(schedule.tiles)) - origin)
        has_all = (stop - start).eq(place.index(points(schedule.tiles)))
        has_steps = place.index(points(schedule.depth)) > 0
        if schedule.packing:
            is_needed = has_steps & (start < stop)
            if schedule.row_factors:
                first_tile = _at(chunk, schedule.tiles, origin + start, numbers)
                is_needed &= (start + 1 < stop) | needs_panel(first_tile, kernel, schedule)
            with fn.when(is_needed):
                _call(chunk, schedule.packing)
        with fn.loop(start, stop) as member:
            tile = _at(chunk, schedule.tiles, origin + member, numbers)
            tile = replace(tile, pointers={**pointers, sums: stack.offset(I8, member * distance)})
            following_tile = _at(chunk, schedule.tiles, origin + member + 1, numbers)
            ahead = Lookahead(schedule, following, following_tile, member - start, has_all)
            if schedule.awaited:
                with fn.when(turn.eq(chunks - 1)):
                    fetch_for_epilogue(tile, schedule)
            emit_tile(tile, kernel, schedule, ahead, has_steps, turn.ne(0))
            with fn.when(turn.eq(chunks - 1)):
                _call(tile, schedule.epilogue)


def _call(place: Place, nested: Nested) -> None:
    outlined(
        place, nested.kernel, lambda own: emit_kernel(own, nested.kernel, nested.schedule, None)
    )


def _at(place: Place, counters: Sequence[Axis], number: Reg, numbers: Iterator[int]) -> Place:
    """At the point of some counters that has this row-major number."""
    flat = Axis(next(numbers), points(tuple(counters)))
    inside = place.at(flat, number)
    positions: Sequence[Index] = unflatten(flat, [counter.extent for counter in counters])
    bound = dict(place.bound)
    for counter, position in zip(counters, positions, strict=True):
        bound[counter] = bound[counter_symbol(counter)] = inside.index(position)
    return replace(place, bound=bound)
