"""What a graph means, in NumPy: the reference that compiled code is checked against."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusewright.graph.control import If, Loop, Nested
from fusewright.graph.dtypes import DType
from fusewright.graph.evaluation import index_value
from fusewright.graph.index import Axis, Bounded, Index, Shape, Symbol, coordinates, stride
from fusewright.graph.nodes import (
    Call,
    Constant,
    Contract,
    Elementwise,
    Gather,
    Graph,
    Iota,
    Mosaic,
    Node,
    Reduce,
    Result,
    Scan,
    Scatter,
    View,
    constant,
)
from fusewright.graph.primitives import Array, compute, identity

_REDUCERS: dict[str, Any] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


class Values(NamedTuple):
    """New, dense arrays for `Graph.outputs` and `Graph.updates`, and the truth of each check."""

    outputs: list[Array]
    updates: list[Array]
    checks: list[bool]


def interpret(
    graph: Graph,
    inputs: Sequence[Array],
    sizes: Mapping[Symbol, int] = MappingProxyType({}),
    *,
    wide: bool = False,
) -> Values:
    """Evaluates a graph and leaves its inputs as they are.

    `sizes` need only hold the symbols that are not a whole dimension of an input. With `wide`,
    all floats are float64, the results too, and only a cast rounds.
    """
    return Interpreter(sizes, wide).run(graph, inputs)


class Interpreter:
    def __init__(self, sizes: Mapping[Symbol, int], wide: bool) -> None:
        self.sizes: dict[Index, Any] = dict(sizes.items())
        self.wide = wide

    def run(self, graph: Graph, inputs: Sequence[Array]) -> Values:
        arrays = dict(zip(graph.inputs, map(np.asarray, inputs), strict=True))
        for parameter, array in arrays.items():
            for size, count in zip(parameter.shape, array.shape, strict=False):
                if isinstance(size, Symbol):
                    self.sizes.setdefault(size, count)
        with np.errstate(all="ignore"):
            values = self._run(graph, {x: self.evaluate(x, [array]) for x, array in arrays.items()})
        return Values(
            [np.array(values[node], order="C") for node in graph.outputs],
            [np.array(values[node], order="C") for _, node in graph.updates],
            [bool(np.any(values[node])) for node in graph.checks],
        )

    def _run(self, graph: Graph, values: dict[Node, Any]) -> dict[Node, Any]:
        """From the values of the inputs to those of the roots."""
        nodes = graph.nodes()
        last_reader: dict[Node, Node | None] = {x: node for node in nodes for x in node.operands}
        last_reader.update(dict.fromkeys(graph.roots))
        for node in nodes:
            if node in values:
                continue
            given = [values[x] for x in node.operands]
            if isinstance(node, Nested):
                values[node] = self.nested(node, given)
            elif isinstance(node, Result) and isinstance(node.source, Nested):
                values[node] = given[0][node.number]
            else:
                values[node] = self.evaluate(node, given)
            for operand in node.operands:
                if last_reader[operand] is node:
                    values.pop(operand, None)
        return values

    def nested(self, node: Nested, operands: list[Any]) -> list[Any]:
        """The value of each result."""
        controls, arguments = operands[: len(node.controls)], operands[len(node.controls) :]
        first = len(arguments) - node.carried
        passed = self.evaluate(constant(False, DType.bool), [])
        checks = [[passed] * len(body.checks) for body in node.bodies]
        outputs: list[Any] = []
        for number in self._rounds(node, controls, lambda: arguments[first]):
            body = node.bodies[number]
            values = self._run(body, dict(zip(body.inputs, arguments, strict=True)))
            for target, value in body.updates:
                arguments[body.inputs.index(target)] = values[value]
            outputs = [values[output] for output in body.outputs]
            checks[number] = [values[check] for check in body.checks]
            if any(map(self.number, checks[number])):
                break
        return [*arguments[first:], *outputs, *itertools.chain(*checks)]

    def _rounds(
        self, node: Nested, controls: list[Any], condition: Callable[[], Any]
    ) -> Iterator[int]:
        """Gives the symbols their values, and yields the body to run with them."""
        if isinstance(node, Loop):
            for k in itertools.takewhile(self._most(node.counter).__ge__, itertools.count()):
                if node.is_conditional and not self.number(condition()):
                    return
                self.sizes[node.counter] = k
                yield 0
        elif isinstance(node, If):
            yield 0 if self.number(controls[0]) else 1
        else:
            for symbol, value in zip(node.symbols, controls, strict=True):
                self.sizes[symbol] = max(symbol.least, min(self.number(value), self._most(symbol)))
            yield 0

    def _most(self, symbol: Bounded) -> int:
        return 2**63 - 1 if symbol.most is None else int(index_value(symbol.most, self.sizes))

    def number(self, value: Any) -> int:
        """A scalar that steers control flow."""
        return int(value.item())

    def evaluate(self, node: Node, operands: list[Any]) -> Any:
        """A node's value from those of its operands, or an input's from its argument."""
        if isinstance(node, Call):
            pairs = zip(operands, node.operands, strict=True)
            arrays = [_rounded(array, x.dtype) for array, x in pairs]
            return node.callee.interpret(arrays, self.sizes)
        shape, dtype = self.shape(node.shape), self.storage(node.dtype)
        if 0 in shape:
            return np.empty(shape, dtype.numpy)
        value = _rounded(self._value(node, operands, shape), dtype)
        return value if value.shape == shape else np.broadcast_to(value, shape)

    def storage(self, dtype: DType) -> DType:
        return DType.float64 if self.wide and dtype.is_float else dtype

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(int(index_value(size, self.sizes)) for size in shape)

    def _value(self, node: Node, operands: list[Any], shape: tuple[int, ...]) -> Any:
        match node:
            case Constant():
                return np.array(node.value, node.dtype.numpy)
            case Iota():
                return index_value(node.index, self._grid(node.shape))
            case Elementwise():
                return self._elementwise(node, operands)
            case View():
                return self._view(node, operands[0], shape)
            case Mosaic():
                return self._mosaic(node, operands, shape)
            case Gather():
                source, indices = operands
                return np.take(source, indices, node.axis, mode="clip") if source.size else 0
            case Contract():
                return _contract(operands[0], operands[1], node.axes)
            case Reduce():
                start, total = identity(node.reducer, node.dtype), _accumulator(node)
                reducer = _REDUCERS[node.reducer]
                return reducer.reduce(operands[0], node.axes, total, keepdims=True, initial=start)
            case Scan():
                return _REDUCERS[node.reducer].accumulate(
                    operands[0], node.axis, _accumulator(node)
                )
            case Scatter():
                return _scatter(node, *operands)
            case Result():
                return operands[0][node.number]
        return operands[0].reshape(shape)

    def _grid(self, shape: Shape) -> dict[Index, Any]:
        """Every symbol's size, and every axis as a range that broadcasts against the others."""
        ranges = np.indices(self.shape(shape), np.int64, sparse=True)
        return self.sizes | dict(zip(coordinates(shape), ranges, strict=True))

    def _elementwise(self, node: Elementwise, operands: list[Array]) -> Array:
        arrays = [compact(array) for array in operands]
        if node.primitive in ("cast", "bitcast"):
            source = node.operands[0].dtype
            array = _rounded(arrays[0], source) if node.primitive == "bitcast" else arrays[0]
            return compute(node.primitive, [array], node.dtype)
        arrays = [_rounded(array, DType.of(array.dtype).widened) for array in arrays]
        return compute(node.primitive, arrays, self.storage(node.dtype))

    def _view(self, node: View, source: Array, shape: tuple[int, ...]) -> Array:
        if node.size == 1:  # loops on scalars spend their time here
            element: list[Any] = [int(index_value(index, self.sizes)) for index in node.position]
            assert min(element, default=0) >= 0, f"{node.position} leaves {source.shape}"
            return source[(*element, ...)]
        grid = self._grid(node.shape)
        position = [index_value(index, grid) for index in node.position]
        for at, size in zip(position, source.shape, strict=True):
            assert np.min(at) >= 0 and np.max(at) < size, f"{node.position} leaves {source.shape}"
        steps = [
            [stride(index, axis) if isinstance(axis, Axis) else 0 for index in node.position]
            for axis in coordinates(node.shape)
        ]
        if any(None in row for row in steps):
            return np.asarray(source[tuple(position)])
        starts: list[Any] = [slice(np.ravel(at)[0], None) for at in position]
        corner = source[(*starts, ...)]
        strides = [
            sum(
                int(index_value(step or 0, grid)) * n
                for step, n in zip(row, source.strides, strict=True)
            )
            for row in steps
        ]
        # NumPy's array interface has no bfloat16, so the strides are laid over plain integers.
        bits = corner.view(f"u{source.itemsize}")
        return as_strided(bits, shape, strides, writeable=False).view(source.dtype)

    def _mosaic(self, node: Mosaic, pieces: list[Array], shape: tuple[int, ...]) -> Array:
        result = np.empty(shape, pieces[0].dtype)
        for piece, placement in zip(pieces, node.placements, strict=True):
            spans = zip(self.shape(placement.starts), piece.shape, placement.steps, strict=True)
            result[tuple(slice(at, at + count * step, step) for at, count, step in spans)] = piece
        return result


