"""What the CUDA back end hands to the runtime: kernels, and the order to launch them in.

A call's *frame* is a list of 64-bit words: the addresses of the graph's inputs, of its outputs and
of the workspace, then the values of the symbols. Arrays are dense and aligned to 16 bytes, and
none that is written overlaps another. The workspace may hold anything.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.graph.index import Size, Symbol

Extents = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    """`parameters` are positions in the frame. A launch of no blocks is left out.

    `checks` pairs the number of each check that is known afterwards with its place in the
    workspace. If that byte is set, the later launches must not run.
    """

    name: str
    grid: tuple[Size, int, int]
    block: Extents
    parameters: tuple[int, ...]
    checks: tuple[tuple[int, Size], ...] = ()


@dataclass(frozen=True)
class Launches:
    launches: tuple[Launch, ...]
    symbols: tuple[Symbol, ...]
    workspace: Size  # in bytes
