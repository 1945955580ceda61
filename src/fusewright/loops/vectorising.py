"""Decides what becomes of a loop whose rounds are independent.

One of plain array code becomes array code with one more axis. One that holds loops on scalars runs
a strip of rounds at a time, in vector lanes. Any other is left for threads to share.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright.graph.control import Bind, Block, Loop, Nested, branch, counter, versions
from fusewright.graph.index import (
    Bounded,
    at_most,
    ceil_div,
    estimate,
    flatten,
    maximum,
    minimum,
)
from fusewright.graph.nodes import (
    Constant,
    Contract,
    Elementwise,
    Gather,
    Input,
    Iota,
    Mosaic,
    Node,
    Reduce,
    Result,
    Scan,
    Scatter,
    View,
    parameter,
    size_value,
    topological,
)
from fusewright.graph.ranges import bounded_in, greatest, is_below
from fusewright.graph.views import as_write
from fusewright.loops.accumulations import Accumulation, accumulation, scattering
from fusewright.loops.dependence import rounds_are_apart
from fusewright.loops.lanes import Lanes, LanesDifferError
from fusewright.loops.open_loop import OpenLoop
from fusewright.loops.symbols import (
    holds,
    inner_nodes,
    is_always_inside,
    positions_of,
    step_of,
)

# Points that one kernel may cover. Past these, a loop stays, and can be interrupted between rounds.
_MOST_POINTS, _MOST_PRODUCTS = 1 << 26, 1 << 29
_SMALL_TEMPORARY = 1 << 16  # elements
_LONG_STRIP = 1 << 14  # rounds that only count and accumulate, taken as one array


@dataclass(frozen=True)
class _Roles:
    """The numbers of the carried values, by what the rounds do with them."""

    apart: list[int]
    scattered: list[int]
    accumulated: dict[int, Accumulation]

    @property
    def is_parallel(self) -> bool:
        return not self.scattered and not self.accumulated


def vectorise(loop: OpenLoop, vector_bytes: int) -> list[Node] | bool:
    """The loop's results, or else whether its rounds can run in parallel.

    Without vectors, it makes no strips.
    """
    roles = _roles(loop)
    if roles is None:
        return False
    if loop.is_uniform:
        try:
            if (results := _in_lanes(loop, roles, vector_bytes)) is not None:
                return results
        except LanesDifferError:
            pass
    return roles.is_parallel


def _roles(loop: OpenLoop) -> _Roles | None:
    if loop.is_conditional:
        return None
    roles = _Roles([], [], {})
    for number in range(len(loop.carried)):
        if found := accumulation(loop, number):
            roles.accumulated[number] = found
        elif scattering(loop, number):
            roles.scattered.append(number)
        elif rounds_are_apart(loop, number):
            roles.apart.append(number)
        else:
            return None
    return roles


def _in_lanes(loop: OpenLoop, roles: _Roles, vector_bytes: int) -> list[Node] | None:
    nodes = [inner for node in loop.nodes if node in loop.changing for inner in inner_nodes(node)]
    if any(isinstance(x, Loop) or (isinstance(x, Bind) and not vector_bytes) for x in nodes):
        width = _strip_width(loop, nodes, vector_bytes)
        return _in_strips(loop, roles, width) if width else None
    if _is_limited(loop, nodes):
        return _whole(loop, roles) if _fits(loop, nodes) else None
    return _in_long_strips(loop, roles) if _is_scalar(nodes) else None


def _is_limited(loop: OpenLoop, nodes: Sequence[Node]) -> bool:
    """Whether the rounds are few, or no more than some array has elements."""
    assert loop.count is not None
    most = greatest(loop.count)
    if most is None or (bounded_in(loop.count) and estimate(most) > 2 * loop.largest_array):
        return is_below(loop.count, _LONG_STRIP)
    walks = any(holds(positions_of(x), loop.counter) for x in nodes if not isinstance(x, Iota))
    return walks or not loop.keeps_order or is_below(loop.count, _LONG_STRIP)


def _is_scalar(nodes: Sequence[Node]) -> bool:
    """Whether a round only loads, computes and stores single elements."""
    computed: list[Node] = [node for node in nodes if isinstance(node, Elementwise | Gather)]
    computed += [x.operands[-1] for x in nodes if isinstance(x, Reduce | Scan | Mosaic | Scatter)]
    return all(node.size == 1 for node in computed)


def _fits(loop: OpenLoop, nodes: Sequence[Node]) -> bool:
    """Whether all rounds together need little more memory than their arrays, and not too long."""
    assert loop.count is not None
    rounds = max(1, estimate(loop.count))
    shared = {x for last in loop.following for x in versions(last)[:-1]}
    stored = [
        x
        for x in nodes
        if x not in shared
        and not isinstance(x, View | Constant | Iota | Input | Result)
        and not (isinstance(x, Elementwise) and loop.uses[x] <= 1)
        and not as_write(x)
    ]
    largest = max((estimate(x.size) for x in stored), default=0)
    if rounds * largest > max(_SMALL_TEMPORARY, 2 * loop.largest_array):
        return False
    for node in nodes if loop.keeps_order else ():
        if isinstance(node, Reduce):
            points = loop.count * node.operands[0].size
            limit = _MOST_PRODUCTS if isinstance(node, Contract) else _MOST_POINTS
            if estimate(points) > max(limit, 2 * loop.largest_array):
                return False
    return True


def _strip_width(loop: OpenLoop, nodes: Sequence[Node], vector_bytes: int) -> int:
    """Several vectors hide the latency of a chain of operations. Masks and gathers cost more."""
    if not vector_bytes or not _is_scalar(nodes):
        return 0
    assert loop.count is not None
    lanes = vector_bytes // max((x.dtype.itemsize for x in nodes if x.dtype.is_float), default=8)
    is_masked = any(isinstance(x, Loop) and x.is_conditional for x in nodes)
    width = lanes * (1 if any(_is_strided(x, loop) for x in nodes) else 2 if is_masked else 4)
    while width > lanes and 2 * width > estimate(loop.count):
        width //= 2
    return 0 if width < 2 or at_most(loop.count, width - 1) else width


def _is_strided(node: Node, loop: OpenLoop) -> bool:
    write = as_write(node)
    if not (write or isinstance(node, View)):
        return False
    offset = flatten(write.position if write else positions_of(node), node.operands[0].shape)
    return not any(step_of(offset, loop.counter) == step for step in (0, 1, -1))


def _rounds(loop: OpenLoop, roles: _Roles, lanes: Lanes, before: Sequence[Node]) -> Block:
    """The carried values after the rounds that the lanes do."""
    changed = [*roles.apart, *roles.scattered]
    for k in changed:
        lanes.share(loop.carried[k], loop.following[k], before[k])
    terms = [found.term for found in roles.accumulated.values()]
    needed = topological(
        [*(loop.following[k] for k in changed), *terms, *loop.checks], loop.outside
    )
    lanes.run(
        [x for x in needed if x not in loop.outside and not isinstance(x, Input)], {**loop.origins}
    )
    results = [
        roles.accumulated[k].after(before[k], lanes.spread(roles.accumulated[k].term))
        if k in roles.accumulated
        else lanes.new[last]
        for k, last in enumerate(loop.following)
    ]
    return Block(results, [lanes.failed(check) for check in loop.checks], lanes.origins)


def _whole(loop: OpenLoop, roles: _Roles) -> list[Node]:
    assert loop.count is not None
    block = _rounds(loop, roles, Lanes(loop.counter, 0, loop.count), loop.initial)
    made = topological([*block.results, *block.checks], {*loop.outside, *loop.initial})
    if loop.surely_runs or (at_most(0, loop.count) and all(map(_is_safe_when_empty, made))):
        return [*block.results, *block.checks]
    outside = [*loop.outside, *loop.initial]
    return branch(size_value(loop.count) > 0, block, loop.initial, outside)


def _is_safe_when_empty(node: Node) -> bool:
    if write := as_write(node):
        ends = zip(write.starts, write.value.shape, node.shape, strict=True)
        return write.is_contiguous and all(at_most(0, a) and at_most(a + n, m) for a, n, m in ends)
    return not isinstance(node, Nested) and is_always_inside(node)


def _strips(loop: OpenLoop, roles: _Roles, strip: Bounded, lanes: Lanes) -> list[Node]:
    carried = [parameter(x.shape, x.dtype) for x in loop.carried]
    block = _rounds(loop, roles, lanes, carried)
    strips = replace(loop, counter=strip, carried=carried, following=block.results)
    return replace(strips, checks=block.checks, origins=block.origins).close(roles.is_parallel)


def _in_long_strips(loop: OpenLoop, roles: _Roles) -> list[Node]:
    """The last strip is shorter."""
    assert loop.count is not None
    strip = counter(loop.counter.number, ceil_div(loop.count, _LONG_STRIP))
    length = minimum(_LONG_STRIP, loop.count - strip * _LONG_STRIP)
    return _strips(loop, roles, strip, Lanes(loop.counter, strip * _LONG_STRIP, length))


def _in_strips(loop: OpenLoop, roles: _Roles, width: int) -> list[Node]:
    """Whole strips, and then the rounds that are left over, one by one."""
    assert loop.count is not None
    strip = counter(loop.counter.number, maximum(loop.count, 0) // width)
    results = _strips(loop, roles, strip, Lanes(loop.counter, strip * width, width))
    return loop.finish(results, width, roles.is_parallel)
