"""Tiles a nest that accumulates into each element of a matrix in order, as syrk does.

    for i: for j in range(start(i), end(i)): for k: c[i, j] = f(c[i, j], i, j, k)

The loop over j may be written as a slice. The loop over k keeps its order, and works on a few rows
and vectors at once, which stay in registers. Elements outside a row's range are masked off.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.graph.control import Loop, branch, counter, loop, versions
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Atom,
    Bounded,
    Index,
    Size,
    at_most,
    bind,
    ceil_div,
    coordinates,
    estimate,
    maximum,
    minimum,
    substitute,
    within,
)
from fusewright.graph.nodes import Iota, Node, Result, parameter, size_value, view, where
from fusewright.graph.views import as_write, overwrite
from fusewright.loops.cpu import Cpu
from fusewright.loops.formulas import Formula, NoMatchError
from fusewright.loops.open_loop import OpenLoop
from fusewright.loops.symbols import holds, step_of

_ROWS = 4  # of a tile
_BLOCK = 16  # rows that one thread takes, and that share a strip of columns in the cache
_FEWEST_STEPS = 8  # of the loop over k
_NUMBERS = 1 << 12  # the first of the counters that are added


@dataclass(frozen=True)
class _Row:
    """What a round writes. `inner` is the loop over its elements, unless it is a slice."""

    row: Size
    start: Size
    end: Size
    last: Node
    inner: OpenLoop | None


def tile_in_registers(given: OpenLoop, cpu: Cpu) -> list[Node] | None:
    """The loop's results, if it has that form and is large enough."""
    if given.is_conditional or given.count is None or given.checks or len(given.carried) != 1:
        return None
    if given.carried[0].rank != 2 or not any(isinstance(x, Loop) for x in given.nodes):
        return None
    try:
        return _tiled(given, _written_row(given), cpu)
    except NoMatchError:
        return None


def _written_row(given: OpenLoop) -> _Row:
    (last,), inner = given.following, None
    if isinstance(last, Result) and isinstance(nest := last.source, Loop):
        inner = OpenLoop.of(nest, nest.operands)
        if inner.count is None or inner.checks or [*inner.initial] != [*given.carried]:
            raise NoMatchError
        (last,) = inner.following
    if not (write := as_write(last)) or not write.is_contiguous or write.value.shape[0] != 1:
        raise NoMatchError
    (row, start), length = write.starts, write.value.shape[1]
    if inner:
        assert inner.count is not None
        start -= inner.counter
        if length != 1 or holds([row, start], inner.counter):
            raise NoMatchError
        length = inner.count
    steps = [step_of(x, given.counter) for x in (row, start, start + length)]
    if steps[0] != 1 or not all(isinstance(step, int) for step in steps):
        raise NoMatchError
    return _Row(row, start, start + length, last, inner)


def _columns(row: _Row, own: Atom, first: Size, last: Size) -> tuple[Size, Size]:
    """The range that covers all rounds from the first to the last."""
    starts, ends = ([substitute(x, {own: i}) for i in (first, last)] for x in (row.start, row.end))
    is_rising = [at_most(0, step_of(x, own)) for x in (row.start, row.end)]
    return starts[not is_rising[0]], ends[is_rising[1]]


