"""Accumulators for totals and running values."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from fusewright.kernel.ir import Op, Running, Total, Value
from fusewright.llvm.builder import I1, Function, Reg, Variable
from fusewright.llvm.reducing import (
    add_compensated,
    combine_all,
    combiner,
    corrected,
    neutral,
)
from fusewright.llvm.scalar import fused_multiply_add
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.shuffles import permute
from fusewright.targets.cpu.codegen.tiles import Layout, Tile
from fusewright.targets.cpu.schedule.scans import may_regroup


def factors(total: Total) -> tuple[Value, ...]:
    """What is accumulated: one value, or two whose product is summed."""
    (first, *_) = total.operands
    is_product = isinstance(first, Op) and first.primitive == "mul" and len(total.operands) == 1
    return first.operands if is_product and total.is_float_sum else total.operands


class Accumulator:
    """A variable for each register of a full tile."""

    def __init__(self, fn: Function, total: Total | Running, layout: Layout) -> None:
        self.total, self.layout = total, layout
        self.combine = combiner(total.reducer, total.dtype)
        start = neutral(fn, total, layout.lanes)
        self.variables = {slot: Variable(start) for slot in layout.points}

    @staticmethod
    def after(fn: Function, total: Total, tile: Tile) -> Accumulator:
        """A scalar one, which starts from the total of all a tile's lanes."""
        accumulator = Accumulator(fn, total, Layout((), (), 0, 1))
        (variable,) = accumulator.variables.values()
        variable.value = tile.fold(accumulator.layout, accumulator.combine).only
        return accumulator

    @property
    def tile(self) -> Tile:
        return Tile(self.layout, {slot: v.value for slot, v in self.variables.items()})

    def add(self, place: Place) -> None:
        """Takes in the tile of a place, which at a tail is smaller or cut."""
        assert isinstance(self.total, Total)
        layout = place.layout(self.layout.axes)
        terms = [place.known[value].spread(layout).registers for value in factors(self.total)]
        for slot, points in layout.points.items():
            variable, (first, *second) = self.variables[slot], (term[slot] for term in terms)
            if second and self.total.dtype.is_float:
                more = fused_multiply_add(first, second[0], variable.value)
            elif self.total.reducer in ("max", "min") and variable.value.literal is not None:
                more = first  # nothing has been taken in yet
            else:
                more = self.combine(variable.value, first * second[0] if second else first)
            is_partial = place.is_cut(layout) or len(points) < len(self.layout.points[slot])
            mask = place.mask(layout, points) if is_partial else None
            variable.value = more if mask is None else mask.select(more, variable.value)

    def advance(self, place: Place) -> Tile:
        """The running values of a place's tile, which includes the inner axis."""
        layout = place.layout({*self.layout.axes, *self.total.axes})
        terms = place.known[self.total.operands[0]].spread(layout).registers
        project = layout.projection(self.layout.axes[: self.layout.unrolled])
        results = {}
        for (step, k), term in terms.items():
            variable = self.variables[project(step), k]
            results[step, k] = variable.value = self.combine(variable.value, term)
        return Tile(layout, results)


class LaneScan:
    """A running value whose steps lie across the lanes.

    Where it may be regrouped, each half of a run of lanes takes in the last value of the half
    before it, for ever longer runs (Sklansky's scan). Unlike shifted copies, that keeps a sum of
    positive floats from ever falling.
    """

    def __init__(self, fn: Function, total: Running, lanes: int) -> None:
        self.total, self.combine = total, combiner(total.reducer, total.dtype)
        self.take_in = self._regrouped if may_regroup(total) else self._in_order
        self.carried = Variable(neutral(fn, total, lanes))  # the same in all lanes

    def advance(self, place: Place) -> Tile:
        layout = place.layout(self.total.axes)
        terms = place.known[self.total.operands[0]].spread(layout).registers
        return Tile(layout, {slot: self.take_in(term) for slot, term in terms.items()})

    def _in_order(self, register: Reg) -> Reg:
        lanes, result = register.type.lanes, register
        for lane in range(lanes):
            (term,) = permute([[(register, lane)] * lanes])
            self.carried.value = self.combine(self.carried.value, term)
            is_here = register.fn.vector(I1, [k == lane for k in range(lanes)])
            result = is_here.select(self.carried.value, result)
        return result

    def _regrouped(self, register: Reg) -> Reg:
        lanes, before = register.type.lanes, self.carried.value
        for half in (1 << k for k in range(lanes.bit_length() - 1)):
            (ends,) = permute([[(register, k & -2 * half | half - 1) for k in range(lanes)]])
            is_upper = register.fn.vector(I1, [k & half != 0 for k in range(lanes)])
            register = is_upper.select(self.combine(ends, register), register)
        (last,) = permute([[(register, lanes - 1)] * lanes])
        self.carried.value = self.combine(before, last)
        return self.combine(before, register)


class CompensatedSum:
    """Adds up the sums of blocks, keeping what each addition rounds away.

    Where `is_long` is given and false, there is one block at most, and its sum is the result.
    """

    def __init__(self, fn: Function, total: Total, layout: Layout, is_long: Reg | None) -> None:
        self.fn, self.layout, self.is_long = fn, layout, is_long
        self.high, self.low = Accumulator(fn, total, layout), Accumulator(fn, total, layout)

    def add(self, block: Tile) -> None:
        terms = narrowed(block, self.layout, self.high).registers
        earlier = self.high.tile.registers
        for slot, term in terms.items():
            self.high.variables[slot].value = term
        with self._if_long():
            for slot, term in terms.items():
                self.high.variables[slot].value = earlier[slot]
                add_compensated(self.high.variables[slot], self.low.variables[slot], term)

    def finish(self) -> Tile:
        with self._if_long():
            for slot, high in self.high.variables.items():
                high.value = corrected(high.value, self.low.variables[slot].value)
        return self.high.tile

    def _if_long(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_long is None else self.fn.when(self.is_long, likely=False)


def narrowed(tile: Tile, layout: Layout, accumulator: Accumulator) -> Tile:
    """Combines a tile's registers into those of `layout`: all of them, if that has only one."""
    if tile.layout == layout:
        return tile
    (slot,) = layout.points
    return Tile(layout, {slot: combine_all(list(tile.registers.values()), accumulator.combine)})
