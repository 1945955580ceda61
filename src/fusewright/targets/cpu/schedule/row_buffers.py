"""Chooses the values that wait in a buffer for a later sweep, instead of being computed again."""

from __future__ import annotations

from fusewright.graph.index import volume
from fusewright.kernel.ir import Const, Kernel, Total, Value, cost
from fusewright.kernel.sweeps import needed, sweeps
from fusewright.targets.cpu.schedule.vectors import RegisterTile

STACK_BYTES = 256 << 10
_MOST_BYTES_A_POINT = 16  # where the length of a row is not known
_WORTH_KEEPING = 8  # instructions


def kept_values(kernel: Kernel, tile: RegisterTile) -> tuple[int, ...]:
    """As positions in `Kernel.values`."""
    row = volume(axis.extent for axis in kernel.inner)
    is_static = isinstance(row, int)
    is_one_row_at_a_time = tile.by_row or tile.counts.keys().isdisjoint(kernel.outer)
    if not kernel.inner or not is_one_row_at_a_time or (kernel.is_scan and not is_static):
        return ()
    points = row * (tile.counts[kernel.outer[-1]] if tile.by_row else 1)
    room = STACK_BYTES // max(1, points) if isinstance(points, int) else _MOST_BYTES_A_POINT
    behind: dict[Value, frozenset[Value]] = {}  # what is computed at each point to get a value
    for value in kernel.values:
        is_free = isinstance(value, Const | Total) or value.axes.isdisjoint(kernel.inner)
        behind[value] = (
            frozenset()
            if is_free
            else frozenset({value}).union(*map(behind.__getitem__, value.operands))
        )
    kept: set[Value] = set()
    earlier: set[Value] = set()
    for sweep in sweeps(kernel):
        wanted = set(sweep.roots)
        for value in reversed(needed(kernel, sweep.roots)):
            if value not in wanted or value in kept:
                continue
            is_costly = sum(map(cost, behind[value])) >= _WORTH_KEEPING
            if value in earlier and is_costly and room >= value.dtype.itemsize:
                kept.add(value)
                room -= value.dtype.itemsize
            else:
                wanted.update(value.operands)
        earlier.update(needed(kernel, sweep.roots, frozenset(kept)))
    return tuple(k for k, value in enumerate(kernel.values) if value in kept)
