"""Memory as a value that changes, and the views through which a program reads and writes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.scopes import Scope
from fusewright.frontends.numpy.sizes import Sizes
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Atom,
    Axis,
    Bounded,
    Index,
    Shape,
    Size,
    axes_of,
    coordinates,
    evaluate,
    flatten,
    leaves_of,
    stride,
)
from fusewright.graph.nodes import Input, Iota, Node, View, constant, parameter, view
from fusewright.graph.primitives import Array
from fusewright.graph.reductions import scatter
from fusewright.graph.views import overwrite, reshape, take, without_reshape
from fusewright.system.forks import cached_property

# A function and its further arguments, which make a view of a real array.
Step = tuple[Any, ...]


class Picks(NamedTuple):
    """The positions `at` along an axis of an array, when that is given the shape."""

    shape: Shape
    at: Node
    axis: int
    reducer: str | None = None


class Storage:
    """A block of memory. Its scope has what it holds, with the axes in the order of memory."""

    def __init__(self, scope: Scope, node: Node) -> None:
        self.scope, scope.contents[self] = scope, node
        self.anchor = parameter(node.shape, node.dtype)  # what its windows are views of
        self.is_immutable = False
        # A variable that is bound to one array or another has a copy of it in a storage of its
        # own. These are the storages that it may really be, and the checkpoint before it arose.
        self.originals: frozenset[Storage | None] = frozenset()
        self.checkpoint = 0
        self.pair: tuple[Storage, Storage] | None = None  # the parts of a new complex array


class Borrowed(Storage):
    """The memory of an array that exists already, which a plan finds in `source`.

    `memory` is that array in the order of memory.
    """

    def __init__(
        self, scope: Scope, node: Node, array: Array, order: layout.Order, source: str
    ) -> None:
        super().__init__(scope, node)
        self.array, self.order, self.memory = array, order, array.transpose(order)
        self.initial, self.source = node, source
        # Memory with gaps is copied back, but only the elements that this marks: other threads
        # may be writing to the rest.
        self.marks = Storage(scope, constant(False, DType.bool, node.shape))

    @property
    def is_written(self) -> bool:
        return self.scope.contents[self] is not self.initial

    @property
    def port(self) -> Input | None:
        """The input that a kernel can update in place. Memory with gaps has none."""
        return self.initial if self.memory.flags.c_contiguous else None  # type: ignore[return-value]

    @property
    def memory_source(self) -> str:
        return (
            self.source if layout.is_plain(self.order) else f"{self.source}.transpose{self.order}"
        )


@dataclass(frozen=True)
class Place:
    """Some of a storage's elements. `steps` lead from the storage's array to the same view."""

    storage: Storage
    window: Node
    steps: tuple[Step, ...]
    sizes: Sizes
    is_writable: bool = True

    @property
    def is_whole(self) -> bool:
        return self.window is self.storage.anchor

    @property
    def is_dense(self) -> bool:
        """Whether it is row-major and without gaps, whatever the symbols stand for."""
        return self.is_whole and not (
            isinstance(self.storage, Borrowed) and self.storage.port is None
        )

    @property
    def position(self) -> tuple[Index, ...]:
        window = self.window
        return window.position if isinstance(window, View) else coordinates(window.shape)

    @cached_property
    def layout(self) -> layout.Layout:
        """The shape and the strides, in elements, that NumPy would give this view."""
        storage, values = self.storage, self.sizes.values
        if isinstance(storage, Borrowed):
            steps = [step // storage.memory.itemsize for step in storage.memory.strides]
        else:
            steps = layout.dense_strides(self.sizes.shape(storage.anchor.shape))
        shape = self.sizes.shape(self.window.shape)
        if self.is_whole or self.window.size == 0:
            return shape, steps if self.is_whole else layout.dense_strides(shape)
        axes = coordinates(self.window.shape)
        leaves = (leaf for index in self.position for leaf in leaves_of(index))
        values = values | {leaf: leaf.hint for leaf in leaves if isinstance(leaf, Bounded)}

        def offset(moved: Index | None) -> int:
            at: dict[Atom, int] = {i: int(i == moved) for i in axes if isinstance(i, Axis)}
            pairs = zip(self.position, steps, strict=True)
            return sum(evaluate(index, at | values) * step for index, step in pairs)

        start = offset(None)
        return shape, [offset(axis) - start for axis in axes]

    def read(self, content: Node) -> Node:
        if self.window.size == 0:
            return constant(0, content.dtype, self.window.shape)
        return content if self.is_whole else view(content, self.window.shape, self.position)

    def written(self, content: Node, value: Node) -> Node:
        """What the storage holds once `value` is in this place."""
        if without_reshape(self.window) is self.storage.anchor:
            return reshape(value, content.shape)
        return self._with_box(content, value) or self._with_scattered(content, value)

    def _with_box(self, base: Node, value: Node) -> Node | None:
        """For a window whose every axis runs along one dimension of the storage."""
        axes = coordinates(value.shape)
        starts: list[Size] = []
        steps: list[int] = []
        followed: list[Index] = []
        for index in self.position:
            moving = axes_of(index)
            axis = next(iter(moving), None)
            step = 1 if axis is None else stride(index, axis)
            if len(moving) > 1 or not isinstance(step, int) or axis in followed:
                return None
            followed.append(0 if axis is None else axis)
            starts.append(index - followed[-1] * step)
            steps.append(step)
        shape = [i.extent if isinstance(i, Axis) else 1 for i in followed]
        at = coordinates(shape)
        piece = view(value, shape, [0 if i == 0 else at[followed.index(i)] for i in axes])
        return overwrite(base, piece, starts, steps)

    def _with_scattered(self, base: Node, value: Node) -> Node:
        flat = reshape(base, [base.size])
        return reshape(scatter(None, flat, self._offsets(), value, 0), base.shape)

    def _offsets(self) -> Node:
        offset = flatten(self.position, self.storage.anchor.shape)
        return Iota(self.window.shape, DType.int64, (), offset)

    def scattered(self, content: Node, value: Node, picks: Picks) -> Node:
        """What the storage holds once `value` is in the picked elements. No others are written."""
        shape, at, axis, reducer = picks
        if without_reshape(self.window) is not self.storage.anchor:
            shape, at, axis = (content.size,), take(reshape(self._offsets(), shape), at, axis), 0
        return reshape(scatter(reducer, reshape(content, shape), at, value, axis), content.shape)
