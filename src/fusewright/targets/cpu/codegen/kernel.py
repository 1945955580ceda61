"""Emits one scheduled kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from fusewright.graph.index import Axis, Index, axes_of, substitute
from fusewright.kernel.ir import Kernel, Load, Store
from fusewright.kernel.sweeps import is_swept, needed
from fusewright.llvm.builder import I1, Reg
from fusewright.targets.cpu.codegen.blocks import Stretch, blocks
from fusewright.targets.cpu.codegen.loops import Body, walk
from fusewright.targets.cpu.codegen.memory import Access
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.row_buffers import RowBuffers
from fusewright.targets.cpu.codegen.scatters import Destinations
from fusewright.targets.cpu.codegen.search import is_settled
from fusewright.targets.cpu.codegen.stores import emit_store
from fusewright.targets.cpu.codegen.streaming import Stage, fence
from fusewright.targets.cpu.codegen.sweeps import Sweeper
from fusewright.targets.cpu.codegen.values import compute_ready
from fusewright.targets.cpu.schedule.model import Schedule
from fusewright.targets.cpu.schedule.search import mark_of


def emit_kernel(
    place: Place, kernel: Kernel, schedule: Schedule, share: tuple[Reg, Reg] | None
) -> None:
    """Emits the blocks whose numbers lie in `share`, or all."""
    rows = schedule.outer[-1].axis if schedule.by_row else None
    buffers = RowBuffers(place, kernel, schedule)
    pointers = {**place.pointers, **buffers.pointers}
    packed = (rows,) if rows else schedule.packed
    place = replace(place, pointers=pointers, packed=packed, lanes=schedule.lanes, known={})
    is_large = place.fn.const(I1, True)
    if schedule.streams_from != 0:
        is_large = place.index(schedule.streams_from) >= 0
    streams = {kernel.stores[k]: is_large for k in schedule.streamed}

    def finish(place: Place, stores: Sequence[Store], prefetches: bool) -> None:
        for fetched, distance in distances.items() if prefetches else ():
            layout = place.layout(axes_of(fetched.offset))
            Access(place, fetched.buffer, fetched.offset, layout).prefetch(distance)
        for store in stores:
            emit_store(place, kernel, store, streams.get(store), destinations)

    last = [store for store in kernel.stores if not is_swept(kernel, store)]

    def tile(part: slice, place: Place) -> None:
        place = sweeper.emit(place, part)
        if part.stop is not None:
            return
        compute_ready(place, needed(kernel, [value for store in last for value in store.operands]))
        finish(place, last, not sweeper.sweeps)

    sweeper = Sweeper(kernel, schedule, buffers, finish)
    cuts = range(1, len(sweeper.sweeps)) if schedule.by_block else ()
    parts = [slice(*ends) for ends in pairwise([None, *cuts, None])]
    is_over = partial(is_settled, place, kernel) if mark_of(kernel) else None
    outer = blocks(place, schedule.shared, kernel.limits, share, schedule.joined, is_over)
    with outer as (place, stretches):
        destinations = Destinations(kernel.stores[0], stretches.pop()) if schedule.ranges else None
        stages = [Stage(place, kernel, kernel.stores[k], stretches) for k in schedule.staged]
        place = replace(place, pointers=pointers | {s.buffer: s.pointer for s in stages})
        distances = _prefetch_distances(place, kernel, schedule, stretches)
        # Row by row, what a sweep loads for its row is loaded there, as a scalar.
        values = [value for value in kernel.values if rows not in value.axes]
        aligned = schedule.aligned_among(kernel, last)
        if schedule.by_block:
            place = buffers.starting_at(place, {x.loop.axis: x.start for x in stretches})
        for part in parts:
            own = replace(place, known={})
            body = Body(partial(tile, part), values, last, aligned, destinations=destinations)
            walk(own, stretches, body)
        for stage in stages:
            stage.flush()
    if schedule.staged:
        fence(place.fn)
    elif schedule.streamed:
        with place.fn.when(is_large):
            fence(place.fn)


def _prefetch_distances(
    place: Place, kernel: Kernel, schedule: Schedule, stretches: list[Stretch]
) -> dict[Load | Store, Reg]:
    """How many elements ahead of the tile each access is fetched."""
    row_start: dict[Axis, Index] = dict.fromkeys(kernel.inner, 0)
    here = row_start | {stretch.loop.axis: stretch.start for stretch in stretches}
    there = row_start | {stretch.loop.axis: stretch.next_start for stretch in stretches}
    distances = {}
    for number, ahead in schedule.prefetches:
        fetched = kernel.accesses[number]
        if ahead is None:
            ahead = substitute(fetched.offset, there) - substitute(fetched.offset, here)
        distances[fetched] = place.index(ahead)
    return distances
