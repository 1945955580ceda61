"""The roles of a contraction's axes, and a way to tile them."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass

from fusewright.graph.index import Axis, at_most, axes_of, estimate, evaluate, leaves_of, volume
from fusewright.kernel.ir import Buffer, Kernel, Total
from fusewright.llvm.processor import Processor
from fusewright.schedule.tiling import memory_order
from fusewright.targets.cpu.schedule.contraction.cuts import Box
from fusewright.targets.cpu.schedule.contraction.instructions import Dot
from fusewright.targets.cpu.schedule.contraction.operands import Operand

# Rows whose distance is not a constant take an address register each.
MOST_LOOSE_ROWS = 8
# Up to this many, rows do best against the other operand as it lies. Along a summed axis both then
# take whole registers, which only the first cache can supply.
FEW_ROWS = 12
# Axes whose sizes are known only at launch are tiled for at least this many points.
_TYPICAL_SIZE = 64


class Reading(enum.Enum):
    IN_PLACE = enum.auto()
    COPIED = enum.auto()  # whole, by an earlier kernel
    PANELS = enum.auto()  # a panel at a time, into each thread's own buffer


@dataclass(frozen=True)
class Choice:
    """`steps` are the stepped axes, slowest first, and `chunk` the part that is summed in one go.

    A tile that `streams` reads rows that lie far apart, so it moves along them between chunks.
    `in_runs` says that a thread is likely to get the whole of those rows.
    One that `slides` keeps a window's elements in registers from one tap to the next.
    """

    packed: Box
    unrolled: Box
    readings: tuple[Reading, ...]
    steps: list[Axis]
    chunk: Box
    streams: bool = False
    slides: bool = False
    in_runs: bool = False
    cycles: float = 0

    @property
    def sums_lanes(self) -> bool:
        """Whether the lanes lie along a summed axis."""
        return self.steps[-1] in self.packed


class Product:
    """Each operand varies along its `own` outer axes, and both along the `shared` ones.

    All lists of axes start with the fastest; `stored` follows the result's memory. With a
    `dot`, the operands are words (see `words`).

    The `fields` are short summed axes along which an operand takes one loaded element apart, as
    4-bit weights do. Each step handles them whole, and the steps run along the `stepped` axes.
    """

    def __init__(
        self,
        kernel: Kernel,
        processor: Processor,
        constants: Collection[Buffer],
        dot: Dot | None = None,
    ) -> None:
        (self.total,) = (value for value in kernel.values if isinstance(value, Total))
        self.kernel, self.processor, self.dot = kernel, processor, dot
        self.constants = constants
        self.operands = [Operand(kernel, value, constants) for value in self.total.operands]
        self.itemsize = self.total.dtype.itemsize
        self.lanes = processor.vector_bytes // self.itemsize
        has_fma = self.total.dtype.is_float and bool(processor.features & {"fma", "neon"})
        self.is_fused = dot.instruction.accumulates if dot else has_fma
        self.extents = {axis: max(1, estimate(axis.extent)) for axis in kernel.axes}
        self.stored = list(dict.fromkeys((*memory_order(kernel.stores[0]), *kernel.outer[::-1])))
        left, right = (operand.value.axes for operand in self.operands)
        free = set(kernel.outer).difference(*map(axes_of, kernel.limits.values()))
        self.shared = [axis for axis in self.stored if axis in left & right & free]
        self.own = [[a for a in x.order if a in (left ^ right) & free] for x in self.operands]
        fields = [a for a in kernel.inner if any(x.has_fields_along(a) for x in self.operands)]
        fields = [a for a in fields if not any(x.window_at(a) for x in self.operands)]
        self.fields = fields[:1] if len(kernel.inner) > 1 else []
        self.stepped = [axis for axis in kernel.inner if axis not in self.fields]
        for group in (*self.own, self.stepped):
            self._allow_for_growth(group)

    def _allow_for_growth(self, axes: list[Axis]) -> None:
        """A hint is only the first size that was seen, and tiles for a tiny one suit no other."""
        for axis in axes:
            symbols = dict.fromkeys(leaves_of(axis.extent), _TYPICAL_SIZE**2)
            if evaluate(axis.extent, symbols) >= _TYPICAL_SIZE and symbols:
                self.extents[axis] *= -(-_TYPICAL_SIZE // self.count(axes))

    def is_likely_short(self, axis: Axis) -> bool:
        """Whether its hint is small but believable, as for the side of a pooled image."""
        return FEW_ROWS // 2 < self.extents[axis] == estimate(axis.extent) < _TYPICAL_SIZE

    def count(self, axes: Collection[Axis]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def tiles(self, choice: Choice, axes: Collection[Axis]) -> int:
        counts = choice.packed | choice.unrolled
        return math.prod(-(-self.extents[axis] // counts.get(axis, 1)) for axis in axes)

    def uses(self, operand: Operand) -> int:
        """How often each of its elements is multiplied."""
        return self.count([axis for axis in self.kernel.outer if axis not in operand.value.axes])

    def is_copied(self, operand: Operand, reading: Reading) -> bool:
        """Panels of a narrow constant are filled from a copy that is already in their order."""
        is_narrow = reading is Reading.PANELS and self.stays_narrow(operand)
        return reading is Reading.COPIED or is_narrow

    def is_computed_in_steps(self, operand: Operand, reading: Reading) -> bool:
        is_narrow = reading is Reading.COPIED and self.stays_narrow(operand)
        return reading is Reading.IN_PLACE or is_narrow

    def stays_narrow(self, operand: Operand) -> bool:
        """Whether a constant is packed as it is loaded, and widened again on each call.

        Halves are widened beforehand if they are sure to be used often. Anything narrower would
        take too much memory.
        """
        if not (operand.is_constant and operand.is_widened):
            return False
        uses = volume(a.extent for a in self.kernel.outer if a not in operand.value.axes)
        is_used_often = at_most(self.processor.stored_widening_rows + 1, uses)
        return not (operand.loads[0].dtype.is_half and is_used_often)
