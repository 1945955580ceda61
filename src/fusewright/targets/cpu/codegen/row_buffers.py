"""Keeps values on the stack, from the sweep that computes them to those that need them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fusewright.graph.index import Axis, Index, Size, flatten, substitute, volume
from fusewright.kernel.ir import Buffer, Kernel, Total, Value
from fusewright.kernel.sweeps import needed
from fusewright.llvm.builder import I8, Reg
from fusewright.llvm.processor import LINE
from fusewright.targets.cpu.codegen.memory import Access
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.tiles import Tile
from fusewright.targets.cpu.codegen.values import compute_ready
from fusewright.targets.cpu.schedule.model import Schedule
from fusewright.targets.cpu.schedule.row_buffers import STACK_BYTES


class RowBuffers:
    """They hold costly values for a row, a batch of rows or a block, and in a block the totals.

    Rows whose length is known only at launch may not fit. Their values are computed again.
    """

    def __init__(self, place: Place, kernel: Kernel, schedule: Schedule) -> None:
        self._kernel = kernel
        rows: dict[Axis, Size] = {}
        if schedule.by_block:
            rows = {loop.axis: loop.block for loop in schedule.outer}
        elif schedule.by_row:
            rows = {schedule.outer[-1].axis: schedule.batch}
        points = rows | {axis: axis.extent for axis in kernel.inner}
        self.kept = frozenset(kernel.values[k] for k in schedule.kept)
        shapes = {
            value: points if value in self.kept else rows
            for value in kernel.values
            if value in self.kept or (schedule.by_block and isinstance(value, Total))
        }
        self._buffers = {v: Buffer("row", v.dtype, volume(x.values())) for v, x in shapes.items()}
        self._offsets = {
            value: flatten([axis if axis in value.axes else 0 for axis in shape], [*shape.values()])
            for value, shape in shapes.items()
        }
        room = STACK_BYTES // max(1, sum(value.dtype.itemsize for value in self.kept))
        self.fits: Reg | None = None
        if self.kept and not isinstance(wanted := volume(points.values()), int):
            self.fits = place.index(wanted) <= room
        self.pointers = {
            b: place.fn.alloca(
                b.nbytes if isinstance(b.nbytes, int) else room * b.dtype.itemsize, LINE
            )
            for b in self._buffers.values()
        }

    def starting_at(self, place: Place, corner: Mapping[Axis, Index]) -> Place:
        """The place, pointing at the buffers so that this row lies at their start."""
        first = {**corner, **dict.fromkeys(self._kernel.inner, 0)}
        moved = dict(place.pointers)
        for value, buffer in self._buffers.items():
            start = substitute(self._offsets[value], first) * buffer.dtype.itemsize
            moved[buffer] = self.pointers[buffer].offset(I8, place.index(-start))
        return replace(place, pointers=moved)

    def save(self, place: Place, value: Value) -> None:
        if self.fits is None:
            self._access(place, value).store(place.known[value])
            return
        with place.fn.when(self.fits, likely=True):
            self._access(place, value).store(place.known[value])

    def restore(self, place: Place, value: Value) -> Tile:
        if self.fits is None:
            return self._access(place, value).load()
        layout = place.layout(value.axes)

        def loaded() -> list[Reg]:
            return [*self._access(place, value).load().registers.values()]

        def recomputed() -> list[Reg]:
            aside = replace(place, known=dict(place.known))
            compute_ready(aside, needed(self._kernel, [value]))
            return [aside.known[value].registers[slot] for slot in layout.points]

        return Tile.of(layout, place.fn.branch(self.fits, loaded, recomputed, likely=True))

    def _access(self, place: Place, value: Value) -> Access:
        return Access(place, self._buffers[value], self._offsets[value], place.layout(value.axes))
