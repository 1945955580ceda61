"""Emits the test of whether a block of a scatter takes an update. See `Schedule.ranges`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusewright.graph.index import Axis, estimate
from fusewright.graph.nodes import topological
from fusewright.kernel.ir import Store
from fusewright.llvm.builder import I64, Reg, Variable
from fusewright.targets.cpu.codegen.blocks import Stretch
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.values import compute_ready

_BATCH = 256  # indices that are sifted at a time
_FEWEST_SIFTED = 32


@dataclass(frozen=True)
class Destinations:
    """The ranges of a scatter's destinations that a run of blocks writes."""

    store: Store
    ranges: Stretch

    def include(self, place: Place) -> Reg:
        """Whether the update at a place is for one of them."""
        assert self.store.condition is not None
        index, count = (place.known[x].only for x in self.store.condition.operands)
        parts, ends = estimate(self.ranges.loop.axis.extent), (self.ranges.start, self.ranges.stop)
        first, end = ((count * place.index(x)).binary("udiv", parts) for x in ends)
        return (index - first).compare("ult", end - first)

    def sifts(self, place: Place, axis: Axis) -> bool:
        """Whether the loop over an axis is long, and the last that the index depends on."""
        assert self.store.shift is not None
        is_last = self.store.shift.axes - place.bound.keys() == {axis}
        return is_last and estimate(axis.extent) >= _FEWEST_SIFTED

    def sift(self, place: Place, stretch: Stretch, visit: Callable[[Reg], None]) -> None:
        """Visits the steps whose updates it includes. They are listed first, without a jump, since
        a jump on each index would be mispredicted half the time."""
        assert self.store.condition is not None
        fn, stop, listed = place.fn, place.index(stretch.stop), place.fn.alloca(8 * _BATCH)
        with fn.loop(place.index(stretch.start), stop, _BATCH) as first:
            count = Variable(fn.const(I64, 0))
            with fn.loop(first, (first + _BATCH).intrinsic("smin", stop)) as step:
                inside = place.at(stretch.loop.axis, step)
                compute_ready(inside, topological([self.store.condition]))
                listed.offset(I64, count.value).store(step)
                count.value += self.include(inside).convert("zext", I64)
            fn.variables.remove(count)
            with fn.loop(0, count.value) as number:
                visit(listed.offset(I64, number).load(I64))
