"""The order of the rewrites. Inner loops go first, since each may leave its outer one simpler."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.graph.control import (
    Bind,
    Loop,
    Nested,
    branch,
    nested_in,
    opened,
    results_of,
    stored_nodes,
    with_sizes,
)
from fusewright.graph.index import at_most, estimate
from fusewright.graph.nodes import (
    Compound,
    Constant,
    Elementwise,
    Graph,
    Iota,
    Node,
    Result,
    View,
    constant,
    with_operands,
)
from fusewright.graph.simplify import simplify
from fusewright.loops.branches import as_selections
from fusewright.loops.cpu import Cpu
from fusewright.loops.forwarding import forward_stores
from fusewright.loops.jamming import jam
from fusewright.loops.layouts import choose_layouts
from fusewright.loops.open_loop import OpenLoop
from fusewright.loops.pairing import double_buffered, in_pairs, swaps_arrays
from fusewright.loops.precomputing import with_formulas_in_strips, with_products_before
from fusewright.loops.promotion import promote
from fusewright.loops.pruning import prune
from fusewright.loops.register_tiling import tile_in_registers
from fusewright.loops.symbols import is_always_inside
from fusewright.loops.time_tiling import tile_in_time
from fusewright.loops.vectorising import vectorise

_MOST_UNROLLED = 100  # nodes


def optimise_loops(graph: Graph, cpu: Cpu | None = None) -> Graph:
    """Without a `cpu`, it does only what suits every target."""
    if not any(isinstance(node, Nested) for node in graph.nodes()):
        return graph
    pruned = prune(graph)
    # The caller has been told which inputs are written, so each keeps its update.
    values: dict[Node, Node] = dict(pruned.updates)
    updates = tuple((target, values.get(target, target)) for target, _ in graph.updates)
    graph = _optimised(replace(pruned, updates=updates), cpu)
    return _forwarded(choose_layouts(graph)) if cpu else graph


def _forwarded(graph: Graph) -> Graph:
    """It comes last, since the scalars that it adds would hide a loop's plain form."""

    def rewritten(node: Nested, operands: Sequence[Node]) -> list[Node]:
        node = replace(node, bodies=tuple(map(_forwarded, node.bodies)), operands=tuple(operands))
        if isinstance(node, Loop) and not node.is_parallel:
            loop = OpenLoop.of(node, operands)
            if (forwarding := forward_stores(loop)) is not loop:
                results = forwarding.close()
                return [*results[: node.carried], *results[len(forwarding.carried) :]]
        return results_of(node)

    return _map_nests(graph, rewritten)


def _optimised(graph: Graph, cpu: Cpu | None) -> Graph:
    graph = _map_nests(simplify(graph), _reopened)

    def rewritten(node: Nested, operands: Sequence[Node]) -> list[Node]:
        if cpu and isinstance(node, Loop) and _holds_two_loops(node):
            # The middle loop must not be cut into strips before the tiling has seen it.
            plain = replace(node, bodies=(_optimised(node.bodies[0], None),))
            if tiled := tile_in_registers(OpenLoop.of(plain, operands), cpu):
                return tiled
        node = replace(node, bodies=tuple(_optimised(x, cpu) for x in node.bodies))
        if isinstance(node, Loop):
            return _loop(OpenLoop.of(node, operands), cpu)
        return _reopened(node, operands, may_select=True)

    return simplify(_map_nests(graph, rewritten))


def _holds_two_loops(loop: Loop) -> bool:
    """One inside the other, and nothing else that nests."""
    inner = nested_in(loop.bodies[0])
    is_pair = len(inner) == 2 and all(isinstance(x, Loop) for x in inner)
    return is_pair and loop.keeps_order and bool(nested_in(inner[0].bodies[0]))


def _map_nests(graph: Graph, rewrite: Callable[[Nested, Sequence[Node]], list[Node]]) -> Graph:
    """`rewrite` gives the results of a nest on new operands."""
    new: dict[Node, Node] = {}
    results: dict[Node, list[Node]] = {}
    for node in graph.nodes():
        if isinstance(node, Nested):
            results[node] = rewrite(node, [new[operand] for operand in node.operands])
        elif isinstance(node, Result) and node.source in results:
            new[node] = results[node.source][node.number]
        else:
            new[node] = with_operands(node, (new[operand] for operand in node.operands))
    return graph.remapped(new)


