"""Decodes 4-bit weights by looking them up in a register that holds all 16 possible results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.graph.nodes import topological
from fusewright.kernel.ir import Const, Op, Value
from fusewright.llvm.builder import F32, I32
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.tiles import Tile
from fusewright.targets.cpu.codegen.values import compute_ready

_ENTRIES = 16


def compute_factor(place: Place, values: Sequence[Value]) -> None:
    """`compute_ready`, for all that a factor needs, itself last.

    Where a float differs from lane to lane only through a 4-bit field, its formula is applied to
    the numbers 0 to 15 instead. One permutation then picks each lane's result.
    """
    has_lookup = place.lanes == _ENTRIES and "avx512f" in place.fn.module.features
    field = next(filter(_is_field, values), None) if has_lookup else None
    decoded = field and _last_formula(place, field, values)
    if field and decoded and decoded not in place.known:
        formula = topological([decoded])
        uniform = [x for x in formula if x.axes.isdisjoint(place.packed)]
        compute_ready(place, [*uniform, *topological([field.operands[0]])])
        bits = place.known[field.operands[0]]
        numbers = bits.map(lambda _: place.fn.vector(I32, range(_ENTRIES)))
        tables = replace(place, known={**place.known, field: numbers})
        compute_ready(tables, formula)
        pairs = zip(tables.known[decoded].registers.values(), bits.registers.values(), strict=True)
        name, type = "llvm.x86.avx512.permvar.sf.512", F32.times(_ENTRIES)
        place.known[decoded] = Tile.of(bits.layout, (place.fn.call(name, type, x) for x in pairs))
    compute_ready(place, values)  # LLVM drops the steps that the lookup has made needless


def _is_field(value: Value) -> bool:
    mask = value.operands[-1] if isinstance(value, Op) and value.primitive == "and" else None
    return isinstance(mask, Const) and mask.value == _ENTRIES - 1 and value.dtype.bits == 32


def _last_formula(place: Place, field: Value, values: Sequence[Value]) -> Value | None:
    """The last float32 that depends on the field, and otherwise on what all lanes share."""
    derived = [] if field.axes.isdisjoint(place.packed) else [field]
    for value in values:
        varying = [x for x in value.operands if not x.axes.isdisjoint(place.packed)]
        if isinstance(value, Op) and varying and all(x in derived for x in varying):
            derived.append(value)
    floats = [x for x in derived if x.dtype.is_float and x.dtype.bits == 32]
    return floats[-1] if floats else None