def _tiled(given: OpenLoop, row: _Row, cpu: Cpu) -> list[Node]:
    assert given.count is not None
    (matrix,), count = given.carried, given.count
    width = cpu.vector // matrix.dtype.itemsize * cpu.registers // (2 * _ROWS)
    left, right = _columns(row, given.counter, 0, count - 1)
    spare = minimum(count - _BLOCK, right - left - width)
    is_inside = within(row.row, matrix.shape[0]) and at_most(right, matrix.shape[1])
    if estimate(spare) < 0 or not is_inside or not at_most(0, left):
        raise NoMatchError
    block = counter(_NUMBERS, count // _BLOCK)
    top = block * _BLOCK
    bottom = top + _BLOCK + maximum(block + 2 - count // _BLOCK, 0) * (count % _BLOCK)
    start, end = _columns(row, given.counter, top, bottom - 1)
    strip = counter(_NUMBERS + 1, ceil_div(maximum(end - start, 0), width))
    group = counter(_NUMBERS + 2, ceil_div(bottom - top, _ROWS))
    # The last tiles are moved back inside, and do not write what they share with earlier ones.
    nominal = top + group * _ROWS, start + strip * width
    corner = minimum(nominal[0], bottom - _ROWS), minimum(nominal[1], right - width)
    levels = [parameter(matrix.shape, matrix.dtype) for _ in range(3)]
    column = left + Bounded(_NUMBERS + 3, right - left - 1)
    tile = _Tile(given, row, (_ROWS, width), corner, column, left, levels[-1])
    results = [tile.written(nominal)]
    for depth, own in reversed([*enumerate((block, strip, group))]):
        initial = [levels[depth - 1]] if depth else given.initial
        results = loop(own, [levels[depth]], initial, results, given.outside, is_parallel=not depth)
    if at_most(0, spare):
        return results
    outside = [*given.outside, *given.initial]
    return branch(size_value(spare) >= 0, results, given.close(is_parallel=True), outside)


class _Tile:
    """Reads the nest at one element, the loop's row and `column`, and builds it for a tile."""

    def __init__(
        self,
        given: OpenLoop,
        row: _Row,
        shape: tuple[int, int],
        corner: tuple[Size, Size],
        column: Index,
        left: Size,
        matrix: Node,
    ) -> None:
        self.given, self.row, self.shape, self.column = given, row, shape, column
        self.at = [a + i for a, i in zip(corner, coordinates(shape), strict=True)]
        own = column - left
        assert isinstance(own, Bounded)
        self.to_tile: dict[Atom, Index] = {given.counter: self.at[0], own: self.at[1] - left}
        self.to_column: dict[Atom, Index] = {}
        if row.inner:
            self.to_column[row.inner.counter] = column - row.start
        self.starts = [row.row - given.counter + corner[0], corner[1]]
        self.matrix = matrix
        self.old = view(matrix, shape, self._in_tile([row.row, column]))
        self.versions = versions(row.last)
        scope = row.inner or given
        self.sums = [x for x in scope.nodes if isinstance(x, Result)]
        if self.versions[-1] is not scope.carried[0] or len(self.sums) != 1:
            raise NoMatchError
        self.leaves = {*given.outside, *given.carried, *self.versions, *self.sums}
        self.formula = Formula(shape, self.leaves, self._load)
        self.accumulated: dict[tuple[Index, ...], Node] = {}

    def written(self, nominal: tuple[Size, Size]) -> Node:
        """The matrix with the tile's new elements, from the `nominal` corner on."""
        i, j = self.at
        start, end = self._in_tile([self.row.start, self.row.end])
        margins = i - nominal[0], j - nominal[1], j - start, end - 1 - j
        value = self._load(self.row.last, [self.row.row, self.column])
        masks = [Iota(self.shape, DType.int64, (), x) >= 0 for x in margins if not at_most(0, x)]
        value = where(functools.reduce(operator.and_, masks), value, self.old) if masks else value
        if not self.accumulated:
            raise NoMatchError
        return overwrite(self.matrix, value, self.starts, [1, 1])

    def _in_tile(self, position: Sequence[Index]) -> list[Index]:
        return [substitute(index, self.to_tile) for index in position]

    def _load(self, source: Node, given: Sequence[Index]) -> Node:
        position = tuple(substitute(index, self.to_column) for index in given)
        if source in self.versions:
            return self._element(source, position)
        if isinstance(source, Result) and source in self.sums:
            if position not in self.accumulated:
                self.accumulated[position] = self._accumulate(source, position)
            return self.accumulated[position]
        if isinstance(source, Iota):
            index = substitute(source.index, bind(coordinates(source.shape), position))
            index = substitute(index, self.to_column)
            return Iota(self.shape, source.dtype, (), *self._in_tile([index]))
        if source in self.given.outside:
            if not all(map(within, position, source.shape)):
                raise NoMatchError
        elif source in self.given.carried:
            raise NoMatchError
        return view(source, self.shape, self._in_tile(position))

    def _element(self, version: Node, position: tuple[Index, ...]) -> Node:
        """A round may use only the elements that it writes, each for itself."""
        if position != (self.row.row, self.column):
            raise NoMatchError
        if version is self.versions[-1]:
            return self.old
        write, last = as_write(version), as_write(self.row.last)
        if not write or not last or write.position != last.position:
            raise NoMatchError
        return self.formula.at(
            write.value, (0, 0 if self.row.inner else self.column - self.row.start)
        )

    def _accumulate(self, result: Result, position: tuple[Index, ...]) -> Node:
        nest = result.source
        if (
            not isinstance(nest, Loop)
            or nest.carried != 1
            or nest.is_conditional
            or self.accumulated
        ):
            raise NoMatchError
        steps, total = OpenLoop.of(nest, nest.operands), parameter(self.shape, result.dtype)
        if steps.count is None or steps.checks or estimate(steps.count) < _FEWEST_STEPS:
            raise NoMatchError
        if any(holds([steps.count], x) for x in (*self.to_tile, *self.to_column)):
            raise NoMatchError

        def load(source: Node, at: Sequence[Index]) -> Node:
            if source is not steps.carried[0]:
                return self._load(source, at)
            if tuple(at) != position:
                raise NoMatchError
            return total

        initial = self.formula.at(steps.initial[0], position)
        step = Formula(self.shape, {*self.leaves, *steps.carried}, load)
        following = step.at(steps.following[0], position)
        outside = [*self.given.outside, self.matrix]
        return loop(steps.counter, [total], [initial], [following], outside)[0]
