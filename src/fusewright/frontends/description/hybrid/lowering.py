"""Turns statements into graph nodes, by following what each tensor holds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.frontends.description.hybrid import tree
from fusewright.frontends.description.hybrid.tree import Element, Tensor
from fusewright.graph.control import branch, counter, loop, substituted, with_sizes
from fusewright.graph.index import Axis, Bounded, Index, Size, at_most, bounds, maximum, substitute
from fusewright.graph.nodes import (
    Elementwise,
    Graph,
    Iota,
    Node,
    constant,
    parameter,
    size_value,
    topological,
    view,
    with_operands,
)
from fusewright.graph.reductions import scatter
from fusewright.graph.views import overwrite, pad, reshape
from fusewright.loops.optimise import optimise_loops
from fusewright.operators.indexing import flat_positions, in_range, take_or_zero

Contents = dict[Tensor, Node]

_WIDEST_MARGIN = 64
_COORDINATES = 1000  # the first number of the symbols for indices that come from data


def run(block: tree.Block, contents: Mapping[Tensor, Node], wanted: Collection[Tensor]) -> Contents:
    """What the `wanted` tensors hold after the statements. One that is not listed starts as zeros.

    Loops become array operators here already where they can, so that the interpreter is quick on
    them, and targets without loops take them.
    """
    inputs = {tensor: parameter(tensor.shape, tensor.dtype) for tensor in contents}
    after = _Lowering(dict(inputs.items()), {}, frozenset(), 0).after(block)
    after = {
        tensor: after.get(tensor) or constant(0, tensor.dtype, tensor.shape) for tensor in wanted
    }
    graph = optimise_loops(Graph(tuple(inputs.values()), tuple(after.values())))
    given: dict[Node, Node] = dict(zip(inputs.values(), contents.values(), strict=True))
    return dict(zip(after, substituted(graph.outputs, given), strict=True))


@dataclass(frozen=True)
class _Lowering:
    """`changing` are the tensors that the outermost loop around writes."""

    contents: Contents
    counters: Mapping[Axis, Index]
    changing: frozenset[Tensor]
    depth: int

    def after(self, block: tree.Block) -> Contents:
        for statement in block:
            match statement:
                case tree.Declare(variable):
                    self.contents[variable] = constant(0, variable.dtype)
                case tree.Write(target, value):
                    self.contents[target.tensor] = self._written(target, value)
                case tree.If():
                    self._if(statement)
                case tree.For():
                    self._for(statement)
        return self.contents

    def _held(self, tensor: Tensor) -> Node:
        return self.contents.get(tensor) or constant(0, tensor.dtype, tensor.shape)

    def _if(self, statement: tree.If) -> None:
        changed, outside = tree.written([statement]), list(self.contents.values())
        ends = [
            replace(self, contents=dict(self.contents)).after(block)
            for block in (statement.then, statement.otherwise)
        ]
        then, otherwise = ([end.get(x) or self._held(x) for x in changed] for end in ends)
        results = branch(self._value(statement.condition), then, otherwise, outside)
        self.contents.update(zip(changed, results, strict=True))

    def _for(self, statement: tree.For) -> None:
        changed, outside = tree.written(statement.body), list(self.contents.values())
        given = None if statement.count is None else self._value(statement.count)
        count = statement.axis.extent if statement.count is None else tree.index_of(statement.count)
        is_known = count is not None and at_most(count, statement.axis.extent)
        count = substitute(count, self.counters) if count is not None and is_known else None
        size = Bounded(2 * self.depth, maximum(statement.axis.extent, 0))
        rounds = counter(2 * self.depth + 1, size if count is None else count)
        carried = [parameter(tensor.shape, tensor.dtype) for tensor in changed]
        end = _Lowering(
            self.contents | dict(zip(changed, carried, strict=True)),
            {**self.counters, statement.axis: rounds},
            self.changing or frozenset(changed),
            self.depth + 1,
        ).after(statement.body)
        initial, following = [self._held(x) for x in changed], [end[x] for x in changed]
        results = loop(rounds, carried, initial, following, outside, keeps_order=False)
        if given is not None and count is None:
            results = with_sizes({size: given}, results, outside)
        self.contents.update(zip(changed, results, strict=True))

    def _value(self, root: Node) -> Node:
        values: dict[Node, Node] = {}
        for node in topological([root]):
            operands = [values[operand] for operand in node.operands]
            if isinstance(node, Element):
                values[node] = self._read(node, operands)
            elif isinstance(node, Iota):
                values[node] = size_value(substitute(node.index, self.counters))
            else:
                values[node] = with_operands(node, operands)
        return values[root]

    def _read(self, element: Element, at: Sequence[Node]) -> Node:
        source, position = self._held(element.tensor), _position(at)
        if position is not None and not element.checked:
            return view(source, (), position)
        if element.tensor in self.changing and _has_counter(at):
            zero = constant(0, element.dtype)
            return _if_inside(element, at, lambda inside: view(source, (), inside), zero, [source])
        if position is not None and (margins := _margins(element)):
            moved = map(operator.add, position, margins[0])
            return view(pad(source, *margins), (), list(moved))
        return take_or_zero(reshape(source, [source.size]), flat_positions(at, source.shape), 0)

    def _written(self, target: Element, value: Node) -> Node:
        base, at = self._held(target.tensor), [self._value(x) for x in target.operands]
        position = _position(at)
        if position is None and not _has_counter(at):
            reducer, term = _accumulation(target, value)
            flat, places = reshape(base, [base.size]), flat_positions(at, base.shape)
            return reshape(scatter(reducer, flat, places, self._value(term), 0), base.shape)
        ones = [1] * base.rank
        value = reshape(self._value(value), ones)
        write = functools.partial(overwrite, base, value, steps=ones)
        if position is not None and not target.checked:
            return write(position)
        return _if_inside(target, at, write, base, [base, value])


def _has_counter(at: Sequence[Node]) -> bool:
    return any(isinstance(coordinate, Iota) for coordinate in at)


def _if_inside(
    element: Element,
    at: Sequence[Node],
    access: Callable[[list[Index]], Node],
    otherwise: Node,
    outside: list[Node],
) -> Node:
    """Unlike a gather or a scatter, this leaves each coordinate in the open, so that the compiler
    can still prove the rounds of a loop independent."""
    position: list[Index] = []
    sizes: dict[Bounded, Node] = {}
    for coordinate, size in zip(at, element.tensor.shape, strict=True):
        if (index := tree.index_of(coordinate)) is None:
            index = Bounded(_COORDINATES + len(sizes), maximum(size - 1, 0))
            sizes[index] = coordinate
        if size == 0 or at_most(index, -1) or at_most(size, index):
            return otherwise
        position.append(index)
    found, outside = [access(position)], [*outside, *at]
    found = with_sizes(sizes, found, outside) if sizes else found
    tests = [in_range(at[k], element.tensor.shape[k]) for k in element.checked]
    return branch(functools.reduce(operator.and_, tests), found, [otherwise], outside)[0]


def _accumulation(target: Element, value: Node) -> tuple[str | None, Node]:
    """Reads `target = target + term` as a reducer and a term, which a scatter can combine."""
    match value:
        case Elementwise(primitive="add" | "sub" | "mul" | "max" | "min", operands=(old, term)) if (
            _is_same(old, target) and not value.dtype.is_half
        ):
            return ("add", -term) if value.primitive == "sub" else (value.primitive, term)
    return None, value


def _is_same(a: Node, b: Node) -> bool:
    is_alike = type(a) is type(b) and {**vars(a), "operands": ()} == {**vars(b), "operands": ()}
    return a is b or (is_alike and all(map(_is_same, a.operands, b.operands)))


def _position(at: Sequence[Node]) -> list[Index] | None:
    """None if some coordinate comes from data."""
    indices = [index for index in map(tree.index_of, at) if index is not None]
    return indices if len(indices) == len(at) else None


def _margins(element: Element) -> tuple[list[Size], list[Size]] | None:
    """The zeros to put before and after each dimension, if a few bring the position in range."""
    before: list[Size] = []
    after: list[Size] = []
    for coordinate, size in zip(element.operands, element.tensor.shape, strict=True):
        if (index := tree.index_of(coordinate)) is None or not (span := bounds(index)):
            return None
        before.append(maximum(-span[0], 0))
        after.append(maximum(span[1] + 1 - size, 0))
    fits = all(isinstance(n, int) and n <= _WIDEST_MARGIN for n in (*before, *after))
    return (before, after) if fits else None
