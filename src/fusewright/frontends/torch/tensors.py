"""What tracing knows of a tensor, and how its strides become views of dense nodes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.sizes import Sizes
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Index,
    Shape,
    Size,
    at_most,
    coordinates,
    estimate,
    maximum,
    total,
    volume,
)
from fusewright.graph.layout import Order, inverse, order_of
from fusewright.graph.nodes import Node, view
from fusewright.graph.views import transpose
from fusewright.system.forks import cached_property

DTYPES = {getattr(torch, dtype.name): dtype for dtype in DType}
TARGETS = ("cpu", "cuda")  # device types, which are also the names of our targets


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise UnsupportedError(f"the data type {dtype} is not supported")
    return DTYPES[dtype]


def is_plain(tensor: object) -> bool:
    """Whether its elements are just what its memory holds, on a device that we compile for."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.dtype in DTYPES
        and tensor.device.type in TARGETS
        and tensor.layout is torch.strided
        and not (tensor.is_neg() or tensor.is_nested)
    )


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def holds_its_values(tensor: torch.Tensor) -> bool:
    """Some tensors only carry a flag that they are zero, or negated."""
    return not (tensor._is_zerotensor() or tensor.is_neg())


def typical(sizes: Iterable[int | torch.SymInt]) -> list[int]:
    """As they were traced. One that comes from data counts as 0."""
    return [size if isinstance(size, int) else size.node.hint or 0 for size in sizes]


def typical_bytes(value: object) -> int:
    if isinstance(value, tuple | list):
        return sum(map(typical_bytes, value))
    if not isinstance(value, torch.Tensor):
        return 0
    return int(value.element_size() * math.prod(typical(value.shape)))


@dataclass(frozen=True)
class Strided:
    """A tensor as eager PyTorch would lay it out. Strides count elements."""

    dtype: DType
    shape: Shape
    strides: Shape

    @staticmethod
    def of(tensor: torch.Tensor, sizes: Sizes) -> Strided:
        if not is_plain(tensor):
            raise UnsupportedError(f"it has a {tensor.type()} on {tensor.device}")
        shape, strides = map(sizes.size, tensor.shape), map(sizes.stride, tensor.stride())
        return Strided(DTYPES[tensor.dtype], tuple(shape), tuple(strides))

    @cached_property
    def order(self) -> Order:
        pairs = zip(self.shape, self.strides, strict=True)
        return order_of([None if size == 1 else estimate(step) for size, step in pairs])

    @cached_property
    def _fastest_first(self) -> list[tuple[Size, Size]]:
        return [(self.shape[k], self.strides[k]) for k in self.order[::-1] if self.shape[k] != 1]

    @cached_property
    def is_dense(self) -> bool:
        """Whether some order of the axes is row-major."""
        expected: Size = 1
        for size, step in self._fastest_first:
            if step != expected:
                return 0 in self.shape
            expected = expected * size
        return True

    @property
    def span(self) -> Size:
        """The elements from the first to the last, gaps included."""
        if self.is_dense:
            return volume(self.shape)
        last = total((size - 1) * step for size, step in self._fastest_first)
        return last + 1 if all(at_most(1, size) for size in self.shape) else maximum(last + 1, 0)

    @property
    def stored_shape(self) -> Shape:
        """The shape of the dense node that has the tensor's memory."""
        return tuple(self.shape[k] for k in self.order) if self.is_dense else (self.span,)

    def offsets(self) -> Index:
        """Where each element lies, as a function of `coordinates(shape)`."""
        pairs = zip(coordinates(self.shape), self.strides, strict=True)
        return total(i * step for i, step in pairs)

    def load(self, stored: Node) -> Node:
        if self.is_dense:
            return transpose(stored, inverse(self.order))
        return view(stored, self.shape, [self.offsets()])

    def store(self, x: Node) -> Node:
        """The inverse of `load`, but without any gaps."""
        return transpose(x, self.order)

    def position(self, offset: Index) -> list[Index]:
        """The element that lies at `offset`."""
        reach: Size = 1
        for size, step in () if self.is_dense else self._fastest_first:
            if not at_most(reach, step):
                raise UnsupportedError("it reads a view of a tensor whose elements may overlap")
            reach = reach + (size - 1) * step
        position: list[Index] = [0] * len(self.shape)
        for axis in self.order:
            if self.shape[axis] != 1:
                step = self.strides[axis]
                position[axis], offset = offset // step, offset % step
        return position
