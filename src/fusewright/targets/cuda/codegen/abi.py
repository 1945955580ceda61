"""What the CUDA back end hands to the runtime: kernels, and the order to launch them in.

A call's *frame* is a list of 64-bit words: the addresses of the graph's inputs, of its outputs and
of the workspace, then the values of the symbols, those of the host's loops included. Arrays are
dense and aligned to 16 bytes, and none that is written overlaps another. The workspace may hold
anything.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.graph.callees.external import ExternalCall
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Bounded, Shape, Size, Symbol

Extents = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    """`parameters` are positions in the frame. A launch of no blocks is left out."""

    name: str
    grid: tuple[Size, int, int]
    block: Extents
    parameters: tuple[int, ...]


class Address(NamedTuple):
    """Some bytes into the memory that a word of the frame points to."""

    word: int
    offset: Size


@dataclass(frozen=True)
class Check:
    """The call ends with this failure of the signature, if a byte is set."""

    failure: int
    byte: Address


@dataclass(frozen=True)
class View:
    """A strided array within the memory that a word of the frame points to. It counts bytes."""

    word: int
    dtype: DType
    start: Size
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Multiplication:
    """`result = left @ right` on stacks of matrices, by the library of the caller's arrays."""

    left: View
    right: View
    result: View

    @property
    def sizes(self) -> list[Size]:
        views = self.left, self.right, self.result
        return [size for view in views for size in (view.start, *view.shape, *view.strides)]


@dataclass(frozen=True)
class HostCall:
    """A user's function, which gets the stream."""

    callee: ExternalCall
    buffers: tuple[Address, ...]


@dataclass(frozen=True)
class HostNest:
    """Control flow on the host. A value at an `Address` is read once the stream has reached it."""

    bodies: tuple[tuple[Action, ...], ...]


@dataclass(frozen=True)
class HostLoop(HostNest):
    counter: Bounded
    condition: Address | None


@dataclass(frozen=True)
class HostIf(HostNest):
    condition: Address | Size


@dataclass(frozen=True)
class HostBind(HostNest):
    sizes: Mapping[Bounded, Address | Size]


Action = Launch | Multiplication | HostCall | Check | HostNest


@dataclass(frozen=True)
class Launches:
    launches: tuple[Action, ...]
    symbols: tuple[Symbol, ...]
    workspace: Size  # in bytes
    counts_calls: bool = False  # in the module's own memory, so two kernels cannot share one


def all_launches(actions: Sequence[Action]) -> Iterator[Launch]:
    """At all depths."""
    for action in actions:
        if isinstance(action, Launch):
            yield action
        for body in action.bodies if isinstance(action, HostNest) else ():
            yield from all_launches(body)


def format_actions(actions: Sequence[Action]) -> Iterator[str]:
    for action in actions:
        if isinstance(action, Launch):
            yield f"{action.name}: {list(action.grid)} blocks of {list(action.block)}"
        elif isinstance(action, HostNest):
            for number, body in enumerate(action.bodies):
                kind = type(action).__name__.removeprefix("Host").lower()
                yield "else:" if number else f"{kind}, on the host:"
                yield from (f"  {line}" for line in format_actions(body))
        else:
            yield "a check is read back" if isinstance(action, Check) else "a call of a library"
