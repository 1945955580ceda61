"""How much of the unified buffer a body needs for given tile sizes."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis
from fusewright.kernel.ir import Store
from fusewright.targets.ascend.schedule.device import BLOCK_BYTES
from fusewright.targets.ascend.schedule.tiles import (
    Body,
    Instruction,
    Loop,
    Tile,
    instructions,
    unit_axis,
)

_TRANSPOSED_SQUARE = 16  # the unit transposes squares of this many elements a side


def alignments(body: Body) -> dict[Axis, int]:
    """What each axis is padded to a multiple of, so that every row starts on a block."""
    result: dict[Axis, int] = {}
    for instruction in instructions(body):
        least = _TRANSPOSED_SQUARE if instruction.opcode == "transpose" else 1
        for tile in instruction.tiles:
            if len(tile.axes) > 1 and tile.dtype is not DType.bool:
                row = tile.axes[-1]
                result[row] = max(result.get(row, 1), least, BLOCK_BYTES // tile.dtype.itemsize)
    return result


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Footprint:
    """The lifetimes of a body's tiles. Those that DMA moves have two places each, for good, so
    that the next one can be on its way while this one is worked on."""

    def __init__(self, body: Body) -> None:
        self._steps = list(instructions(body))
        self._first: dict[Tile, int] = {}
        self._last: dict[Tile, int] = {}
        steps = itertools.count()
        for item in body:
            numbered = [(next(steps), x) for x in instructions((item,))]
            start, end = numbered[0][0], numbered[-1][0]
            for step, instruction in numbered:
                for tile in instruction.tiles:
                    is_carried = self._first.setdefault(tile, step) < start
                    self._last[tile] = end if is_carried and isinstance(item, Loop) else step
        self._moved = {x.tiles[0] for x in self._steps if x.opcode in ("load", "store")}
        self._is_spread = any(map(_stores_singly, self._steps))

    def peak(self, padded: Mapping[Axis, int]) -> int:
        """In bytes."""
        changes: Counter[int] = Counter()
        for tile, first in self._first.items():
            size = self._size(tile, padded)
            if tile in self._moved:
                changes[0] += 2 * size
            else:
                changes[first] += size
                changes[self._last[tile] + 1] -= size
        live = itertools.accumulate(changes[step] for step in range(len(self._steps)))
        return max(n + self._working(x, padded) for n, x in zip(live, self._steps, strict=True))

    def _size(self, tile: Tile, padded: Mapping[Axis, int]) -> int:
        bits = 1 if tile.dtype is DType.bool else tile.dtype.bits
        elements = math.prod(tile.shape(padded))
        if self._is_spread:
            return elements * BLOCK_BYTES
        return round_up(elements * bits, 8 * BLOCK_BYTES) // 8

    def _working(self, instruction: Instruction, padded: Mapping[Axis, int]) -> int:
        """An upper bound on what the vendor's routine for an instruction takes besides."""
        largest = max(self._size(tile, padded) for tile in instruction.tiles)
        if instruction.opcode in ("reduce", "broadcast", "transpose"):
            return 2 * largest
        return largest if any(x.dtype.is_integer for x in instruction.operands) else BLOCK_BYTES


def _stores_singly(instruction: Instruction) -> bool:
    """A store whose elements lie apart takes each from a block of its own. The vendor's passes
    then spread out the tiles that it is computed from as well."""
    if not isinstance(store := instruction.detail, Store):
        return False
    axes = instruction.tiles[0].axes
    return bool(axes) and unit_axis(store.offset, axes) is None
