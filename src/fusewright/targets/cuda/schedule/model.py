"""A GPU schedule: for each axis, the part that one block covers, and how its threads share that.

Along an axis, thread t of `threads` holds `unroll` groups of `lanes` neighbouring points. Its
group u starts at `(u * threads + t) * lanes`, so neighbouring threads touch neighbouring memory.
The tiles of an outer axis go to different blocks; those of the inner axis follow in a loop.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Size
from fusewright.kernel.ir import Invocation, Kernel, Load, Store, Total, Value
from fusewright.schedule.matrices import Matrices
from fusewright.schedule.tiling import tile_count

WARP = 32
ACCESS_BYTES = 16  # of the widest load or store, and the alignment of every buffer
SHARED_BYTES = 48 << 10  # what a block may declare statically
MOST_BLOCKS = (1 << 31) - 1  # of a grid
WAVES = 4  # blocks for each multiprocessor, before a block is given more to do


@dataclass(frozen=True)
class Gpu:
    capability: int = 80  # 10 * major + minor
    multiprocessors: int = 108


@dataclass(frozen=True)
class Budget:
    """What the kernels of one program are scheduled for. `threads` is a power of two."""

    gpu: Gpu
    threads: int
    float_atomics: bool = False  # also the caller's word that an input which gets a sum is zero
    vendor_products: bool = False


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
class Part:
    """Work for a range of blocks. `chosen` is 1, or 0 at sizes that another part is made for.

    For an invocation it is the number of blocks.
    """

    work: Schedule | ProductSchedule | LibraryProduct | Invocation
    chosen: Size = 1

    @property
    def step(self) -> Kernel | Invocation:
        return self.work if isinstance(self.work, Invocation) else self.work.kernel

    @property
    def blocks(self) -> Size:
        tiles = self.work.tiles if isinstance(self.work, Schedule | ProductSchedule) else {}
        return self.chosen * tile_count(tiles)

    def __str__(self) -> str:
        if isinstance(self.work, LibraryProduct):
            return "by the vendor's library"
        how = "" if isinstance(self.work, Invocation) else f"; {self.work}"
        return f"{self.blocks} blocks{how}"


def power_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


def power_below(count: int) -> int:
    """The greatest power of two that is at most `count`, or 1."""
    return 1 << max(1, count).bit_length() - 1
