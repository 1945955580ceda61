"""Computes a kernel's values on the tile of a place."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Index
from fusewright.kernel.ir import Buffer, Const, Load, Op, Position, Value
from fusewright.llvm.scalar import constant, emit_primitive
from fusewright.targets.cpu.codegen.memory import Access
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.tiles import Tile


def compute_ready(place: Place, values: Iterable[Value]) -> None:
    """Adds to `place.known` each of `values` whose axes and operands are at hand."""
    for value in values:
        is_ready = all(axis in place.bound for axis in value.axes) and all(
            operand in place.known for operand in value.operands
        )
        if (
            is_ready
            and value not in place.known
            and isinstance(value, Const | Load | Op | Position)
        ):
            place.known[value] = _compute(place, value)


def access(place: Place, load: Load) -> Access:
    shift = place.known[load.shift] if load.shift else None
    buffer = load.buffer
    if load.dtype is not buffer.dtype:
        buffer = Buffer(buffer.name, load.dtype, buffer.nbytes // load.dtype.itemsize)
        place = replace(place, pointers={buffer: place.pointers[load.buffer]})
    return Access(place, buffer, load.offset, place.layout(load.axes), shift, load.guarded)


def _compute(place: Place, value: Const | Load | Op | Position) -> Tile:
    if isinstance(value, Load):
        return access(place, value).load()
    layout = place.layout(value.axes)
    if isinstance(value, Const):
        return Tile(layout, {((), 0): constant(place.fn, value.dtype, value.value)})
    if isinstance(value, Position):
        held = layout.points.items()
        return Tile(layout, {slot: place.indices(value.index, layout, ps) for slot, ps in held})
    if layout.packed and (slack := _slack(value)) is not None:
        return Tile.of(
            layout, (place.is_natural(slack, layout, ps) for ps in layout.points.values())
        )
    operands = [place.known[operand].spread(layout).registers for operand in value.operands]
    source = value.operands[-1].dtype
    registers = {
        slot: emit_primitive(value.primitive, [x[slot] for x in operands], source, value.dtype)
        for slot in layout.points
    }
    return Tile(layout, registers)


def _slack(value: Op) -> Index | None:
    """For a comparison of positions, an index that is not negative exactly where it holds."""
    if value.primitive not in ("le", "lt") or value.operands[0].dtype is not DType.int64:
        return None
    low, high = (
        x.index if isinstance(x, Position) else int(x.value) if isinstance(x, Const) else None
        for x in value.operands
    )
    if low is None or high is None or any(isinstance(x, int) and abs(x) >> 62 for x in (low, high)):
        return None
    return high - low - (value.primitive == "lt")