def _rounded(value: Any, dtype: DType) -> Array:
    return np.asarray(value).astype(dtype.numpy, copy=False)


def compact(array: Array) -> Array:
    """The array with each broadcast dimension cut to 1."""
    return array[(*(slice(None if step else 1) for step in array.strides), ...)]


def _accumulator(node: Reduce | Scan) -> Any:
    """A type in which the order of a sum no longer shows."""
    if not node.dtype.is_float:
        return node.dtype.numpy
    return np.longdouble if node.dtype is DType.float64 and node.reducer == "add" else np.float64


def _contract(a: Array, b: Array, summed: tuple[int, ...]) -> Array:
    """One batched matrix product. An axis that one side is broadcast along belongs to the other."""
    kept = [k for k in range(a.ndim) if k not in summed]
    rows = [k for k in kept if not b.strides[k]]
    columns = [k for k in kept if not a.strides[k] and k not in rows]
    batch = [k for k in kept if k not in rows + columns]

    def matrices(x: Array, dropped: list[int], *groups: Sequence[int]) -> Array:
        x = x[tuple(slice(1 if k in dropped else None) for k in range(x.ndim))]
        arranged = x.transpose([k for group in (dropped, *groups) for k in group])
        dense = np.ascontiguousarray(arranged, x.dtype if x.dtype.kind in "iu" else np.float64)
        return dense.reshape([math.prod(x.shape[k] for k in group) for group in groups])

    product = matrices(a, columns, batch, rows, summed) @ matrices(b, rows, batch, summed, columns)
    order = [*batch, *rows, *columns, *summed]
    spread = product.reshape([1 if k in summed else a.shape[k] for k in order])
    return np.transpose(spread, np.argsort(order))


def _scatter(node: Scatter, base: Array, indices: Array, updates: Array) -> Array:
    result = np.array(base)
    if not node.is_elementwise:
        before, after = base.shape[: node.axis], base.shape[node.axis + 1 :]
        updates = updates.reshape(*before, indices.size, *after)
        indices = np.broadcast_to(indices.reshape(-1, *[1] * len(after)), updates.shape)
    inside = (indices >= 0) & (indices < base.shape[node.axis])
    places = [*np.nonzero(inside)]
    places[node.axis] = indices[inside]
    targets, updates = tuple(places), updates[inside]
    if node.reducer:
        _REDUCERS[node.reducer].at(result, targets, updates)
    else:
        result[targets] = updates
    return result
