"""The factors of each row and step of a register tile, as values of their own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Index, terms_of, total, volume
from fusewright.graph.nodes import topological
from fusewright.kernel.ir import Buffer, Load, Value, Values
from fusewright.llvm.builder import PTR, Reg
from fusewright.llvm.scalar import memory_type
from fusewright.targets.cpu.codegen.place import Place


def opaque(pointer: Reg) -> Reg:
    """LLVM cannot see how this was worked out, so it will not do that again inside a loop."""
    return pointer.fn.emit(PTR, f'call ptr asm "", "=r,0"({pointer})')


class Factors:
    """LLVM will not take a sum apart to move some of it out of a loop. So each load here reads
    from a pointer of its own, which holds all of the offset that the `moving` axes leave alone."""

    def __init__(self, moving: frozenset[Axis]) -> None:
        self._moving, self._values = moving, Values()
        self._starts: dict[tuple[Buffer, DType, Index], Buffer] = {}
        self._made: dict[tuple[object, ...], list[Value]] = {}

    def at(self, factor: Value, point: Mapping[Axis, Index]) -> list[Value]:
        """What it takes to compute the factor with some axes substituted, itself last."""
        point = {axis: index for axis, index in point.items() if axis in factor.axes}
        key = factor, *point.values()
        if key not in self._made:
            moved = self._values.moved(Values().moved(factor, point), {}, self._rebased)
            self._made[key] = topological([moved])
        return self._made[key]

    def with_pointers(self, place: Place) -> Place:
        starts = {
            own: opaque(place.pointers[buffer].offset(memory_type(own.dtype), place.index(start)))
            for (buffer, _, start), own in self._starts.items()
        }
        return replace(place, pointers={**place.pointers, **starts})

    def _rebased(self, value: Value) -> Value | None:
        if not isinstance(value, Load) or value.guarded or value.shift:
            return None
        start = total(
            volume(product) * factor
            for product, factor in terms_of(value.offset).items()
            if product and all(atom.axes.isdisjoint(self._moving) for atom in product)
        )
        key = value.buffer, value.dtype, start  # one array may be read as words and as elements
        own = self._starts.setdefault(key, replace(value.buffer, dtype=value.dtype))
        return self._values.load(own, value.offset - start)
