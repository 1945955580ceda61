"""Loops, branches and sizes that come from data: the nodes whose bodies are graphs.

A front end builds a body out of ordinary nodes, which may read any node from around it, and then
calls `loop`, `branch` or `with_sizes`. Those cut the body out at the nodes listed as `outside`,
which are computed once, beforehand. Anything else that the body reads, down to the inputs, is
computed inside it. Listing a node that the body does not read does no harm.

    k = counter(0, n)
    total = parameter((), x.dtype)
    (result,) = loop(k, [total], [constant(0, x.dtype)], [total + view(x, (), [k])])

Each function returns the results, and then one bool for each of the body's `checks`. The caller
lists those among the checks of the graph or the body around, alone or joined with `|`, and the
program stops at the first that is true. A check does not guard the nodes beside it: a view must
stay in bounds whenever its body runs, so a position that may not is read with `take`, or inside
a branch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Bounded, Size, at_most, estimate, leaves_of
from fusewright.graph.nodes import (
    Compound,
    Constant,
    Elementwise,
    Graph,
    Input,
    Iota,
    Mosaic,
    Node,
    Result,
    Results,
    Scatter,
    View,
    cast,
    parameter,
    topological,
    with_operands,
)
from fusewright.graph.views import reshape, without_reshape

_TYPICAL_ROUNDS = 64  # of a loop that only its condition ends


@dataclass(frozen=True, eq=False, repr=False)
class Nested(Compound):
    """The operands are the control values, the captured nodes, and the `carried` ones.

    A body's inputs are all but the control values, and its `updates` are to carried ones. The
    results are the carried values, the body's outputs, and the checks of each body in turn.
    """

    bodies: tuple[Graph, ...]

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def controls(self) -> tuple[Node, ...]:
        return self.operands[: len(self.operands) - len(self.bodies[0].inputs)]

    @property
    def arguments(self) -> tuple[Node, ...]:
        """What the inputs of a body stand for."""
        return self.operands[len(self.controls) :]

    @property
    def symbols(self) -> tuple[Bounded, ...]:
        """Those that have a value only inside the bodies."""
        return ()

    @property
    def first_check(self) -> int:
        return self.carried + len(self.bodies[0].outputs)


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Nested):
    """Runs its body for each value of the counter, from 0 to `counter.most`.

    If it `is_conditional`, the first carried value is a bool that must hold before each round.
    Unless it `keeps_order`, floats that it accumulates may be combined in any order. The compiler
    marks it `is_parallel` once it has proved that no round touches what another writes.
    """

    counter: Bounded
    is_conditional: bool = False
    keeps_order: bool = True
    is_parallel: bool = False

    @property
    def symbols(self) -> tuple[Bounded, ...]:
        return (self.counter,)


@dataclass(frozen=True, eq=False, repr=False)
class If(Nested):
    """Runs the first body if its control value, a bool, is true, and otherwise the second."""


@dataclass(frozen=True, eq=False, repr=False)
class Bind(Nested):
    """Runs its body once. Each of `sizes` is a control value, moved into that symbol's range."""

    sizes: tuple[Bounded, ...]

    @property
    def symbols(self) -> tuple[Bounded, ...]:
        return self.sizes


@dataclass(frozen=True)
class Block:
    """A body before it is cut out: what it gives, and the bool scalars that make it fail."""

    results: Sequence[Node]
    checks: Sequence[Node] = ()
    origins: Mapping[Node, str] = field(default_factory=dict)


