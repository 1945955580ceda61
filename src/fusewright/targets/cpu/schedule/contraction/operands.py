"""The two sides of a contraction, and the kernels that copy one into a better layout."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from fusewright.graph.index import (
    Axis,
    Index,
    Size,
    axes_of,
    ceil_div,
    estimate,
    minimum,
    stride,
    substitute,
    volume,
)
from fusewright.graph.nodes import topological
from fusewright.kernel.axes import footprint
from fusewright.kernel.ir import Buffer, Kernel, Load, Position, Store, Value, Values, cost
from fusewright.schedule.tiling import memory_order
from fusewright.system.forks import cached_property
from fusewright.targets.cpu.schedule.contraction.cuts import Box, Cut, dense

_MOST_FIELDS = 4


@dataclass(frozen=True)
class Window:
    """An operand depends on two axes only through `step * outer + dilation * tap`."""

    outer: Axis
    tap: Axis
    step: int
    dilation: int

    @property
    def extent(self) -> Size:
        windows, taps = self.outer.extent, self.tap.extent
        span = self.step * (windows - 1) + abs(self.dilation) * (taps - 1) + 1
        return span * minimum(1, windows) * minimum(1, taps)

    @property
    def _least(self) -> Size:
        return min(0, self.dilation) * (self.tap.extent - 1)

    @property
    def position(self) -> Index:
        """In `range(extent)`."""
        return self.step * self.outer + self.dilation * self.tap - self._least

    def solve(self, position: Axis) -> dict[Axis, Index]:
        """Values of both axes, maybe out of their range, that give this position."""
        windows = pow(self.step, -1, abs(self.dilation))
        taps = (1 - windows * self.step) // self.dilation
        moved = position + self._least
        return {self.outer: moved * windows, self.tap: moved * taps}


@dataclass(frozen=True, eq=False)
class Operand:
    kernel: Kernel
    value: Value
    constants: Collection[Buffer]

    @cached_property
    def values(self) -> list[Value]:
        return topological([self.value])

    @cached_property
    def loads(self) -> list[Load]:
        """The largest first."""
        loads = [value for value in self.values if isinstance(value, Load)]
        return sorted(loads, key=footprint, reverse=True)

    @property
    def main_loads(self) -> list[Load]:
        """The largest, and its like: a word may be put together from several."""
        return [
            x
            for x in self.loads
            if (x.buffer, x.axes) == (self.loads[0].buffer, self.loads[0].axes)
        ]

    @cached_property
    def is_constant(self) -> bool:
        return all(load.buffer in self.constants for load in self.loads)

    @property
    def is_plain(self) -> bool:
        return isinstance(self.value, Load) and not (self.value.guarded or self.value.shift)

    @cached_property
    def is_widened(self) -> bool:
        """Whether it is computed from plain loads that take far less memory than it would."""
        is_regular = not self.windows and not any(x.guarded or x.shift for x in self.loads)
        loaded = sum(map(footprint, self.loads))
        return is_regular and 0 < 1.5 * loaded <= self.elements * self.value.dtype.itemsize

    @cached_property
    def computing_cycles(self) -> float:
        """What a register of it takes besides one plain load."""
        varying = [x for x in self.values if not x.axes.isdisjoint(self.kernel.inner)]
        guards = sum(isinstance(value, Load) and value.guarded for value in varying)
        return max(0, sum(map(cost, varying)) - 1) / 2 + 2 * guards

    def has_fields_along(self, axis: Axis) -> bool:
        is_short = isinstance(axis.extent, int) and axis.extent <= _MOST_FIELDS
        is_loaded = any(axis in load.axes for load in self.loads)
        is_whole = axis not in self.kernel.limits
        return is_short and is_whole and axis in self.value.axes and not is_loaded

    @cached_property
    def order(self) -> list[Axis]:
        """Its axes as they lie in memory, fastest first."""
        regular = memory_order(self.loads[0]) if self.loads else []
        rest = [axis for axis in reversed(self.kernel.axes) if axis in self.value.axes]
        return list(dict.fromkeys((*regular, *rest)))

    @cached_property
    def strides(self) -> dict[Axis, int]:
        """Typical ones of the largest load, along the axes where it has one."""
        found = {axis: stride(load.offset, axis) for load in self.loads[:1] for axis in load.axes}
        return {axis: abs(estimate(step)) for axis, step in found.items() if step}

    def distance(self, axis: Axis) -> int:
        """A stride in bytes, or 0."""
        return self.strides[axis] * self.loads[0].dtype.itemsize if axis in self.strides else 0

    @cached_property
    def windows(self) -> list[Window]:
        """The pairs of axes along which it repeats its elements."""
        indices = [value.index for value in self.values if isinstance(value, Position)]
        indices += [load.offset for load in self.loads]
        free = self.value.axes.difference(self.kernel.limits, *map(axes_of, self._limits))
        pairs = [(a, t) for a in self.kernel.outer for t in self.kernel.inner if {a, t} <= free]
        found = [window for pair in pairs if (window := _window(indices, *pair))]
        windows = []
        for window in sorted(found, key=_share):
            if _share(window) < 1 and {window.outer, window.tap} <= free:
                windows.append(window)
                free -= {window.outer, window.tap}
        return windows

    def window_at(self, tap: Axis) -> Window | None:
        return next((window for window in self.windows if window.tap == tap), None)

    @property
    def _limits(self) -> list[Index]:
        return [limit for axis, limit in self.kernel.limits.items() if axis in self.value.axes]

    @cached_property
    def elements(self) -> int:
        """About how many distinct ones it has."""
        count: float = estimate(volume(axis.extent for axis in self.value.axes))
        for window in self.windows:
            count *= _share(window)
        return int(count)

    def copied(
        self, across: Box, steps: Sequence[Axis], lanes: int, numbers: Iterator[int]
    ) -> tuple[Kernel, Buffer, Index]:
        """A kernel that stores each distinct element once, and where to find the operand then.

        Each tile of the axes in `across` becomes a panel, with a row of whole registers for each
        step. Without any, the elements keep their order.
        """
        order = self.order[::-1]
        if not self.windows:
            order = [a for a in order if a not in steps] + [a for a in steps if a in order]
        source: dict[Axis, Index] = {}  # the operand's axes in the copy's
        found_at: dict[Axis, Index] = {}  # and the reverse
        limits = {axis: end for axis, end in self.kernel.limits.items() if axis in order}
        row: list[Axis] = []
        for window in self.windows:
            position = Axis(next(numbers), window.extent)
            source |= window.solve(position)
            found_at[position] = window.position
            order = [position if a == window.outer else a for a in order if a != window.tap]
            if window.outer in across:
                order = [*(axis for axis in order if axis != position), position]
        for axis in [axis for axis in across if axis in order]:
            cut = Cut.of(axis, across[axis], numbers, limits.pop(axis, None))
            source[axis] = cut.index
            found_at |= cut.inverse
            limits |= cut.limits
            row += cut.within
            order.remove(axis)
            order[:0] = cut.counters
        width = ceil_div(volume(axis.extent for axis in row), lanes) * lanes if row else 1
        offset = dense(order) * width + dense(row)
        buffer = Buffer("packed", self.value.dtype, volume(a.extent for a in order) * width)
        (store,) = Values().copy([Store(buffer, offset, self.value)], source, ())
        kernel = Kernel((*order, *row), (), (store,), limits, self.kernel.origins)
        return kernel, buffer, substitute(offset, found_at)


def _window(indices: Sequence[Index], outer: Axis, tap: Axis) -> Window | None:
    pairs = [(stride(index, outer), stride(index, tap)) for index in indices]
    regular = [(a, t) for a, t in pairs if a is not None and t is not None]
    ratios = [Fraction(estimate(t), estimate(a)) for a, t in regular if estimate(a * t)]
    if len(regular) < len(pairs) or not ratios:
        return None
    step, dilation = ratios[0].denominator, ratios[0].numerator
    holds = all(a * dilation == t * step for a, t in regular)
    return Window(outer, tap, step, dilation) if holds else None


def _share(window: Window) -> float:
    return estimate(window.extent) / max(1, estimate(window.outer.extent * window.tap.extent))
