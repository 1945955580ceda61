"""What the CUDA back end hands to the runtime: kernels, and the order to launch them in.

A call's *frame* is a list of 64-bit words: the addresses of the graph's inputs, of its outputs and
of the workspace, then the values of the symbols. Arrays are dense and aligned to 16 bytes, and
none that is written overlaps another. The workspace may hold anything.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.graph.callees.external import ExternalCall
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape, Size, Symbol

Extents = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    """`parameters` are positions in the frame. A launch of no blocks is left out."""

    name: str
    grid: tuple[Size, int, int]
    block: Extents
    parameters: tuple[int, ...]


@dataclass(frozen=True)
class Check:
    """The call ends with this failure of the signature, if a byte of the workspace is set."""

    failure: int
    offset: Size


@dataclass(frozen=True)
class View:
    """A strided array within the memory that a word of the frame points to. It counts bytes."""

    word: int
    dtype: DType
    start: Size
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Multiplication:
    """`result = left @ right` on stacks of matrices, by the library of the caller's arrays."""

    left: View
    right: View
    result: View


@dataclass(frozen=True)
class HostCall:
    """A user's function, which gets the stream. Each buffer is a word of the frame plus bytes."""

    callee: ExternalCall
    buffers: tuple[tuple[int, Size], ...]


Action = Launch | Multiplication | HostCall | Check


@dataclass(frozen=True)
class Launches:
    launches: tuple[Action, ...]
    symbols: tuple[Symbol, ...]
    workspace: Size  # in bytes
    counts_calls: bool = False  # in the module's own memory, so two kernels cannot share one
