"""What loops mean, in NumPy. All points of the parallel axes take each step together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.graph.callees.loops import Block, Declare, Element, For, If, Tensor, Write
from fusewright.graph.dtypes import DType
from fusewright.graph.evaluation import index_value
from fusewright.graph.index import Axis, Index
from fusewright.graph.nodes import Constant, Elementwise, Iota, Node, topological
from fusewright.graph.primitives import Array, compute


def execute(
    parallel: Sequence[Axis], body: Block, arrays: dict[Tensor, Array], sizes: Mapping[Index, int]
) -> None:
    """Changes `arrays` in place."""
    extents = [max(0, index_value(axis.extent, sizes)) for axis in parallel]
    count = math.prod(extents)
    grid = dict(zip(parallel, np.indices(extents).reshape(len(extents), count), strict=True))
    _Execution(arrays, grid, dict(sizes), count).run(body, np.arange(count))


class _Execution:
    """`points` always lists those that are running the statement at hand."""

    def __init__(
        self,
        arrays: dict[Tensor, Array],
        grid: dict[Axis, Array],
        counters: dict[Index, Any],
        count: int,
    ) -> None:
        self.arrays, self.grid, self.counters, self.count = arrays, grid, counters, count
        self.variables: dict[Tensor, Array] = {}

    def run(self, block: Block, points: Array) -> None:
        for statement in block if points.size else ():
            match statement:
                case Declare(variable):
                    if variable not in self.variables:
                        self.variables[variable] = np.empty(self.count, variable.dtype.numpy)
                    self.variables[variable][points] = 0
                case Write(target, value):
                    at = [self._value(coordinate, points) for coordinate in target.operands]
                    storage, places, inside = self._find(target, at, points)
                    storage[places] = self._value(value, points)[inside]
                case If(condition, then, otherwise):
                    holds = self._value(condition, points)
                    self.run(then, points[holds])
                    self.run(otherwise, points[~holds])
                case For():
                    self._loop(statement, points)

    def _loop(self, loop: For, points: Array) -> None:
        extent = index_value(loop.axis.extent, self.counters)
        counts = self._value(loop.count, points) if loop.count else np.full(points.size, extent)
        for turn in range(min(extent, counts.max())):
            points, counts = points[counts > turn], counts[counts > turn]
            self.counters[loop.axis] = turn
            self.run(loop.body, points)

    def _find(self, element: Element, at: list[Array], points: Array) -> tuple[Array, Array, Array]:
        """The flat storage, the places in it, and which of the points have one."""
        inside, places = np.ones(points.size, bool), np.zeros(points.size, np.int64)
        if element.tensor in self.variables:
            return self.variables[element.tensor], points, inside
        array = self.arrays[element.tensor]
        for k, (coordinate, size) in enumerate(zip(at, array.shape, strict=True)):
            fits = (coordinate >= 0) & (coordinate < size)
            assert k in element.checked or fits.all(), "an unchecked index is out of range"
            inside, places = inside & fits, places * size + coordinate
        self.arrays[element.tensor] = array = np.asarray(array, order="C")
        return array.reshape(-1), places[inside], inside

    def _value(self, root: Node, points: Array) -> Array:
        values: dict[Node, Array] = {}
        for node in topological([root]):
            operands = [values[operand] for operand in node.operands]
            values[node] = result = np.zeros(points.size, node.dtype.numpy)
            match node:
                case Constant():
                    result[:] = node.value
                case Iota():
                    own = {axis: steps[points] for axis, steps in self.grid.items()}
                    result[:] = index_value(node.index, self.counters | own)
                case Element():
                    storage, places, inside = self._find(node, operands, points)
                    result[inside] = storage[places]
                case Elementwise():
                    wide = [x.astype(DType.of(x.dtype).widened.numpy, copy=False) for x in operands]
                    result[:] = compute(node.primitive, wide, node.dtype)
        return values[root]
