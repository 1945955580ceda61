"""Runs several rows of a two-dimensional recurrence in one loop: unroll and jam.

Each element of a row waits for the one before, so one row leaves most of a core idle. Where an
element also reads ahead in the row above, each row starts a few columns after that one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.graph.control import Loop, counter
from fusewright.graph.index import Size, at_most, estimate, maximum
from fusewright.graph.nodes import Compound, Node, Result, parameter, topological
from fusewright.loops.dependence import can_jam
from fusewright.loops.open_loop import OpenLoop

_ROWS, _LARGEST_SKEW = 4, 2
_FEWEST_COLUMNS = 16
_LARGEST_BODY = 48  # nodes; a longer round has enough independent work of its own


def jam(loop: OpenLoop) -> list[Node] | None:
    """The loop's results, if all that it does is run a short loop on scalars over its arrays."""
    inner = _only_inner_loop(loop)
    if inner is None or loop.count is None or estimate(loop.count) < 2 * _ROWS:
        return None
    columns = OpenLoop.of(inner, inner.operands)
    if columns.is_conditional or columns.count is None or len(columns.nodes) > _LARGEST_BODY:
        return None
    computed = [x for x in columns.nodes if x.size != 1 and x.operands]
    is_scalar = all(x.operands[-1].size == 1 and x.size == x.operands[0].size for x in computed)
    if not is_scalar or any(isinstance(x, Compound) for x in columns.nodes):
        return None
    if estimate(columns.count) < _FEWEST_COLUMNS or not loop.is_uniform or not columns.is_uniform:
        return None
    for skew in range(_LARGEST_SKEW + 1):
        is_long_enough = not skew or at_most((_ROWS - 1) * skew, columns.count)
        if is_long_enough and can_jam(loop, inner.counter, _ROWS, skew):
            count = maximum(loop.count, 0)
            group = counter(loop.counter.number, count // _ROWS)
            rows = [loop.at_round(_ROWS * group + k, loop.carried) for k in range(_ROWS)]
            jammed = replace(loop, counter=group, following=_jammed(rows, skew))
            return loop.finish(jammed.close(), _ROWS)
    return None


def _only_inner_loop(loop: OpenLoop) -> Loop | None:
    """One that carries all of the outer loop's values, and has no other operand made from them."""
    nests = [x for x in loop.nodes if isinstance(x, Compound)]
    if loop.is_conditional or loop.checks or len(nests) != 1 or not isinstance(nests[0], Loop):
        return None
    inner, others = nests[0], list(nests[0].operands)
    for own, last in zip(loop.carried, loop.following, strict=True):
        if not isinstance(last, Result) or inner.operands[last.number - inner.carried] is not own:
            return None
        others.remove(own)
    is_apart = set(loop.carried).isdisjoint(topological(others, loop.outside))
    return inner if is_apart and not inner.is_parallel and not inner.bodies[0].checks else None


def _jammed(rows: Sequence[OpenLoop], skew: int) -> list[Node]:
    """The outer loop's carried arrays after these rounds of it."""
    arrays: list[Node] = list(rows[0].carried)
    places = [last.number for last in rows[0].following if isinstance(last, Result)]
    nests = [x for row in rows for x in row.nodes if isinstance(x, Loop)]
    loops = [OpenLoop.of(nest, nest.operands) for nest in nests]
    states = [{k: x for k, x in enumerate(own.initial) if k not in places} for own in loops]
    outside = frozenset[Node]().union(*(own.outside for own in loops))

    def run(starts: dict[int, Size], count: Size) -> None:
        """Each row in `starts` does `count` rounds from there."""
        step = counter(loops[0].counter.number, count)
        owners = [(row, k) for row in starts for k in states[row]]
        initial = [*arrays, *(states[row][k] for row, k in owners)]
        carried = [parameter(x.shape, x.dtype) for x in initial]
        current: list[Node] = list(carried[: len(arrays)])
        own: dict[tuple[int, int], Node] = dict(zip(owners, carried[len(arrays) :], strict=True))
        for row, start in starts.items():
            given = dict(zip(places, current, strict=True)) | {k: own[row, k] for k in states[row]}
            done = loops[row].at_round(start + step, [given[k] for k in sorted(given)]).following
            current = [done[k] for k in places]
            own |= {(row, k): done[k] for k in states[row]}
        following = [*current, *own.values()]
        results = OpenLoop(step, carried, initial, following, [], {}, outside).close()
        arrays[:] = results[: len(arrays)]
        for (row, k), result in zip(owners, results[len(arrays) :], strict=True):
            states[row][k] = result

    count, last = loops[0].count, len(rows) - 1
    assert count is not None
    for row in range(last if skew else 0):
        run({row: 0}, (last - row) * skew)
    run({row: (last - row) * skew for row in range(last + 1)}, count - last * skew)
    for row in range(1, last + 1 if skew else 0):
        run({row: count - row * skew}, row * skew)
    return arrays
