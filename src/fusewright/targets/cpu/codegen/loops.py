"""Emits the loops over the tiles of a block, tails included."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright.graph.index import Index, at_most, axes_of, minimum, substitute
from fusewright.kernel.ir import Load, Store, Value
from fusewright.llvm.builder import I64, Reg, Variable
from fusewright.llvm.processor import LINE
from fusewright.targets.cpu.codegen.blocks import Stretch
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.scatters import Destinations
from fusewright.targets.cpu.codegen.values import compute_ready
from fusewright.targets.cpu.schedule.model import Tail

_FEW_STEPS = 4


@dataclass(frozen=True)
class Body:
    """`emit` does the work of one tile, once `values` are known as far as they can be."""

    emit: Callable[[Place], None]
    values: Sequence[Value]
    stores: Sequence[Store] = ()
    aligned: Store | None = None  # the whole tiles of the innermost loop start on its cache lines
    is_sweep: bool = False  # it takes a scalar tail itself, once its lanes are combined
    destinations: Destinations | None = None


def walk(place: Place, stretches: Sequence[Stretch], body: Body) -> None:
    """Emits `body` for the tiles of a block, computing each of its values as early as it can."""
    compute_ready(place, body.values)
    for end in (end for stretch in stretches[1:] for end in (stretch.start, stretch.stop)):
        if axes_of(end) <= place.bound.keys():
            place.index(end)
    if not stretches:
        body.emit(place)
        return
    if len(stretches) == 1:
        axis = stretches[0].loop.axis
        for access in (*body.stores, *body.values):
            if (
                isinstance(access, Load | Store)
                and axes_of(access.offset) - {axis} <= place.bound.keys()
            ):
                place.hoist(access.offset, axis)
    _Tiles(place, stretches, body).emit()


class _Tiles:
    """The loop over the first of some stretches."""

    def __init__(self, place: Place, stretches: Sequence[Stretch], body: Body) -> None:
        self.place, self.fn, self.body = place, place.fn, body
        self.stretch, self.rest = stretches[0], stretches[1:]
        self.loop = self.stretch.loop
        self.axis, self.tile = self.loop.axis, self.loop.tile
        self.is_along_lanes = place.packed == (self.axis,)

    def emit(self) -> None:
        stretch, loop, tile, index = self.stretch, self.loop, self.tile, self.place.index
        is_static = isinstance(self.axis.extent, int) and not stretch.is_limited
        extent = self.axis.extent if is_static else None
        assert extent is None or isinstance(extent, int)
        is_masked = loop.tail is Tail.MASK and tile > 1
        if (own := self.body.destinations) and own.sifts(self.place, self.axis):
            own.sift(self.place, stretch, lambda step: self._visit(step, 1))
        elif self.body.aligned and self.is_along_lanes and not self.rest:
            self._aligned(self.body.aligned)
        elif is_masked and loop.block != self.axis.extent and loop.block % tile != 0:
            self._cut(index(stretch.start), index(stretch.stop), tile)
        elif tile == 1 or (extent is not None and extent % tile == 0):
            self._whole(stretch.stop)
        elif extent is not None and loop.tail is Tail.OVERLAP:
            with self.fn.loop(index(stretch.start), index(stretch.stop), tile) as start:
                self._visit(start.intrinsic("smin", extent - tile), tile)
        elif is_masked and (extent is None or extent > tile):
            self._cut(index(stretch.start), index(stretch.stop), tile)
        elif loop.tail is Tail.SCALAR:
            self._ending_in_scalars()
        elif extent is None:
            stop = index(stretch.stop)
            self._rest(self._fitting(index(stretch.start), stop, tile), stop)
        else:
            self._peeled(extent)

    def _visit(self, start: Reg, count: int, live: Reg | None = None) -> None:
        is_tiled = self.tile > 1 or self.axis in self.place.packed
        inside = self.place.at(self.axis, start, count if is_tiled else None, live)
        walk(inside, self.rest, self.body)

    def _whole(self, stop: Index) -> None:
        """Tiles from the start of the stretch, which reach `stop` exactly."""
        start = self.stretch.start
        if stop - start == self.tile:
            self._visit(self.place.index(start), self.tile)
        elif not at_most(stop, start):
            with self.fn.loop(self.place.index(start), self.place.index(stop), self.tile) as at:
                self._visit(at, self.tile)

    def _fitting(self, start: Reg, stop: Reg, count: int) -> Reg:
        """As many whole tiles of `count` steps as fit. Returns where they end."""
        end = Variable(start)
        with self.fn.loop(start, stop - (count - 1), count) as at:
            self._visit(at, count)
            end.value = at + count
        self.fn.variables.remove(end)
        return end.value

    def _cut(self, start: Reg, stop: Reg, count: int) -> None:
        """Tiles of `count` steps, under masks."""
        with self.fn.loop(start, stop, count) as at:
            self._visit(at, count, stop - at)

    def _rest(self, start: Reg, stop: Reg) -> None:
        """Less than a tile. A few unrolled steps need less code one by one than under masks."""
        if self.axis in self.place.packed or self.tile > _FEW_STEPS:
            self._cut(
                start, stop, min(self.tile, self.place.lanes) if self.is_along_lanes else self.tile
            )
            return
        with self.fn.loop(start, stop) as at:
            self._visit(at, 1)

    def _ending_in_scalars(self) -> None:
        at, stop = self.place.index(self.stretch.start), self.place.index(self.stretch.stop)
        for count in dict.fromkeys((self.tile, self.place.lanes)):
            at = self._fitting(at, stop, count)
        if not self.body.is_sweep:
            with self.fn.loop(at, stop) as step:
                walk(self.place.at(self.axis, step), self.rest, self.body)

    def _peeled(self, extent: int) -> None:
        """Whole tiles, and in the last block a smaller one."""
        stop, end = self.stretch.stop, extent - extent % self.tile
        self._whole(minimum(stop, end))
        if stop == extent:
            self._visit(self.place.index(end), extent - end)
        else:
            with self.fn.when(self.place.index(stop).eq(extent)):
                self._visit(self.place.index(end), extent - end)

    def _aligned(self, store: Store) -> None:
        """Masked tiles up to the store's next cache line, whole ones, and masked ones again.

        A loop of two rounds lets both ends share their code.
        """
        place, stretch, itemsize = self.place, self.stretch, store.buffer.dtype.itemsize
        start, stop = place.index(stretch.start), place.index(stretch.stop)
        offset = substitute(store.offset, {self.axis: stretch.start})
        address = (
            place.pointers[store.buffer].convert("ptrtoint", I64) + place.index(offset) * itemsize
        )
        head = (-address & LINE - 1).binary("udiv", itemsize)
        ends = Variable(start), Variable((start + head).intrinsic("smin", stop))
        with self.fn.repeat() as again:
            self._rest(ends[0].value, ends[1].value)
            ends[0].value, ends[1].value = self._fitting(ends[1].value, stop, self.tile), stop
            again.value = ends[0].value < stop
        for end in ends:
            self.fn.variables.remove(end)
