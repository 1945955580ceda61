"""Keeps costly values on the stack, from the sweep that computes them to those that need them."""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.index import Axis, Index, flatten, substitute, volume
from fusewright.kernel.ir import Buffer, Kernel, Value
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
    """Rows whose length is known only at launch may not fit. Their values are computed again."""

    def __init__(self, place: Place, kernel: Kernel, schedule: Schedule) -> None:
        self._kernel = kernel
        row = volume(axis.extent for axis in kernel.inner)
        kept = [kernel.values[k] for k in schedule.kept]
        self.buffers = {value: Buffer("row", value.dtype, row) for value in kept}
        points = row * (schedule.batch if schedule.by_row else 1)
        self.fits: Reg | None = None
        if isinstance(points, int):
            room = points
        else:
            room = STACK_BYTES // max(1, sum(value.dtype.itemsize for value in kept))
            self.fits = place.index(points) <= room if kept else None
        self.pointers = {
            buffer: place.fn.alloca(room * buffer.dtype.itemsize, LINE)
            for buffer in self.buffers.values()
        }

    def of_row(self, place: Place, number: Reg) -> Place:
        """The place, pointing at the buffers of one row of a batch."""
        moved = {b: p.offset(I8, number * place.index(b.nbytes)) for b, p in self.pointers.items()}
        return replace(place, pointers={**place.pointers, **moved})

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
        inner = self._kernel.inner
        unused: dict[Axis, Index] = {axis: 0 for axis in inner if axis not in value.axes}
        offset = substitute(flatten(inner, [axis.extent for axis in inner]), unused)
        return Access(place, self.buffers[value], offset, place.layout(value.axes))
