"""Emits the tests that stop a search early. See `schedule.search`."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from fusewright.kernel.ir import Const, Kernel, Store, Total
from fusewright.llvm.builder import I1, I8, Reg
from fusewright.llvm.math.lanes import any_lane
from fusewright.llvm.reducing import combine_all
from fusewright.targets.cpu.codegen.accumulate import Accumulator
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.schedule.search import decisive, mark_of


def is_settled(place: Place, kernel: Kernel) -> Reg:
    """Whether the kernel's only effect would be to mark a flag that is marked already."""
    if (mark := mark_of(kernel)) is None:
        return place.fn.const(I1, False)
    held = place.fn.emit(I8, f"load atomic i8, {place.pointers[mark.buffer]} monotonic, align 1")
    return held.eq(_marked(mark))


def emit_mark(place: Place, mark: Store) -> None:
    """Other threads may be reading the flag, or marking it too."""
    assert mark.condition is not None
    with place.fn.when(place.known[mark.condition].only):
        pointer = place.pointers[mark.buffer]
        place.fn.do(f"store atomic i8 {_marked(mark)}, {pointer} monotonic, align 1")


def are_decided(accumulators: Iterable[Accumulator]) -> Reg:
    """For totals of bools, each of which has all lanes of its accumulator to itself."""

    def is_decided(accumulator: Accumulator) -> Reg:
        assert isinstance(accumulator.total, Total)
        lanes = combine_all([*accumulator.tile.registers.values()], accumulator.combine)
        return any_lane(lanes if decisive(accumulator.total) else ~lanes)

    return combine_all([*map(is_decided, accumulators)], operator.and_)


def _marked(mark: Store) -> int:
    assert isinstance(mark.value, Const)
    return int(mark.value.value)
