"""If, Loop and Scan.

Each is compiled as a branch or a loop if its shapes allow. Otherwise it is traced: the condition
is read from the data, and only the branch that is taken, or each round that runs, is translated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.files import ModelError
from fusewright.frontends.onnx.rules.registry import Body, Site, rule
from fusewright.frontends.onnx.sizes import VariesInBody
from fusewright.frontends.onnx.trace import Check
from fusewright.frontends.onnx.values import Value
from fusewright.graph import control
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, at_most, leaves_of
from fusewright.graph.nodes import Node, apply, constant, parameter, size_value, where
from fusewright.graph.views import flip, overwrite
from fusewright.operators.shapes import expand_dims, move_axis, select, stack

# From the number of a round and the carried values, to the next ones and then that round's results.
Step = Callable[[Size, Sequence[Value]], list[Value]]
_TRUE = constant(True, DType.bool)


def _nodes(values: Sequence[Value]) -> list[Node]:
    nodes = [x for x in values if isinstance(x, Node)]
    if len(nodes) < len(values):
        raise VariesInBody
    return nodes


def _block(site: Site, results: Sequence[Node], checks: Sequence[Check]) -> control.Block:
    return control.Block(results, [check.is_failed for check in checks], site.trace.origins)


def _passed_on(site: Site, made: list[Node], checks: Sequence[Check]) -> list[Node]:
    """The results of a loop or a branch. Its checks become those of the graph around it."""
    count = len(made) - len(checks)
    for check, is_failed in zip(checks, made[count:], strict=True):
        site.trace.checks.append(replace(check, is_failed=is_failed, subject=is_failed.operands[0]))
    return made[:count]


def _shaped_like(site: Site, following: Sequence[Node], initial: Sequence[Node]) -> list[Node]:
    return [
        site.sizes.conform(x, first.shape) for x, first in zip(following, initial, strict=False)
    ]


def _holds(site: Site, condition: Node) -> bool:
    return bool(site.trace.numbers(site.scalar(condition)))


@rule("If")
def choose(site: Site, condition: Node, *, then_branch: Body, else_branch: Body) -> list[Value]:
    if site.trace.known(condition) is None:
        with suppress(VariesInBody, GraphError):
            blocks, checks = [], []
            for body in (then_branch, else_branch):
                with site.trace.body() as own:
                    blocks.append(_block(site, _nodes(body.run([], "")), own))
                checks += own
            outside = then_branch.outside + else_branch.outside
            made = control.branch(site.scalar(condition), blocks[0], blocks[1], outside)
            return [*_passed_on(site, made, checks)]
    return (then_branch if _holds(site, condition) else else_branch).run([], "")


def repeat(
    site: Site, rounds: Size, initial: Sequence[Value], step: Step, outside: Sequence[Node]
) -> list[Node]:
    """A compiled loop. It gives the carried values, and the results of all rounds stacked."""
    trace, first = site.trace, _nodes(initial)
    counter = control.counter(trace.depth, 1 if rounds == 0 else rounds)
    carried = [parameter(x.shape, x.dtype) for x in first]
    with trace.body() as checks:
        made = _nodes(step(counter, carried))
    if any(counter in leaves_of(size) for x in made for size in x.shape):
        raise VariesInBody
    following, rows = _shaped_like(site, made, first), made[len(first) :]
    empty = [constant(0, row.dtype, [rounds, *row.shape]) for row in rows]
    if rounds == 0:
        return first + empty
    for row, whole in zip(rows, empty, strict=True):
        carried.append(parameter(whole.shape, whole.dtype))
        corner: list[Size] = [counter, *[0] * row.rank]
        following.append(overwrite(carried[-1], expand_dims(row, 0), corner, [1] * whole.rank))
    block = _block(site, following, checks)
    return _passed_on(site, control.loop(counter, carried, first + empty, block, outside), checks)


def _unrolled(
    initial: Sequence[Value], step: Step, goes_on: Callable[[int, Sequence[Value]], bool], rows: int
) -> list[Value]:
    carried, results = list(initial), list[list[Node]]()
    while goes_on(len(results), carried):
        if len(results) >= limits.PIECES:
            raise UnsupportedError(f"its shapes change, and it runs over {limits.PIECES} rounds")
        made = step(len(results), carried)
        carried, results = made[: len(carried)], [*results, _nodes(made[len(carried) :])]
    if rows and not results:
        shapes = _nodes(step(0, carried)[len(carried) :])
        return [*carried, *(constant(0, x.dtype, [0, *x.shape]) for x in shapes)]
    return [*carried, *(stack(parts, 0) for parts in zip(*results, strict=True))]


@rule("Loop", narrow="taken")
def loop(
    site: Site,
    count: Node | None = None,
    condition: Node | None = None,
    *initial: Value,
    body: Body,
) -> list[Value]:
    """The condition is carried as the first value. As in ONNX Runtime, the body's always counts."""
    rows = body.outputs - 1 - len(initial)
    count = count and site.scalar(count)
    first = [site.scalar(condition) if condition else _TRUE, *initial]

    def step(number: Size, carried: Sequence[Value]) -> list[Value]:
        label = f"round {number} > " if isinstance(number, int) else ""
        goes_on, *rest = body.run([size_value(number), *carried], label)
        return [site.scalar(*_nodes([goes_on])), *rest]

    def is_due(number: int, carried: Sequence[Value]) -> bool:
        return _holds(site, *_nodes(carried[:1])) and (not count or number < site.fixed(count)[0])

    with suppress(VariesInBody, GraphError):
        return [*_compiled_loop(site, count, _nodes(first), step, body, rows)[1:]]
    return _unrolled(first, step, is_due, rows)[1:]


