"""A hybrid function once its names and types are resolved.

    Statement = Declare | Write | If | For
    Value     = a scalar Constant, Iota or Elementwise node | Element

A value is worked out when its statement runs. An `Iota` holds an index of the enclosing loops.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Index, Shape, within
from fusewright.graph.nodes import Constant, Iota, Node, size_value


@dataclass(frozen=True, eq=False)
class Tensor:
    """Storage that statements read and write. A variable is one of rank 0."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True, eq=False, repr=False)
class Element(Node):
    """The tensor at the int64 operands.

    Those that are `checked` may lie outside their dimension. Reading then gives 0, and writing
    does nothing.
    """

    tensor: Tensor
    checked: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Declare:
    """Makes a variable that holds 0 and lasts to the end of the block."""

    variable: Tensor


@dataclass(frozen=True, eq=False)
class Write:
    target: Element
    value: Node


@dataclass(frozen=True, eq=False)
class If:
    condition: Node
    then: Block
    otherwise: Block


@dataclass(frozen=True, eq=False)
class For:
    """Runs over the axis, or over its first `count` points. Either number may be negative."""

    axis: Axis
    body: Block
    count: Node | None = None


Statement: TypeAlias = Declare | Write | If | For
Block: TypeAlias = tuple[Statement, ...]


def index_of(value: Node) -> Index | None:
    """None for a value that comes from data."""
    if isinstance(value, Constant):
        return int(value.value)
    return value.index if isinstance(value, Iota) else None


def element(tensor: Tensor, position: Sequence[Node | Index] = ()) -> Element:
    """Checks every coordinate that is not proved to be in range."""
    at = tuple(x if isinstance(x, Node) else size_value(x) for x in position)
    indices = zip(map(index_of, at), tensor.shape, strict=True)
    checked = [k for k, (i, size) in enumerate(indices) if i is None or not within(i, size)]
    return Element((), tensor.dtype, at, tensor, tuple(checked))


def statements(block: Sequence[Statement]) -> Iterator[Statement]:
    """All of them, the nested ones too."""
    for statement in block:
        yield statement
        if isinstance(statement, If):
            yield from statements(statement.then + statement.otherwise)
        elif isinstance(statement, For):
            yield from statements(statement.body)


def written(block: Sequence[Statement]) -> list[Tensor]:
    """The tensors that the block writes, other than those that it declares."""
    found = list(statements(block))
    declared = {x.variable for x in found if isinstance(x, Declare)}
    targets = dict.fromkeys(x.target.tensor for x in found if isinstance(x, Write))
    return [tensor for tensor in targets if tensor not in declared]