def counter(number: int, count: Size | None) -> Bounded:
    """The counter of a loop of `count` rounds, or of none if that is negative.

    `number` must differ from those of the loops and bound sizes around it: the depth will do.
    With None for a count, only the loop's condition ends it.
    """
    if count is None:
        return Bounded(number, None, hint=_TYPICAL_ROUNDS // 2)
    return Bounded(number, count - 1, hint=max(0, estimate(count) // 2))


def loop(
    counter: Bounded,
    carried: Sequence[Input],
    initial: Sequence[Node],
    following: Block | Sequence[Node],
    outside: Collection[Node] = (),
    is_conditional: bool = False,
    keeps_order: bool = True,
    is_parallel: bool = False,
) -> list[Node]:
    """What the `carried` parameters hold after the last round.

    They start as `initial`, and each round gives their `following` values. A carried array that
    is changed by `overwrite` or a scatter is changed in place.
    """
    block = _as_block(following)
    for own, first, later in zip(carried, initial, block.results, strict=True):
        _check_alike(own, first, "a loop's carried value")
        _check_alike(own, later, "a loop's carried value")
    if is_conditional and (carried[0].shape, carried[0].dtype) != ((), DType.bool):
        raise GraphError(f"a loop's condition must be one bool, not {carried[0]}")
    if counter.most is None and not is_conditional:
        raise GraphError("a loop needs a count or a condition")
    captured = _captured([block], outside, carried)
    body = _cut(block, captured, carried, len(carried))
    parts = (*captured, *initial), _results(initial, [body]), len(carried), (body,)
    return results_of(
        Loop((), DType.bool, *parts, counter, is_conditional, keeps_order, is_parallel)
    )


def branch(
    condition: Node,
    then: Block | Sequence[Node],
    otherwise: Block | Sequence[Node],
    outside: Collection[Node] = (),
) -> list[Node]:
    """The results of one of two blocks, which agree in their shapes and types."""
    blocks = [_as_block(then), _as_block(otherwise)]
    for a, b in zip(*(block.results for block in blocks), strict=True):
        _check_alike(a, b, "a branch's result")
    controls = (reshape(cast(condition, DType.bool), ()),)
    return _run_once(If, controls, blocks, outside)


def with_sizes(
    sizes: Mapping[Bounded, Node], block: Block | Sequence[Node], outside: Collection[Node] = ()
) -> list[Node]:
    """The results of a block in which each symbol has the value of an integer scalar.

    A value outside the symbol's range is moved to the nearest end. Scratch memory is reserved for
    the greatest value, so a symbol that sizes any needs a `most`. No result's shape may hold one.
    """
    if not all(x.most is None or at_most(x.least, x.most) for x in sizes):
        raise GraphError("a size from data needs a range that is never empty")
    controls = tuple(reshape(cast(value, DType.int64), ()) for value in sizes.values())
    return _run_once(partial(Bind, sizes=tuple(sizes)), controls, [_as_block(block)], outside)


def results_of(node: Nested) -> list[Node]:
    inner = {x for body in node.bodies for y in nested_in(body) for x in y.symbols}
    if {x.number for x in inner} & {x.number for x in node.symbols}:
        raise GraphError("a loop or a bound size has the number of one around it")
    if any(not leaves_of(n).isdisjoint(node.symbols) for shape, _ in node.results for n in shape):
        raise GraphError("a result's shape depends on a size that is known only inside its body")
    return [Result(shape, dtype, (node,), k) for k, (shape, dtype) in enumerate(node.results)]


def nested_in(graph: Graph) -> list[Nested]:
    """The graph's loops, branches and bindings, at all depths."""
    own = [node for node in graph.nodes() if isinstance(node, Nested)]
    return [*own, *(inner for node in own for body in node.bodies for inner in nested_in(body))]


def map_bodies(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """Rewrites the bodies of the graph's own nested nodes."""
    if not any(isinstance(node, Nested) for node in graph.nodes()):
        return graph
    return graph.mapped(
        lambda _, x: replace(x, bodies=(*map(rewrite, x.bodies),)) if isinstance(x, Nested) else x
    )


def base_of(node: Node) -> Node | None:
    """The node of which this one is a changed version, and whose memory it could take over."""
    if isinstance(node, Scatter) or (isinstance(node, Mosaic) and node.is_layered):
        return without_reshape(node.operands[0])
    if isinstance(node, Result) and node.number < node.source.carried:
        return without_reshape(node.source.operands[node.number - node.source.carried])
    return None


def versions(node: Node) -> list[Node]:
    """The node, the one that it is a changed version of, and so on."""
    found = [without_reshape(node)]
    while (base := base_of(found[-1])) is not None:
        found.append(base)
    return found


def substituted(roots: Sequence[Node], known: dict[Node, Node]) -> list[Node]:
    """The roots, made from what `known` has in place of some nodes. It gains all the others."""
    for node in topological(roots, stop=known):
        if node not in known:
            known[node] = with_operands(node, (known[operand] for operand in node.operands))
    return [known[root] for root in roots]


def opened(node: Nested, number: int, arguments: Sequence[Node]) -> Block:
    """A body on other nodes for its inputs. It gives the carried values, and then its outputs."""
    body = node.bodies[number]
    updated: dict[Node, Node] = dict(body.updates)
    carried = body.inputs[len(body.inputs) - node.carried :]
    new: dict[Node, Node] = dict(zip(body.inputs, arguments, strict=True))
    results = substituted([*(updated.get(x, x) for x in carried), *body.outputs], new)
    checks = substituted(body.checks, new)
    return Block(results, checks, {new[x]: text for x, text in body.origins.items() if x in new})


def stored_nodes(outside: Iterable[Node]) -> set[Node]:
    """What a body loads. Views, constants and counts cost nothing, so it makes its own."""
    stored: set[Node] = set()
    for node in outside:
        while isinstance(node, View):
            (node,) = node.operands
        if not isinstance(node, Constant | Iota | Compound):
            stored.add(node)
    return stored


def is_body_check(node: Node) -> bool:
    """Whether it is the result of a body's check."""
    source = node.source if isinstance(node, Result) else None
    return (
        isinstance(node, Result)
        and isinstance(source, Nested)
        and node.number >= source.first_check
    )


def alternatives(check: Node) -> list[Node]:
    """The checks that `|` has joined into this one."""
    found, waiting = [], [check]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Elementwise) and node.primitive == "or":
            waiting += reversed(node.operands)
        else:
            found.append(node)
    return list(dict.fromkeys(found))


def _as_block(block: Block | Sequence[Node]) -> Block:
    return block if isinstance(block, Block) else Block(block)


def _check_alike(a: Node, b: Node, role: str) -> None:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        raise GraphError(f"{role} cannot be both {a.dtype}{[*a.shape]} and {b.dtype}{[*b.shape]}")


def _captured(
    blocks: Sequence[Block], outside: Iterable[Node], own: Sequence[Input] = ()
) -> list[Node]:
    stored = stored_nodes(outside)
    roots = [root for block in blocks for root in (*block.results, *block.checks)]
    found = [x for x in topological(roots, stop=stored) if x in stored or isinstance(x, Input)]
    return [node for node in found if node not in own]


def _cut(block: Block, captured: Sequence[Node], carried: Sequence[Node], updated: int) -> Graph:
    """The first `updated` results are the new values of the last that many parameters."""
    inputs = tuple(parameter(node.shape, node.dtype) for node in (*captured, *carried))
    new: dict[Node, Node] = dict(zip((*captured, *carried), inputs, strict=True))
    origins = {x: block.origins[x] for x in topological(block.results, new) if x in block.origins}
    origins = {node: text for node, text in origins.items() if node not in new}
    results, checks = substituted(block.results, new), substituted(block.checks, new)
    pairs = zip(inputs[len(inputs) - updated :], results, strict=False)
    return Graph(
        inputs,
        tuple(results[updated:]),
        tuple((target, value) for target, value in pairs if value is not target),
        tuple(checks),
        {new[node]: text for node, text in origins.items()},
    )


def _results(values: Sequence[Node], bodies: Sequence[Graph]) -> Results:
    checks = [check for body in bodies for check in body.checks]
    return tuple((node.shape, node.dtype) for node in (*values, *checks))


def _run_once(
    make: Callable[..., Nested],
    controls: tuple[Node, ...],
    blocks: Sequence[Block],
    outside: Collection[Node],
) -> list[Node]:
    """A result that some block makes by changing a captured node, or not at all, is carried."""
    captured = _captured(blocks, outside)
    shapes = [result.shape for result in blocks[0].results]
    carried: dict[int, Node] = {}
    for k in range(len(shapes)):
        earlier = (x for block in blocks for x in versions(block.results[k]) if x in captured)
        if (base := next(earlier, None)) is not None:
            carried[k] = base
            captured.remove(base)
    order = [*carried, *(k for k in range(len(shapes)) if k not in carried)]
    shaped = [
        [reshape(b.results[k], carried[k].shape if k in carried else shapes[k]) for k in order]
        for b in blocks
    ]
    bodies = tuple(
        _cut(replace(block, results=results), captured, [*carried.values()], len(carried))
        for block, results in zip(blocks, shaped, strict=True)
    )
    operands = (*controls, *captured, *carried.values())
    made = results_of(
        make((), DType.bool, operands, _results(shaped[0], bodies), len(carried), bodies)
    )
    results = [reshape(made[order.index(k)], shape) for k, shape in enumerate(shapes)]
    return [*results, *made[len(shapes) :]]
