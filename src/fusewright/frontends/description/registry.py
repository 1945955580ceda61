"""The operators that a description can name: one row each. The rows stand in `table`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from fusewright.errors import FusewrightError, GraphError
from fusewright.frontends.description.schema import Tensor
from fusewright.graph.nodes import Node
from fusewright.system.forks import cached_property

Build: TypeAlias = Callable[..., Node | Sequence[Node]]
B = TypeVar("B", bound=Build)


@dataclass(frozen=True)
class Operator:
    """`build` takes an `Operation` and the data operands, and gives a node for each output.

    In `operands`, `x?` is optional data, `x...` is one or more, `x*` is any number, and `[axis]` is
    a constant that may be given as the attribute of that name instead.
    """

    name: str
    operands: str
    meaning: str
    build: Build
    takes_complex: bool = False
    is_built_in: bool = True

    @cached_property
    def _slots(self) -> list[str]:
        return self.operands.split()

    def sort_operands(self, given: list[Tensor]) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The data operands, and the constants by name."""
        slots = self._slots
        if self.operands.endswith("*") or not self.is_built_in:
            return given, {}
        if len(given) != len(slots):
            if self.operands.endswith("...") and len(given) >= len(slots):
                return given, {}
            optional = [slot for slot in slots if slot.endswith(("?", "]"))]
            missing = len(slots) - len(given)
            if not 0 < missing <= len(optional):
                raise GraphError(f"takes the operands ({self.operands}), but has {len(given)}")
            slots = [slot for slot in slots if slot not in optional[-missing:]]
        pairs = list(zip(slots, given, strict=True))
        constants = {slot[1:-1]: tensor for slot, tensor in pairs if slot[0] == "["}
        return [tensor for slot, tensor in pairs if slot[0] != "["], constants


OPERATORS: dict[str, Operator] = {}


def register(row: Operator) -> None:
    if OPERATORS.setdefault(row.name, row) is not row:
        raise FusewrightError(f"the operator {row.name} is registered already")


def operator(
    names: str, operands: str, meaning: str, takes_complex: bool = False
) -> Callable[[B], B]:
    """Registers a function under each of the spellings in `names`."""

    def decorate(build: B) -> B:
        for name in names.split():
            register(Operator(name, operands, meaning, build, takes_complex))
        return build

    return decorate
