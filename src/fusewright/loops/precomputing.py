"""Takes work out of a loop that must run in order, where no earlier round bears on that work.

Products with one matrix become one matrix product before the loop. Costly formulas of scalars are
worked out in vectors, a strip of rounds at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.graph.control import counter, stored_nodes
from fusewright.graph.index import (
    Atom,
    Axis,
    Index,
    Size,
    at_most,
    axes_of,
    bind,
    ceil_div,
    coordinates,
    estimate,
    maximum,
    minimum,
    stride,
    substitute,
    volume,
)
from fusewright.graph.nodes import (
    Constant,
    Contract,
    Elementwise,
    Gather,
    Iota,
    Node,
    View,
    cast,
    parameter,
    topological,
    view,
    with_operands,
)
from fusewright.graph.primitives import PRIMITIVES
from fusewright.graph.ranges import is_below
from fusewright.graph.reductions import contract
from fusewright.loops.lanes import Lanes
from fusewright.loops.open_loop import OpenLoop
from fusewright.loops.symbols import holds, is_always_inside

_FEWEST_ROUNDS = 8
_SMALLEST_PRODUCT = 256  # points in one round
_COSTLY = 12  # instructions in one round, from which vectors outweigh a store and a load
_STRIP_NUMBERS = 1 << 10  # added to the number of a counter, for that of its strips
_STRIP = 512  # rounds, whose values stay in the first cache


def with_products_before(loop: OpenLoop) -> OpenLoop:
    if loop.is_conditional or loop.count is None or is_below(loop.count, _FEWEST_ROUNDS):
        return loop
    new: dict[Node, Node] = {}
    made: list[Node] = []
    for node in loop.nodes:
        found = _of_all_rounds(loop, node) if isinstance(node, Contract) else None
        new[node] = found or with_operands(node, (new.get(x, x) for x in node.operands))
        made += [found] if found else []
    return replace(loop.remapped(new), outside=loop.outside | stored_nodes(made)) if made else loop


def _of_all_rounds(loop: OpenLoop, product: Contract) -> Node | None:
    """This round's part of a product with an axis for the rounds.

    A dimension whose ends move is computed over all that it ever covers: about twice the work, at
    many times the speed.
    """
    assert loop.count is not None
    factors = [_as_view(operand) for operand in product.operands]
    views = [factor for factor in factors if factor and factor.operands[0] in loop.outside]
    shape = product.operands[0].shape
    if len(views) < 2 or product not in loop.changing:
        return None
    if holds((shape[axis] for axis in product.axes), loop.counter):
        return None
    at = coordinates(shape)
    starts = [
        _start(views, i, loop.counter) if holds([n], loop.counter) else 0
        for i, n in zip(at, shape, strict=True)
    ]
    ends = [_highest(start + n, loop) for start, n in zip(starts, shape, strict=True)]
    wide = (maximum(loop.count, 0), *ends)
    turn, *spread = coordinates(wide)
    moves = [i - start for i, start in zip(spread, starts, strict=True)]
    rounds: dict[Atom, Index] = {loop.counter: turn}
    operands = [
        view(
            x.operands[0],
            wide,
            [substitute(substitute(i, bind(at, moves)), rounds) for i in x.position],
        )
        for x in views
    ]
    is_reused = any(
        isinstance(x, View) and all(turn not in axes_of(i) for i in x.position) for x in operands
    )
    results = estimate(volume(n for k, n in enumerate(wide, -1) if k not in product.axes))
    is_worth_it = estimate(volume(ends)) >= _SMALLEST_PRODUCT and results <= 2 * loop.largest_array
    is_safe = all(map(is_always_inside, operands)) and all(at_most(0, n) for n in (*starts, *ends))
    covers = all(at_most(a + n, end) for a, n, end in zip(starts, shape, ends, strict=True))
    if not (is_reused and is_worth_it and is_safe and covers):
        return None
    left, right = (cast(operand, product.dtype) for operand in operands)
    whole = contract(left, right, [axis + 1 for axis in product.axes], keepdims=True)
    own = [i + start for i, start in zip(coordinates(product.shape), starts, strict=True)]
    return view(whole, product.shape, [loop.counter, *own])


def _as_view(factor: Node) -> View | None:
    is_widened = isinstance(factor, Elementwise) and factor.primitive == "cast"
    source = factor.operands[0] if is_widened else factor
    return source if isinstance(source, View) else None


def _start(views: Sequence[View], axis: Index, rounds: Atom) -> Size:
    """Where a dimension starts in the array that it runs along, as far as that moves."""
    for index in (index for x in views for index in x.position):
        if isinstance(axis, Axis) and axes_of(index) == {axis} and stride(index, axis) == 1:
            return index - axis if holds([index - axis], rounds) else 0
    return 0


def _highest(size: Size, loop: OpenLoop) -> Size:
    """Of its values in the first round and in the last. The caller proves that it is enough."""
    ends: list[dict[Atom, Index]] = [{loop.counter: 0}, {loop.counter: loop.counter.most or 0}]
    return maximum(*(substitute(size, end) for end in ends))


def with_formulas_in_strips(loop: OpenLoop) -> OpenLoop:
    """A loop over strips, each of which works the formulas out and then runs its rounds."""
    if loop.is_conditional or loop.count is None or is_below(loop.count, _FEWEST_ROUNDS):
        return loop
    free: set[Node] = set(loop.outside)
    for node in loop.nodes:
        is_plain = isinstance(node, Constant | Iota | View | Elementwise | Gather)
        if is_plain and node.size == 1 and free.issuperset(node.operands):
            free.add(node)
    used = {x for node in loop.nodes if node not in free for x in node.operands}.union(
        loop.following
    )
    formulas = [x for x in loop.nodes if x in free and x in used and _cost(x, loop) >= _COSTLY]
    if not formulas or not loop.is_uniform:
        return loop
    tested = [check for check in loop.checks if check in free]
    strip = counter(loop.counter.number + _STRIP_NUMBERS, ceil_div(loop.count, _STRIP))
    length = minimum(_STRIP, loop.count - strip * _STRIP)
    lanes, step = Lanes(loop.counter, strip * _STRIP, length), counter(loop.counter.number, length)
    lanes.run(
        [x for x in topological([*formulas, *tested], loop.outside) if x not in loop.outside], {}
    )
    values = {x: view(lanes.new[x], x.shape, [step, *[0] * x.rank]) for x in formulas}
    carried = [parameter(x.shape, x.dtype) for x in loop.carried]
    inner = loop.at_round(strip * _STRIP + step, loop.carried, values)
    outside = loop.outside | stored_nodes(values.values())
    left = [new for old, new in zip(loop.checks, inner.checks, strict=True) if old not in free]
    results = replace(inner, counter=step, initial=carried, outside=outside, checks=left).close()
    following, failed = results[: len(carried)], iter(results[len(carried) :])
    checks = [lanes.failed(check) if check in free else next(failed) for check in loop.checks]
    return replace(loop, counter=strip, carried=carried, following=following, checks=checks)


def _cost(formula: Node, loop: OpenLoop) -> int:
    nodes = [x for x in topological([formula], loop.outside) if x in loop.changing]
    return sum(PRIMITIVES[x.primitive].cost for x in nodes if isinstance(x, Elementwise))
