"""Emits a kernel's stores: plain, accumulating and scattering."""

from __future__ import annotations

from fusewright.graph.index import axes_of
from fusewright.graph.primitives import identity
from fusewright.kernel.ir import Kernel, Store
from fusewright.llvm.builder import I1, Reg
from fusewright.llvm.reducing import combiner
from fusewright.llvm.scalar import constant
from fusewright.targets.cpu.codegen.memory import Access
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.scatters import Destinations
from fusewright.targets.cpu.codegen.search import emit_mark
from fusewright.targets.cpu.codegen.tiles import Tile
from fusewright.targets.cpu.schedule.search import mark_of


def emit_store(
    place: Place,
    kernel: Kernel,
    store: Store,
    stream: Reg | None = None,
    own: Destinations | None = None,
) -> None:
    """The store's operands must be known at `place`. See `Access.store` for `stream`."""
    layout, value = place.layout(axes_of(store.offset)), place.known[store.value]
    if store.shift is not None:
        _scatter(place, store, value.spread(layout), own)
    elif store.reducer is not None:
        _accumulate(place, kernel, store, value)
    elif store is mark_of(kernel):
        emit_mark(place, store)
    elif store.condition is not None:
        Access(place, store.buffer, store.offset, layout).store_if(
            value, place.known[store.condition]
        )
    else:
        Access(place, store.buffer, store.offset, layout).store(value, stream)


def _combined(store: Store, old: Tile, new: Tile) -> Tile:
    if store.reducer is None:
        return new
    combine = combiner(store.reducer, store.buffer.dtype)
    return Tile(old.layout, {k: combine(x, new.registers[k]) for k, x in old.registers.items()})


def _scatter(place: Place, store: Store, value: Tile, own: Destinations | None) -> None:
    """Only axes of the offset are tiled, so a tile goes to one place or to none."""
    assert store.shift is not None and store.condition is not None
    with place.fn.when(own.include(place) if own else place.known[store.condition].only):
        target = Access(place, store.buffer, store.offset, value.layout, place.known[store.shift])
        target.store(_combined(store, target.load(), value) if store.reducer else value)


def _accumulate(place: Place, kernel: Kernel, store: Store, value: Tile) -> None:
    assert store.reducer is not None
    dtype, kept = store.buffer.dtype, axes_of(store.offset)
    whole, layout = place.layout(kernel.axes), place.layout(kept)
    neutral = constant(place.fn, dtype, identity(store.reducer, dtype))
    terms = dict(value.spread(whole).registers)
    for slot, points in whole.points.items() if place.live.keys() - kept else ():
        if (mask := place.mask(whole, points)) is not None:
            terms[slot] = mask.select(terms[slot], neutral.splat(whole.lanes))
    new = Tile(whole, terms).fold(layout, combiner(store.reducer, dtype))
    is_first = place.fn.const(I1, True)
    for axis in kernel.axes:
        if axis not in kept:
            is_first &= place.bound[axis].eq(0)
    target = Access(place, store.buffer, store.offset, layout)
    old = target.load().map(lambda held: is_first.select(neutral.splat(layout.lanes), held))
    target.store(_combined(store, old, new))
