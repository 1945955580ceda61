"""Declared shapes. What cannot be settled while reading becomes a requirement on each call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.description import limits
from fusewright.frontends.description.formulas import Formulas, check_formulas
from fusewright.frontends.description.schema import Tensor, quoted
from fusewright.graph.index import (
    Shape,
    Size,
    Symbol,
    at_most,
    coordinates,
    maximum,
    minimum,
    terms_of,
    volume,
)
from fusewright.graph.nodes import Node, view
from fusewright.graph.signature import Requirement
from fusewright.graph.views import reshape


def check_volume(shape: Sequence[Size]) -> None:
    """Empty and unknown dimensions count as 1, so that the others cannot hide behind them."""
    if math.prod(max(size, 1) for size in shape if isinstance(size, int)) > limits.ELEMENTS:
        raise GraphError(f"shape {list(shape)} has more than {limits.ELEMENTS:,} elements")
    unknown = [size for size in shape if not isinstance(size, int)]
    if len(unknown) > limits.UNKNOWN_DIMENSIONS:
        raise GraphError(f"a shape has more than {limits.UNKNOWN_DIMENSIONS} unknown dimensions")
    check_formulas(*unknown)


class Sizes:
    """`place` names what is being read, for the messages of requirements."""

    def __init__(self, formulas: Mapping[str, str]) -> None:
        self.place = ""
        self.requirements: dict[Size, Requirement] = {}
        self._named: dict[str, Size] = {}
        self._formulas = Formulas(formulas, self._named)
        self._symbol_count = 0

    def new_symbol(self) -> Symbol:
        self._symbol_count += 1
        return Symbol(self._symbol_count - 1)

    def require(self, size: Size, message: str) -> None:
        """Sees to it that `size >= 0`."""
        if at_most(size, -1):
            raise GraphError(message)
        if not at_most(0, size):
            self.requirements.setdefault(size, Requirement(size, f"{self.place}: {message}"))

    def equate(self, a: Size, b: Size, message: str) -> None:
        if a != b:
            self.require(a - b, message)
            self.require(b - a, message)

    def require_countable(self, shape: Shape) -> None:
        """Keeps each product of symbols in the shape within limits, one factor after another."""
        for size in (*shape, volume(shape)):
            for atoms, factor in terms_of(size).items():
                so_far: Size = abs(factor)
                for atom in atoms if len(atoms) > 1 or factor != 1 else ():
                    room = limits.ELEMENTS // maximum(so_far, 1)
                    self.require(room - atom, f"shape {list(shape)} has too many elements")
                    so_far = so_far * atom

    def input_shape(self, tensor: Tensor) -> Shape:
        """Each unknown dimension of an input is a symbol, which a call reads from its argument."""
        shape: list[Size] = []
        for size, name in _dimensions(tensor):
            if size >= 0:
                shape.append(size)
            elif name is None:
                shape.append(self.new_symbol())
            elif name.isascii() and name.isdigit() and (fixed := self._formulas.value(name)):
                shape.append(fixed)
            else:
                shape.append(
                    self._named.get(name) or self._named.setdefault(name, self.new_symbol())
                )
        check_volume(shape)
        return tuple(shape)

    def check_input_formulas(self) -> None:
        """An input's symbol may have a formula too, over the symbols of other inputs."""
        for name, symbol in self._named.items():
            if (computed := self._formulas.computed(name)) is not None:
                self.equate(symbol, computed, f"size {quoted(name)} contradicts its formula")

    def declared(self, tensor: Tensor) -> list[Size | None]:
        """None stands for a dimension that only the tensor's operator can tell."""
        shape = [
            size if size >= 0 else None if name is None else self._formulas.value(name)
            for size, name in _dimensions(tensor)
        ]
        known = [size for size in shape if size is not None]
        check_volume(known)
        for size in known:
            if not isinstance(size, int) or size < 0:
                self.require(size, f"{tensor.label} would have a negative size")
        return shape

    def as_declared(self, x: Node, tensor: Tensor) -> Node:
        """Checks x against a tensor's declared shape. They may differ in dimensions of 1."""
        if x.shape == tensor.shape and not tensor.parts:
            return x
        declared = [*self.declared(tensor), *tensor.parts]
        found = list(x.shape[: x.rank - len(tensor.parts)])
        message = f"{tensor.label} is declared as {list(tensor.shape)}, but its shape is {found}"
        if x.rank != len(declared) or _ones(x.shape) != _ones(declared):
            if x.rank - len(_ones(x.shape)) == len(declared) - len(_ones(declared)):
                longer = (size for size in x.shape if size != 1)
                x = reshape(x, [1 if size == 1 else next(longer) for size in declared])
            elif x.rank != len(declared):
                raise GraphError(message)
        shape = []
        for size, stated in zip(x.shape, declared, strict=True):
            if stated is not None:
                self.equate(size, stated, message)
            shape.append(stated if isinstance(stated, int) else size)
        for size, (stated, name) in zip(shape, _dimensions(tensor), strict=False):
            if stated < 0 and name is not None:
                self._named.setdefault(name, size)
        return self.conform(x, shape, message)

    def conform(self, x: Node, shape: Sequence[Size], message: str) -> Node:
        """x under another spelling of its shape."""
        if x.shape == tuple(shape):
            return x
        if x.rank != len(shape):
            raise GraphError(message)
        for size, wanted in zip(x.shape, shape, strict=True):
            self.equate(size, wanted, message)
        at = zip(x.shape, coordinates(shape), strict=True)
        return view(x, shape, [0 if size == 1 else i for size, i in at])

    def conform_axis(self, x: Node, axis: int, size: Size, message: str) -> Node:
        shape = list(x.shape)
        shape[axis] = size
        return self.conform(x, shape, message)

    def stretch(self, x: Node, shape: Sequence[Size]) -> Node:
        """Broadcasts. A size that may turn out to be 1 gets a stride that is then 0."""
        if x.shape == tuple(shape):
            return x
        if x.rank > len(shape):
            raise GraphError(f"shape {list(x.shape)} does not broadcast to {list(shape)}")
        position = []
        for axis, size in enumerate(x.shape, -x.rank):
            wanted, i = shape[axis], coordinates(shape)[axis]
            if size in (1, wanted):
                position.append(0 if size == 1 else i)
                continue
            message = f"dimension {axis} of {list(x.shape)} does not broadcast to {list(shape)}"
            self.require(-minimum(_distance(size, 1), _distance(size, wanted)), message)
            position.append(i * minimum(size - 1, 1))
        return view(x, shape, position)

    def broadcast(self, operands: Sequence[Node], kept: int = 0) -> list[Node]:
        """Stretches operands to one shape, in all but their last `kept` dimensions."""
        first = operands[0].shape
        if all(x.shape == first for x in operands):
            return list(operands)
        rank = max(x.rank for x in operands)
        padded = [(1,) * (rank - x.rank) + x.shape for x in operands]
        common = [_common(sizes) for sizes in list(zip(*padded, strict=True))[: rank - kept]]
        return [self.stretch(x, (*common, *x.shape[x.rank - kept :])) for x in operands]


