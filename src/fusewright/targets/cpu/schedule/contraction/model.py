"""What the schedule of a contraction says.

    for each point of batch, each group of `group` points of `tiles`, each point of panels:
        for each point of depth:
            packing
            for each point of `tiles` in the group:
                sums += for steps: factors[0] * factors[1]      # a register tile
                epilogue, at the last point of depth

The kernel has been rewritten in these axes. Those of the loops shown are counters, which stand
at one point. The register tile is the whole of the `unrolled` and the `packed` axes.
"""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from fusewright.graph.index import Axis, Size, Symbol, ceil_div, maximum, volume
from fusewright.kernel.ir import Buffer, Kernel, Load, Value
from fusewright.kernel.printing import format_kernel
from fusewright.llvm.processor import NON_TEMPORAL
from fusewright.targets.cpu.schedule.contraction.instructions import Dot
from fusewright.targets.cpu.schedule.model import Schedule

_COUNTER_SYMBOLS = 1 << 20


def counter_symbol(counter: Axis) -> Symbol:
    """Stands for a counter in a nested kernel, to which it is a number known at launch."""
    return Symbol(_COUNTER_SYMBOLS + counter.number, hint=0)


def points(axes: tuple[Axis, ...]) -> Size:
    return volume(axis.extent for axis in axes)


@dataclass(frozen=True)
class Nested:
    """An ordinary kernel that runs inside the loops of a contraction."""

    kernel: Kernel
    schedule: Schedule

    def __str__(self) -> str:
        """Without the names of buffers, which equal layers do not share."""
        text = format_kernel(self.kernel, lambda buffer: str(buffer.dtype))
        return textwrap.indent(f"{text}\n{self.schedule}", "  ")


@dataclass(frozen=True)
class Prefetch:
    """Asks for the part of `load` that is needed next, while the steps work on this one.

    `along` is the tile's part of the load. A `shared` part serves all tiles of a group, and one
    that `streams` is next needed in the following chunk. Where few rows use a part that is one
    run of memory, whatever lies `ahead` bytes further on is fetched into cache `level` instead.

    With `run_rows`, each step reads so many rows of a matrix, and each chunk is one run of memory.
    """

    load: Load
    along: tuple[Axis, ...]
    shared: bool
    streams: bool
    has_few_uses: bool
    ahead: int  # or 0
    level: int
    run_rows: int = 0

    def __str__(self) -> str:
        is_ahead = self.has_few_uses and self.ahead > 0
        ways = ", in runs" * (self.run_rows > 0)
        ways += ", non-temporal" * (self.level == NON_TEMPORAL and (is_ahead or self.run_rows > 0))
        return f"prefetch {self.load.offset}" + f", {self.ahead} bytes ahead" * is_ahead + ways


@dataclass(frozen=True)
class ContractionSchedule:
    batch: tuple[Axis, ...]
    panels: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    tiles: tuple[Axis, ...]
    largest_group: int
    unrolled: tuple[Axis, ...]
    packed: tuple[Axis, ...]  # row-major across the lanes; of a dot product, the last step
    lanes: int
    steps: tuple[Axis, ...]
    fields: tuple[Axis, ...]  # short summed axes that each step handles whole
    dot: Dot | None  # the instruction that multiplies, if the factors are words
    unroll: int  # of the last step
    slides: bool  # whether elements stay in registers from one unrolled step to the next
    factors: tuple[Value, ...]
    # If given, a tile that turns out to have one row gets code of its own, which needs no panel.
    row_factors: tuple[Value, ...] | None
    sums: Load  # one tile's, on the stack
    packing: Nested | None  # fills a buffer on the stack that a factor reads
    epilogue: Nested
    prefetches: tuple[Prefetch, ...]
    awaited: tuple[Load, ...]  # the epilogue's, asked for before the last steps
    work: Size  # about the nanoseconds that one core needs

    @property
    def groups(self) -> Size:
        return ceil_div(points(self.tiles), self.largest_group)

    @property
    def group(self) -> Size:
        return maximum(1, ceil_div(points(self.tiles), maximum(1, self.groups)))

    @property
    def blocks(self) -> Size:
        """Threads share out single tiles, whose sums do not depend on who works them out."""
        return points(self.batch) * self.groups * points(self.panels) * self.group

    @property
    def panel(self) -> Buffer | None:
        return self.packing.kernel.writes[0] if self.packing else None

    def __str__(self) -> str:
        roles = "batch", "panels", "depth", "tiles", "steps", "fields", "unrolled"
        lines = [f"{role} {list(getattr(self, role))}" for role in roles if getattr(self, role)]
        lines += [
            f"groups of {self.group} tiles, steps unrolled {self.unroll} times"
            + ", sliding" * self.slides,
            f"{self.lanes} lanes along {list(self.packed)}" + (f", {self.dot}" if self.dot else ""),
            *map(str, self.prefetches),
            *(f"prefetch {load.offset} for the epilogue" for load in self.awaited),
        ]
        if self.packing:
            lines += ["packing:", str(self.packing)]
        return "\n".join([*lines, "epilogue:", str(self.epilogue)])