def _reopened(node: Nested, operands: Sequence[Node], may_select: bool = False) -> list[Node]:
    """Cuts it out again, so that constants and views move in, and known paths are taken."""
    passed = [constant(False, dtype) for _, dtype in node.results[node.first_check :]]
    if isinstance(node, Loop):
        loop = OpenLoop.of(node, operands)
        if loop.count is not None and at_most(loop.count, 0):
            return [*loop.initial, *passed]
        if loop.count == 1 and _can_unroll(loop):
            return _unrolled(loop)
        return loop.close()
    controls, arguments = operands[: len(node.controls)], operands[len(node.controls) :]
    blocks = [opened(node, number, arguments) for number in range(len(node.bodies))]
    if isinstance(node, Bind):
        return with_sizes(dict(zip(node.sizes, controls, strict=True)), blocks[0], arguments)
    then, otherwise = blocks
    if isinstance(condition := controls[0], Constant):
        if condition.value:
            return [*then.results, *then.checks, *passed[len(then.checks) :]]
        return [*otherwise.results, *passed[: len(then.checks)], *otherwise.checks]
    selected = as_selections(condition, blocks, stored_nodes(arguments)) if may_select else None
    return selected or branch(condition, then, otherwise, arguments)


def _loop(loop: OpenLoop, cpu: Cpu | None) -> list[Node]:
    if _can_unroll(loop) and swaps_arrays(loop):
        return in_pairs(loop, lambda pairs: _as_loop(pairs, cpu, is_parallel=False))
    if tiled := cpu and tile_in_registers(loop, cpu):
        return tiled
    finishing = {}
    for number in range(len(loop.carried)):
        if promoted := promote(loop, number):
            loop, finishing[number] = promoted
    results = vectorise(loop, cpu.vector if cpu else 0)
    if isinstance(results, bool):
        results = _as_loop(loop, cpu, is_parallel=results)
    return [finishing[k](x) if k in finishing else x for k, x in enumerate(results)]


def _as_loop(loop: OpenLoop, cpu: Cpu | None, is_parallel: bool) -> list[Node]:
    if _is_short(loop):
        return _unrolled(loop)
    loop = with_products_before(_hoisted(loop))
    if is_parallel or cpu is None:
        return loop.close(is_parallel)
    if results := tile_in_time(loop, cpu) or jam(loop):
        return results
    if _can_unroll(loop) and (buffered := double_buffered(loop)):
        return in_pairs(buffered, OpenLoop.close)[: len(loop.carried)]
    return with_formulas_in_strips(loop).close()


def _can_unroll(loop: OpenLoop) -> bool:
    return not loop.is_conditional and loop.is_uniform


def _is_short(loop: OpenLoop) -> bool:
    """A few rounds on scalars. Written out, they let the loop around become array code."""
    is_small = isinstance(loop.count, int) and loop.count * len(loop.nodes) <= _MOST_UNROLLED
    is_scalar = all(x.size == 1 and not isinstance(x, Compound) for x in loop.nodes)
    return is_small and is_scalar and _can_unroll(loop)


def _unrolled(loop: OpenLoop) -> list[Node]:
    assert isinstance(loop.count, int)
    rounds = [loop.at_round(0, loop.initial)]
    for number in range(1, loop.count):
        rounds.append(loop.at_round(number, rounds[-1].following))
    checks = zip(*(done.checks for done in rounds), strict=True)
    return [*rounds[-1].following, *(functools.reduce(operator.or_, alike) for alike in checks)]


def _hoisted(loop: OpenLoop) -> OpenLoop:
    """Computes beforehand the arrays that are the same in all rounds. LLVM moves the scalars."""
    movable: dict[Node, int] = {}  # with the size of the largest array that each is made from
    for node in loop.nodes:
        is_safe = not isinstance(node, Compound) and (loop.surely_runs or is_always_inside(node))
        inside = [x for x in node.operands if x not in loop.outside]
        if node not in loop.changing and is_safe and all(x in movable for x in inside):
            movable[node] = max(
                (movable.get(x, estimate(x.size)) for x in node.operands), default=0
            )
    hoisted = {
        node
        for node, source in movable.items()
        if not isinstance(node, View | Constant | Iota)
        and (not isinstance(node, Elementwise) or 1 < estimate(node.size) <= source)
    }
    return replace(loop, outside=loop.outside | hoisted)
