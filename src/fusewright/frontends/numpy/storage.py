"""Memory as a value that changes, and the views through which a program reads and writes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.sizes import Sizes
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Atom,
    Axis,
    Index,
    Size,
    axes_of,
    coordinates,
    evaluate,
    flatten,
    stride,
)
from fusewright.graph.nodes import Input, Iota, Node, View, parameter, view
from fusewright.graph.primitives import Array
from fusewright.graph.reductions import scatter
from fusewright.graph.views import overwrite, reshape, without_reshape
from fusewright.system.forks import cached_property

Step = Callable[[Array], Array]


class Storage:
    """`node` is what it holds now, with its axes in the order of memory."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.anchor = parameter(node.shape, node.dtype)  # what its windows are views of
        self.array: Array | None = None  # its memory, once it has some
        self.source: str | None = None  # how a replay gets at that array
        self.saved: Storage | None = None  # one that a pause fills with what this one still holds

    @property
    def holder(self) -> Storage:
        return self.saved or self


class Borrowed(Storage):
    """The memory of an array that exists already. `memory` is that array in the order of memory."""

    def __init__(self, node: Node, array: Array, order: layout.Order) -> None:
        super().__init__(node)
        self.array, self.order, self.memory = array, order, array.transpose(order)
        self.initial = node

    @property
    def is_written(self) -> bool:
        return self.node is not self.initial

    @property
    def port(self) -> Input | None:
        """The input that a kernel can update in place. Memory with gaps has none."""
        return self.initial if self.memory.flags.c_contiguous else None  # type: ignore[return-value]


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
        if self.is_whole:
            return shape, steps
        axes = coordinates(self.window.shape)

        def offset(moved: Index | None) -> int:
            at: dict[Atom, int] = {i: int(i == moved) for i in axes if isinstance(i, Axis)}
            pairs = zip(self.position, steps, strict=True)
            return sum(evaluate(index, at | values) * step for index, step in pairs)

        start = offset(None)
        return shape, [offset(axis) - start for axis in axes]

    def real(self) -> Array:
        """Once the storage has memory."""
        array = self.storage.holder.array
        assert array is not None
        for step in self.steps:
            array = step(array)
        return array

    def read(self, content: Node) -> Node:
        return content if self.is_whole else view(content, self.window.shape, self.position)

    def write(self, value: Node) -> None:
        storage = self.storage
        storage.saved = None
        if without_reshape(self.window) is storage.anchor:
            storage.node = reshape(value, storage.anchor.shape)
        else:
            storage.node = self._with_box(value) or self._with_scattered(value)

    def _with_box(self, value: Node) -> Node | None:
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
        return overwrite(self.storage.node, piece, starts, steps)

    def _with_scattered(self, value: Node) -> Node:
        base = self.storage.node
        offsets = Iota(value.shape, DType.int64, (), flatten(self.position, base.shape))
        return reshape(scatter(None, reshape(base, [base.size]), offsets, value, 0), base.shape)
