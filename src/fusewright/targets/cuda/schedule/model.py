"""A GPU schedule: for each axis, the part that one block covers, and how its threads share that.

Along an axis, thread t of `threads` holds `unroll` groups of `lanes` neighbouring points. Its
group u starts at `(u * threads + t) * lanes`, so neighbouring threads touch neighbouring memory.
The tiles of an outer axis go to different blocks; those of the inner axis follow in a loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from fusewright.fuse.memory import Arena, allocate, phases
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Size
from fusewright.kernel.ir import (
    Buffer,
    Invocation,
    Kernel,
    Load,
    LoopStep,
    Nest,
    Program,
    Step,
    Store,
    Total,
    Value,
)
from fusewright.schedule.matrices import Matrices
from fusewright.schedule.tiling import tile_count
from fusewright.system.forks import cached_property

WARP = 32
ACCESS_BYTES = 16  # of the widest load or store, and the alignment of every buffer
SHARED_BYTES = 48 << 10  # what a block may declare statically
MOST_BLOCKS = (1 << 31) - 1  # of a grid
WAVES = 4  # blocks for each multiprocessor, before a block is given more to do


@dataclass(frozen=True)
class Gpu:
    capability: int = 80  # 10 * major + minor
    multiprocessors: int = 108

    @property
    def resident_threads(self) -> int:
        return 1024 * self.multiprocessors


@dataclass(frozen=True)
class Budget:
    """What the kernels of one program are scheduled for. `threads` is a power of two."""

    gpu: Gpu
    threads: int
    float_atomics: bool = False  # also the caller's word that an input which gets a sum is zero
    vendor_products: bool = False
    has_host: bool = True  # to run loops and branches; an exported kernel has none


@dataclass(frozen=True)
class Loop:
    """`threads` is a power of two, and `lanes` divides the extent."""

    axis: Axis
    threads: int = 1
    lanes: int = 1
    unroll: int = 1

    @property
    def tile(self) -> int:
        return self.threads * self.lanes * self.unroll

    def __str__(self) -> str:
        parts = {"threads": self.threads, "lanes": self.lanes, "unrolled": self.unroll}
        shown = " x ".join(f"{count} {name}" for name, count in parts.items() if count > 1)
        return f"{self.axis}: {shown or 1}"


# The loops share out all threads of a block; the first has neighbouring threads. One has lanes.
Layout = tuple[Loop, ...]


def format_layout(layout: Layout) -> str:
    return ", ".join(map(str, layout))


@dataclass(frozen=True)
class Schedule:
    """The kernel has at most one inner axis.

    The accesses in `crossing` are done in the layout `crossed` of the same tile, and pass through
    shared memory. The stores in `atomic` add to what the buffer holds, in any order. With
    `holds_rows`, the schedule is chosen only where the inner axis has from one point to one tile.
    """

    kernel: Kernel
    layout: Layout
    crossed: Layout = ()
    crossing: tuple[Load | Store, ...] = ()
    atomic: tuple[Store, ...] = ()
    holds_rows: bool = False

    @property
    def tiles(self) -> dict[Axis, int]:
        """Of the outer axes. Neighbouring blocks differ along the first."""
        return {x.axis: x.tile for x in self.layout if x.axis in self.kernel.outer}

    def __str__(self) -> str:
        crossed = f"; through shared memory, {format_layout(self.crossed)}" * bool(self.crossed)
        return format_layout(self.layout) + crossed + "; atomic" * bool(self.atomic)


@dataclass(frozen=True)
class Factor:
    """One side of a matrix product: its value, its own outer axis, and how its tile is fetched."""

    value: Value
    axis: Axis
    tile: int
    layout: Layout


@dataclass(frozen=True)
class ProductSchedule:
    """Tiles of both factors, `depth` long, meet in shared memory. Tensor cores multiply them if
    they are halves."""

    kernel: Kernel
    total: Total
    rows: Factor
    columns: Factor
    depth: int

    @property
    def dtype(self) -> DType:
        return self.rows.value.dtype

    @property
    def tiles(self) -> dict[Axis, int]:
        tiled = {factor.axis: factor.tile for factor in (self.columns, self.rows)}
        return tiled | {axis: 1 for axis in self.kernel.outer if axis not in tiled}

    def __str__(self) -> str:
        unit = "tensor cores" if self.dtype.is_half else "registers"
        fetches = "; ".join(format_layout(factor.layout) for factor in (self.rows, self.columns))
        shape = f"{self.rows.tile} x {self.columns.tile} x {self.depth}"
        return f"product of {shape} in {unit}, fetched as {fetches}"


@dataclass(frozen=True)
class LibraryProduct:
    """`result = left @ right`, which is what `kernel` says, done by the vendor's library."""

    kernel: Kernel
    left: Matrices
    right: Matrices
    result: Matrices


@runtime_checkable
class Threaded(Protocol):
    """A callee that takes a thread for each of its points."""

    @property
    def points(self) -> Size: ...


@dataclass(frozen=True)
class ThreadedNest:
    """A nest that runs within threads. `points` threads share out the rounds of `loops`, which are
    the outermost. Each has `frame` bytes of `frames`, for the scratch buffers at `offsets`."""

    step: Nest
    loops: tuple[LoopStep, ...]
    points: Size
    frames: Buffer
    frame: Size
    offsets: Mapping[Buffer, Size]

    def __str__(self) -> str:
        return f"rounds on {self.points} threads" if self.loops else "all on one thread"


@dataclass(frozen=True)
class HostedNest:
    """A nest that the host runs. The scratch buffers of its bodies lie in `frames`."""

    step: Nest
    bodies: tuple[ScheduledProgram, ...]
    frames: Buffer


@dataclass(frozen=True)
class Part:
    """Work for a range of blocks. `chosen` is 1, or 0 at sizes that another part is made for.

    For an invocation or a nest in threads, it is the number of blocks.
    """

    work: Schedule | ProductSchedule | LibraryProduct | Invocation | ThreadedNest | HostedNest
    chosen: Size = 1

    @property
    def step(self) -> Step:
        if isinstance(self.work, ThreadedNest | HostedNest):
            return self.work.step
        return self.work if isinstance(self.work, Invocation) else self.work.kernel

    @property
    def blocks(self) -> Size:
        tiles = self.work.tiles if isinstance(self.work, Schedule | ProductSchedule) else {}
        return self.chosen * tile_count(tiles)

    def __str__(self) -> str:
        if isinstance(self.work, LibraryProduct):
            return "by the vendor's library"
        if isinstance(self.work, HostedNest):
            return "run by the host"
        how = "" if isinstance(self.work, Invocation) else f"; {self.work}"
        return f"{self.blocks} blocks{how}"


@dataclass(frozen=True)
class ScheduledProgram:
    """Long reductions have become several steps. The parts of a step touch different memory."""

    program: Program
    parts: tuple[tuple[Part, ...], ...]

    @cached_property
    def phases(self) -> list[list[Part]]:
        """The parts, in sets that can each run at once."""
        return [[part for k in phase for part in self.parts[k]] for phase in phases(self.program)]

    @cached_property
    def arena(self) -> Arena:
        return allocate(self.program, phases(self.program))

    def hosted_nests(self) -> Iterator[HostedNest]:
        """At all depths, each before those inside it."""
        for work in (part.work for parts in self.parts for part in parts):
            if isinstance(work, HostedNest):
                yield work
                for body in work.bodies:
                    yield from body.hosted_nests()


def power_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


def power_below(count: int) -> int:
    """The greatest power of two that is at most `count`, or 1."""
    return 1 << max(1, count).bit_length() - 1
