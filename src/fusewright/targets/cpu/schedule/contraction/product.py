"""The roles of a contraction's axes, and a way to tile them."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass

from fusewright.graph.index import Axis, axes_of, estimate
from fusewright.kernel.ir import Buffer, Kernel, Total
from fusewright.llvm.processor import Processor
from fusewright.schedule.tiling import memory_order
from fusewright.targets.cpu.schedule.contraction.cuts import Box
from fusewright.targets.cpu.schedule.contraction.operands import Operand

# Points of the unrolled side that share one panel of the other.
GROUP_ROWS = 512
# Rows whose distance is not a constant take an address register each.
MOST_LOOSE_ROWS = 8
# Up to this many, rows do best against the other operand as it lies. Along a summed axis both then
# take whole registers, which only the first cache can supply.
FEW_ROWS = 12


class Reading(enum.Enum):
    IN_PLACE = enum.auto()
    COPIED = enum.auto()  # whole, by an earlier kernel
    PANELS = enum.auto()  # a panel at a time, into each thread's own buffer


@dataclass(frozen=True)
class Choice:
    """`steps` are all inner axes, slowest first, and `chunk` the part that is summed in one go.

    A tile that `streams` reads rows that lie far apart, so it moves along them between chunks.
    One that `slides` keeps a window's elements in registers from one tap to the next.
    """

    packed: Box
    unrolled: Box
    readings: tuple[Reading, ...]
    steps: list[Axis]
    chunk: Box
    streams: bool = False
    slides: bool = False
    cycles: float = 0

    @property
    def is_dot(self) -> bool:
        """Whether the lanes lie along a summed axis."""
        return self.steps[-1] in self.packed


class Product:
    """Each operand varies along its `own` outer axes, and both along the `shared` ones.

    All lists of axes start with the fastest; `stored` follows the result's memory. Along `gates`
    nothing varies: they only say whether the kernel runs (see `few_rows`).
    """

    def __init__(self, kernel: Kernel, processor: Processor, constants: Collection[Buffer]) -> None:
        (self.total,) = (value for value in kernel.values if isinstance(value, Total))
        self.kernel, self.processor = kernel, processor
        self.operands = [Operand(kernel, value, constants) for value in self.total.operands]
        self.itemsize = self.total.dtype.itemsize
        self.lanes = processor.vector_bytes // self.itemsize
        self.is_fused = self.total.dtype.is_float and bool(processor.features & {"fma", "neon"})
        self.extents = {axis: max(1, estimate(axis.extent)) for axis in kernel.axes}
        self.stored = list(dict.fromkeys((*memory_order(kernel.stores[0]), *kernel.outer[::-1])))
        self.gates = [a for a in kernel.outer if a not in axes_of(kernel.stores[0].offset)]
        left, right = (operand.value.axes for operand in self.operands)
        free = set(kernel.outer).difference(*map(axes_of, kernel.limits.values()))
        self.shared = [axis for axis in self.stored if axis in left & right & free]
        self.own = [[a for a in x.order if a in (left ^ right) & free] for x in self.operands]

    def count(self, axes: Collection[Axis]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def tiles(self, choice: Choice, axes: Collection[Axis]) -> int:
        counts = choice.packed | choice.unrolled
        return math.prod(-(-self.extents[axis] // counts.get(axis, 1)) for axis in axes)

    def uses(self, operand: Operand) -> int:
        """How often each of its elements is multiplied."""
        return self.count([axis for axis in self.kernel.outer if axis not in operand.value.axes])
