"""Tiles a loop of stencils in time, so that several rounds share one trip through memory.

The rows of the arrays are cut into bands. A statement reads at most `reach` rows away from the one
that it writes, so a band can run many statements alone if each keeps that much further from the
band's ends than the last. A second pass then fills in the wedges that this leaves between bands.
No row is computed twice, and the bands of one pass can run at once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusewright.graph.control import counter, loop, versions, with_sizes
from fusewright.graph.index import (
    Atom,
    Bounded,
    Index,
    Size,
    ceil_div,
    coordinates,
    estimate,
    maximum,
    minimum,
    substitute,
)
from fusewright.graph.nodes import (
    Iota,
    Node,
    constant,
    parameter,
    size_value,
    view,
)
from fusewright.graph.views import as_write, overwrite, window
from fusewright.loops.cpu import Cpu
from fusewright.loops.formulas import Formula, NoMatchError
from fusewright.loops.open_loop import OpenLoop
from fusewright.loops.symbols import holds

_MOST_STATEMENTS, _FARTHEST = 12, 8
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 64  # of a band at a time
_BAND_BYTES, _FEWEST_BANDS, _WANTED_BANDS = 256 << 10, 4, 64
_NUMBERS = 1 << 11  # the first of the counters that are added


class _Statement(NamedTuple):
    """Writes `value` into a carried array. `reads` are the versions that it reads."""

    array: int
    value: Node
    starts: tuple[Size, ...]
    reads: dict[Node, int]


@dataclass(frozen=True)
class _Stencils:
    """`initial` may end with further arrays, which hold results that cannot be written at once."""

    initial: list[Node]
    statements: list[_Statement]
    reach: int


def tile_in_time(given: OpenLoop, cpu: Cpu) -> list[Node] | None:
    """The loop's results, if it only applies stencils, to arrays that outgrow a cache."""
    if given.is_conditional or given.checks or given.count is None:
        return None
    if not all(x.rank for x in given.carried) or not given.is_uniform:
        return None
    try:
        stencils = _read_stencils(given)
    except NoMatchError:
        return None
    tile = _choose_tile(given, stencils, cpu) if stencils.statements else None
    return _tiled(given, stencils, *tile)[: len(given.carried)] if tile else None


def _read_stencils(given: OpenLoop) -> _Stencils:
    """Puts the writes in an order in which each reads only the latest versions."""
    chains = [versions(last)[::-1] for last in given.following]
    if any(chain[-1] is not last for chain, last in zip(chains, given.following, strict=True)):
        raise NoMatchError
    for chain, carried in zip(chains, given.carried, strict=True):
        chain[:0] = [] if chain[0] is carried else [carried]
    numbers = {version: k for k, chain in enumerate(chains) for version in chain}
    if len(numbers) != sum(map(len, chains)) or len(numbers) > len(chains) + _MOST_STATEMENTS:
        raise NoMatchError
    waiting = {x: _statement(given, x, numbers) for chain in chains for x in chain[1:]}
    initial, statements, reach = list(given.initial), list[_Statement](), 1
    while waiting:
        latest = {chain[0] for chain in chains}
        ready = (
            chain
            for chain in chains
            if len(chain) > 1
            and latest.issuperset(waiting[chain[1]][0].reads)
            and not any(
                chain[0] in x.reads for key, (x, _) in waiting.items() if key is not chain[1]
            )
        )
        if not (chain := next(ready, [])):
            raise NoMatchError
        old, (statement, distances) = chain.pop(0), waiting.pop(chain[0])
        reach = max(reach, *distances.values(), 0)
        if distances.get(old) and statement.value.shape[0] != 1:  # it reads rows that it writes
            spare = parameter(old.shape, old.dtype)
            statements.append(statement._replace(array=len(initial)))
            value = window(spare, statement.starts, statement.value.shape, [1] * old.rank)
            statement = statement._replace(value=value, reads={spare: len(initial)})
            initial.append(constant(0, old.dtype, old.shape))
        statements.append(statement)
    return _Stencils(initial, statements, reach)


