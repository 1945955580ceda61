"""Takes a view apart into slices, transposes and reshapes, or as a last resort a gather."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from fusewright.frontends.description.writer.builder import Builder, Tensor, integers
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Atom,
    Axis,
    Binary,
    Index,
    Shape,
    Size,
    axes_of,
    coordinates,
    exact_quotient,
    flatten,
    stride,
    terms_of,
    unflatten,
    volume,
)
from fusewright.graph.nodes import broadcast_shapes

_MOST_PERMUTED_AXES = 5
_INDEX_OPERATORS = {"div": "FloorDiv", "mod": "FloorMod", "min": "Minimum", "max": "Maximum"}


def write_view(builder: Builder, x: Tensor, shape: Shape, position: Sequence[Index]) -> Tensor:
    """The result has a dimension of 1 wherever the view only repeats."""
    used = frozenset().union(*map(axes_of, position))
    shape = tuple(n if i in used else 1 for n, i in zip(shape, coordinates(shape), strict=True))
    position = position or (0,)
    offset, in_order = flatten(position, x.shape), flatten(coordinates(shape), shape)
    if volume(shape) == volume(x.shape):
        ranks = range(len(x.shape))
        for order in (
            itertools.permutations(ranks) if len(ranks) <= _MOST_PERMUTED_AXES else [ranks]
        ):
            if flatten([position[k] for k in order], [x.shape[k] for k in order]) == in_order:
                return builder.reshape(
                    x if tuple(order) == tuple(ranks) else builder.transpose(x, order), shape
                )
    for source, at in ((x.shape, position), *_factored(x.shape, offset, shape)):
        if (box := _Box.of(source, at)) is not None:
            return box.write(builder, builder.reshape(x, source), shape)
    offsets = builder.broadcast(write_index(builder, offset, len(shape)), shape)
    flat = builder.reshape(x, [volume(x.shape)])
    return builder.op("Gather", [flat, offsets, integers([0])], offsets.shape)


def _factored(
    source: Shape, offset: Index, shape: Shape
) -> Iterator[tuple[Shape, Sequence[Index]]]:
    """The source under a shape that has a dimension for each stride of the view."""
    strides = [stride(offset, i) for i in coordinates(shape) if isinstance(i, Axis)]
    steps = sorted({abs(step) for step in strides if isinstance(step, int)} | {1}, reverse=True)
    sizes = [exact_quotient(a, b) for a, b in itertools.pairwise([volume(source), *steps])]
    factors = tuple(size for size in sizes if size is not None)
    if len(factors) == len(sizes):
        yield factors, unflatten(offset, factors)


class _Box:
    """For each dimension of a source: the view's axis that runs along it, and Python's slice."""

    def __init__(self, axes: list[Axis | None], slices: list[tuple[int, int | None, int]]) -> None:
        self.axes, self.slices = axes, slices

    @staticmethod
    def of(source: Shape, position: Sequence[Index]) -> _Box | None:
        box = _Box([], [])
        for size, index in zip(source, position, strict=True):
            axis = next(iter(axes_of(index)), None)
            step = 1 if axis is None else stride(index, axis)
            if len(axes_of(index)) > 1 or not isinstance(step, int) or (axis and axis in box.axes):
                return None
            first = index if axis is None else index - axis * step
            past = first + ((axis.extent if axis else 1) - 1) * step + (1 if step > 0 else -1)
            begin, end = _from_either_end(first, size), _from_either_end(past, size)
            is_to_the_end = past in (-1, size)
            if begin is None or (end is None and not is_to_the_end):
                return None
            box.axes.append(axis)
            box.slices.append((begin, None if is_to_the_end else end, step))
        return box

    def write(self, builder: Builder, x: Tensor, shape: Shape) -> Tensor:
        if any(part != (0, None, 1) for part in self.slices):
            begins, ends, steps = zip(*self.slices, strict=True)
            masks = dict.fromkeys(
                ("begin_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0
            )
            masks["end_mask"] = sum(1 << k for k, end in enumerate(ends) if end is None)
            operands = [x, *map(integers, (begins, [end or 0 for end in ends], steps))]
            counts = [axis.extent if axis else 1 for axis in self.axes]
            x = builder.op("StridedSlice", operands, counts, None, **masks)
        numbers = [axis.number if axis else -1 for axis in self.axes]
        if (long := [number for number in numbers if number >= 0]) != sorted(long):
            x = builder.transpose(x, sorted(range(len(numbers)), key=numbers.__getitem__))
        return builder.reshape(x, shape)


def _from_either_end(at: Size, size: Size) -> int | None:
    return next((n for n in (at, at - size) if isinstance(n, int)), None)


def write_index(builder: Builder, index: Index, rank: int) -> Tensor:
    """An int64 tensor of an index's values. It has a dimension of 1 where they do not vary."""

    def combine(name: str, a: Tensor, b: Tensor) -> Tensor:
        return builder.op(name, [a, b], broadcast_shapes(a.shape, b.shape))

    def atom(leaf: Atom) -> Tensor:
        if isinstance(leaf, Binary):
            left, right = (write_index(builder, side, rank) for side in (leaf.left, leaf.right))
            return combine(_INDEX_OPERATORS[leaf.name], left, right)
        length = leaf.extent if isinstance(leaf, Axis) else leaf
        operands = [builder.broadcast(builder.number(1, DType.int64), [length]), integers([0])]
        if not isinstance(leaf, Axis):
            return builder.op("ReduceSum", operands, [1], keep_dims=True, skip_mode=False)
        counted = builder.op("CumSum", operands, [length], exclusive=True, reverse=False)
        return builder.reshape(counted, [length if k == leaf.number else 1 for k in range(rank)])

    def term(product: Sequence[Atom], factor: int) -> Tensor:
        scale = [builder.number(factor, DType.int64)] * (factor != 1 or not product)
        return functools.reduce(functools.partial(combine, "Mul"), [*map(atom, product), *scale])

    terms = itertools.starmap(term, terms_of(index).items())
    return functools.reduce(functools.partial(combine, "Add"), terms)
