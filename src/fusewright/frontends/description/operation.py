"""One use of an operator, as its row in the registry sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import msgspec

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.description import limits
from fusewright.frontends.description.schema import (
    Document,
    Integer,
    Step,
    Tensor,
    number_of,
    quoted,
)
from fusewright.frontends.description.sizes import Sizes
from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, cast
from fusewright.graph.signature import Failure
from fusewright.graph.views import reshape
from fusewright.system.forks import cached_property

T = TypeVar("T")


class Indices(NamedTuple):
    """Values in `range(limit)`. Row `pointers` rise, and run from one end of it to the other."""

    limit: Size
    pointers: bool = False


@dataclass
class Operation:
    """`tensors` describe the data operands, and `parameters` are the others, by attribute name.

    To assign, a row fills `stores`, from the position of a data operand to its new value, and
    `echoes`, from the position of an output that is never written to the operand it stands for.
    In `checks` it gives the error for each bool scalar that fails the call, and in `indices`
    what an operand's values mean, so that a test can make up sensible ones.
    """

    document: Document
    step: Step
    number: int
    sizes: Sizes
    tensors: list[Tensor]
    parameters: Mapping[str, Tensor]
    target: str
    stores: dict[int, Node] = field(default_factory=dict)
    echoes: dict[int, int] = field(default_factory=dict)
    checks: dict[Node, Failure] = field(default_factory=dict)
    indices: dict[int, Indices] = field(default_factory=dict)

    @property
    def result(self) -> Tensor:
        return self.step.output_desc[0]

    @property
    def dtype(self) -> DType:
        return self.result.dtype

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return self.step.attributes

    def store(self, position: int, target: Node, value: Node) -> Node:
        """Assigns to the operand `target`, converting and broadcasting the value."""
        if [n for n in value.shape if n != 1] == [n for n in target.shape if n != 1]:
            value = reshape(value, target.shape)
        self.stores[position] = self.sizes.stretch(cast(value, target.dtype), target.shape)
        return self.stores[position]

    def declared_shape(self) -> list[Size | None]:
        return self.sizes.declared(self.result)

    def setting(self, name: str, kind: type[T], default: T | None = None) -> T:
        """An attribute, or the operand that stands for it. Without a default it is required."""
        value: T = self._converted(name, kind, default)
        return value

    def integers(self, name: str, default: list[int] | None = None) -> list[int]:
        """A list of axes or sizes. One of length 1 may be written as a bare integer."""
        value = self._converted(name, Integer | list[Integer], default)
        if isinstance(value, list) and len(value) > limits.LIST_LENGTH:
            raise GraphError(f"{name} has {len(value)} entries")
        return value if isinstance(value, list) else [value]

    def integer(self, name: str, default: int | None = None) -> int:
        values = self.integers(name, None if default is None else [default])
        if len(values) != 1:
            raise GraphError(f"{name} must be one integer, not {values}")
        return values[0]

    def scalar(self, name: str, dtype: DType) -> Number:
        return number_of(dtype, self._converted(name, Number, 0), name)

    def flag(self, name: str) -> bool:
        return self.setting(name, bool, False)

    def _converted(self, name: str, kind: Any, default: object) -> Any:
        value = self._given(name)
        if value is None:
            if default is None:
                raise GraphError(f"the attribute {name} is missing")
            return default
        try:
            return msgspec.convert(value, kind, strict=False)
        except (msgspec.ValidationError, ValueError) as error:
            raise GraphError(f"{name} cannot be {quoted(value)}: {error}") from None

    def _given(self, name: str) -> object:
        if name not in self.parameters:
            return self.attributes.get(name)
        tensor = self.parameters[name]
        if tensor.shape == (0,):  # its value is garbage
            return []
        if tensor.value is None:
            raise UnsupportedError(f"{name} must be a constant, but is {tensor.label}")
        return tensor.value