def _dimensions(tensor: Tensor) -> list[tuple[int, str | None]]:
    if tensor.shape == (-2,):
        raise UnsupportedError(f"{tensor.label} has an unknown rank")
    if min(tensor.shape, default=0) < -1:
        raise GraphError(f"{tensor.label} has the negative shape {list(tensor.shape)}")
    if -1 not in tensor.shape or not tensor.symbolic_shape:
        return [(size, None) for size in tensor.shape]
    if len(tensor.symbolic_shape) != len(tensor.shape):
        raise GraphError(f"the shape and symbolic_shape of {tensor.label} differ in length")
    return list(zip(tensor.shape, tensor.symbolic_shape, strict=True))


def _ones(shape: Sequence[Size | None]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size == 1]


def _distance(a: Size, b: Size) -> Size:
    return maximum(a - b, b - a)


def _common(sizes: Sequence[Size]) -> Size:
    """The size that a dimension broadcasts to. A fixed one leaves the symbols no choice."""
    longer = [size for size in sizes if size != 1]
    fixed = [size for size in longer if isinstance(size, int)]
    if fixed or not longer:
        return fixed[0] if fixed else 1
    greatest = longer[0]
    for size in dict.fromkeys(longer):
        check_formulas(greatest := maximum(greatest, size))
    return greatest