def _statement(
    given: OpenLoop, version: Node, numbers: dict[Node, int]
) -> tuple[_Statement, dict[Node, int]]:
    """With how many rows away it reads each version."""
    write = as_write(version)
    value, starts = (write.value, write.starts) if write else (version, (0,) * version.rank)
    if write and (
        not write.is_contiguous or write.base not in numbers or holds(starts, given.counter)
    ):
        raise NoMatchError
    at = coordinates(value.shape)
    distances: dict[Node, int] = {}

    def load(source: Node, position: Sequence[Index]) -> Node:
        if source in numbers:
            distance = position[0] - at[0] - starts[0]
            if not isinstance(distance, int) or abs(distance) > _FARTHEST:
                raise NoMatchError
            distances[source] = max(distances.get(source, 0), abs(distance))
        return view(source, value.shape, position)

    leaves = {*given.outside, *numbers} - ({version} if write is None else set())
    value = Formula(value.shape, leaves, load).at(value, at)
    reads = {source: numbers[source] for source in distances}
    return _Statement(numbers[version], value, starts, reads), distances


def _choose_tile(given: OpenLoop, stencils: _Stencils, cpu: Cpu) -> tuple[int, int] | None:
    """The rows of a band, and the rounds that it runs at a time."""
    assert given.count is not None
    rows = max(estimate(array.shape[0]) for array in stencils.initial)
    arrays = [*stencils.initial, *given.outside]
    size = sum(estimate(x.size) * x.dtype.itemsize for x in arrays)
    bands = min(max(size // _BAND_BYTES, _FEWEST_BANDS), _WANTED_BANDS)
    for room in (cpu.l1, cpu.l2 // 2, 4 * cpu.l2):
        height = min(room * rows // max(1, size), rows // bands)
        rounds = min(height // (2 * len(stencils.statements) * stencils.reach), _MOST_ROUNDS)
        fewest = 2 if size > cpu.l3 and room > cpu.l2 else _FEWEST_ROUNDS
        if size > _FEWEST_BANDS * room and min(rounds, estimate(given.count)) >= fewest:
            return height, rounds
    return None


def _tiled(given: OpenLoop, stencils: _Stencils, height: int, rounds: int) -> list[Node]:
    assert given.count is not None
    rows = functools.reduce(maximum, (array.shape[0] for array in stencils.initial))
    block, is_filling = counter(_NUMBERS, ceil_div(given.count, rounds)), counter(_NUMBERS + 1, 2)
    band = counter(_NUMBERS + 2, ceil_div(rows, height) + 1)
    step = counter(given.counter.number, minimum(rounds, given.count - block * rounds))
    counters = block, is_filling, band, step
    levels = [[parameter(x.shape, x.dtype) for x in stencils.initial] for _ in counters]
    arrays: list[Node] = list(levels[-1])
    for number, statement in enumerate(stencils.statements):
        margin = (step * len(stencils.statements) + number) * stencils.reach * (1 - 2 * is_filling)
        ends = band * height + margin, (band + 1 - is_filling) * height - margin
        arrays[statement.array] = _in_rows(
            given, statement, arrays, ends, height, block * rounds + step
        )
    for depth in reversed(range(len(counters))):
        initial = levels[depth - 1] if depth else stencils.initial
        own = counters[depth]
        arrays = loop(own, levels[depth], initial, arrays, given.outside, is_parallel=own is band)
    return arrays


def _in_rows(
    given: OpenLoop,
    statement: _Statement,
    arrays: list[Node],
    ends: tuple[Size, Size],
    height: int,
    turn: Size,
) -> Node:
    """The array after the statement has run on those of its rows that lie between the ends."""
    value, (top, *others) = statement.value, statement.starts
    first = Bounded(_NUMBERS + 3, maximum(value.shape[0], 0), hint=0)
    count = Bounded(_NUMBERS + 4, maximum(value.shape[0], 0) - first, hint=height // 2)
    shape = (count, *value.shape[1:])
    row, *columns = coordinates(shape)
    rounds: dict[Atom, Index] = {given.counter: turn}

    def load(source: Node, position: Sequence[Index]) -> Node:
        source = arrays[statement.reads[source]] if source in statement.reads else source
        if isinstance(source, Iota):
            source = replace(source, index=substitute(source.index, rounds))
        return view(source, shape, [substitute(index, rounds) for index in position])

    leaves = {*given.outside, *statement.reads}
    part = Formula(shape, leaves, load).at(
        value, (first + row if value.shape[0] != 1 else 0, *columns)
    )
    changed = [overwrite(arrays[statement.array], part, [top + first, *others], [1] * len(shape))]
    outside = [*given.outside, *arrays]
    changed = with_sizes({count: size_value(ends[1] - top - first)}, changed, outside)
    return with_sizes({first: size_value(ends[0] - top)}, changed, outside)[0]
