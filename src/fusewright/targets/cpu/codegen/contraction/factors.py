"""The factors of each row and step of a register tile, as values of their own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Index, axes_of, leaves_of, terms_of, total, volume
from fusewright.graph.nodes import topological
from fusewright.kernel.ir import Buffer, Load, Value, Values
from fusewright.llvm.builder import PTR, Reg
from fusewright.llvm.scalar import memory_type
from fusewright.targets.cpu.codegen.place import Place


def opaque(pointer: Reg) -> Reg:
    """LLVM cannot see how this was worked out, so it will not do that again inside a loop."""
    return pointer.fn.emit(PTR, f'call ptr asm "", "=r,0"({pointer})')


def _advanced(pointer: Reg, buffer: Buffer, elements: Reg) -> Reg:
    return opaque(pointer.offset(memory_type(buffer.dtype), elements))


def _left_alone(offset: Index, moving: frozenset[Axis]) -> Index:
    """The terms that hold none of these axes, but for the constant one."""
    return total(
        volume(product) * factor
        for product, factor in terms_of(offset).items()
        if product and all(atom.axes.isdisjoint(moving) for atom in product)
    )


class Factors:
    """LLVM will not take a sum apart to move some of it out of a loop. So each load here reads
    from a pointer of its own, which holds all of the offset that the `moving` axes leave alone."""

    def __init__(self, moving: frozenset[Axis]) -> None:
        self._moving, self._values = moving, Values()
        self._starts: dict[tuple[Buffer, DType, Index], Buffer] = {}
        self._bases: dict[Buffer, tuple[Index, Reg]] = {}
        self._made: dict[tuple[object, ...], list[Value]] = {}

    def at(self, factor: Value, point: Mapping[Axis, Index]) -> list[Value]:
        """What it takes to compute the factor with some axes substituted, itself last."""
        point = {axis: index for axis, index in point.items() if axis in factor.axes}
        key = factor, *point.values()
        if key not in self._made:
            moved = self._values.moved(Values().moved(factor, point), {}, self._rebased)
            self._made[key] = topological([moved])
        return self._made[key]

    def hoist(self, place: Place, steps: Collection[Axis]) -> None:
        """Works out, before the loops over several `steps`, what none of them moves.

        With sizes that come with the call, that is a long formula for each row.
        """
        for (buffer, _, start), own in self._starts.items():
            if len(steps) > 1 and leaves_of(start) != axes_of(start):
                fixed = _left_alone(start, frozenset(steps))
                self._bases[own] = fixed, _advanced(place.pointers[buffer], own, place.index(fixed))

    def with_pointers(self, place: Place) -> Place:
        starts = {}
        for (buffer, _, start), own in self._starts.items():
            fixed, base = self._bases.get(own) or (0, place.pointers[buffer])
            starts[own] = _advanced(base, own, place.index(start - fixed))
        return replace(place, pointers={**place.pointers, **starts})

    def _rebased(self, value: Value) -> Value | None:
        if not isinstance(value, Load) or value.guarded or value.shift:
            return None
        start = _left_alone(value.offset, self._moving)
        key = value.buffer, value.dtype, start  # one array may be read as words and as elements
        own = self._starts.setdefault(key, replace(value.buffer, dtype=value.dtype))
        return self._values.load(own, value.offset - start)