def _compiled_loop(
    site: Site, count: Node | None, first: list[Node], step: Step, body: Body, rows: int
) -> list[Node]:
    """Stacked results need the number of rounds beforehand. If only the condition tells that,
    the loop runs once to count them."""
    trace = site.trace
    known = None if count is None else trace.known(count)
    most = None if known is None or at_most(limits.ELEMENTS, known.item()) else known.item()
    counter = control.counter(trace.depth, most)
    carried = [parameter(x.shape, x.dtype) for x in (*first, size_value(0))]
    with trace.body() as checks:
        goes_on, *following = _shaped_like(site, _nodes(step(counter, carried[:-1])), first)
    is_counted = goes_on is carried[0] or trace.known(goes_on)
    if is_counted and not count and trace.known(first[0]):
        raise ModelError("it would never end")
    if is_counted and count:
        if trace.known(first[0]) and most is not None:
            return repeat(
                site, most if site.sizes.at_most(0, most) else 0, first, step, body.outside
            )
        if rows:
            rounds = trace.count(where(first[0], apply("max", count, 0), 0))
            return repeat(site, rounds, first, step, body.outside)
    done = size_value(counter + 1)
    if count:
        first, goes_on = [first[0] & (count > 0), *first[1:]], goes_on & (done < count)
    block = _block(site, [goes_on, *following, done], checks)
    outside = [*body.outside, *filter(None, [count])]
    made = control.loop(
        counter, carried, [*first, size_value(0)], block, outside, is_conditional=True
    )
    *last, rounds_run = _passed_on(site, made, checks)
    return repeat(site, trace.count(rounds_run), first, step, body.outside) if rows else last


@rule("Scan", since=9)
def scan(
    site: Site,
    *operands: Node,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    initial, scanned = operands[:-num_scan_inputs], list(operands[-num_scan_inputs:])
    for k, x in enumerate(scanned):
        x = move_axis(x, scan_input_axes[k] if scan_input_axes else 0, 0)
        x = site.sizes.conform(x, [scanned[0].shape[0] if k else None, *x.shape[1:]])
        scanned[k] = flip(x, 0) if scan_input_directions and scan_input_directions[k] else x
    rounds, rows = scanned[0].shape[0], body.outputs - len(initial)

    def step(number: Size, carried: Sequence[Value]) -> list[Value]:
        if rounds == 0:
            return body.run([*carried, *(constant(0, x.dtype, x.shape[1:]) for x in scanned)], "")
        label = f"round {number} > " if isinstance(number, int) else ""
        return body.run([*carried, *(select(x, 0, number) for x in scanned)], label)

    try:
        made = repeat(site, rounds, initial, step, [*body.outside, *operands])
    except (VariesInBody, GraphError):
        made = _nodes(_unrolled(initial, step, lambda k, _: k < site.sizes.fixed(rounds), rows))
    for k, y in enumerate(made[len(initial) :]):
        y = flip(y, 0) if scan_output_directions and scan_output_directions[k] else y
        made[len(initial) + k] = move_axis(y, 0, scan_output_axes[k] if scan_output_axes else 0)
    return [*made]
