"""What a call can reach, and how far that lets a trace of it be trusted."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusewright.frontends.numpy.lazy import Lazy
from fusewright.frontends.numpy.script import Script


class Reach(enum.IntEnum):
    CLOSED = enum.auto()  # all that it reads is guarded, so the trace can be replayed
    VOLATILE = enum.auto()  # it also draws, prints or calls a library, so it runs each time
    OPEN = enum.auto()  # it cannot be mirrored, so it runs as it is, on lazy arguments
    RISKY = enum.auto()  # and a library may refuse those, so NumPy runs it unless it is strict
    UNTRACEABLE = enum.auto()  # or it could tell them from real ones


class Verdict(NamedTuple):
    reach: Reach = Reach.CLOSED
    reason: str = ""


class Wrapper:
    """A compiled function. Inside a trace, it is just its `__wrapped__`."""

    __wrapped__: Callable[..., Any]


class Way(NamedTuple):
    """How a value was reached."""

    is_copied: bool = True
    is_captured: bool = False  # and not an argument
    depth: int = 0

    def on(self, is_captured: bool = False) -> Way:
        return Way(self.is_copied, self.is_captured or is_captured, self.depth + 1)


INSPECTED = Way(is_copied=False, is_captured=True)


class Holder(NamedTuple):
    """A list or a dict, and the copy that the function works on. An object's is its `__dict__`."""

    original: Any
    copy: Any
    source: str


@dataclass
class World:
    """`gate` reads the world into variables, and guards all but arrays and varying numbers."""

    gate: Script = field(default_factory=lambda: Script("v"))
    arrays: dict[str, Lazy] = field(default_factory=dict)  # by variable
    numbers: dict[str, Any] = field(default_factory=dict)
    holders: list[Holder] = field(default_factory=list)
    originals: dict[int, tuple[Any, str, Any]] = field(default_factory=dict)  # by id of stand-in
    subclassed: list[Any] = field(default_factory=list)  # arrays that stay as they are
    classes: set[type] = field(default_factory=set)  # that it may make instances of
    compares_identity: bool = False
    mirrored: Verdict = field(default_factory=Verdict)
    unmirrored: Verdict = field(default_factory=Verdict)  # what else counts if it is not

    @property
    def verdict(self) -> Verdict:
        if self.mirrored.reach < Reach.OPEN or self.unmirrored.reach <= self.mirrored.reach:
            return self.mirrored
        return Verdict(
            self.unmirrored.reach, f"{self.mirrored.reason}, and {self.unmirrored.reason}"
        )

    @property
    def variables(self) -> list[str]:
        """What the gate passes to a plan."""
        return [*self.arrays, *self.numbers, *(holder.source for holder in self.holders)]

    def demote(self, reach: Reach, reason: str, only_unmirrored: bool = False) -> None:
        if only_unmirrored and reach > self.unmirrored.reach:
            self.unmirrored = Verdict(reach, reason)
        elif not only_unmirrored and reach > self.mirrored.reach:
            self.mirrored = Verdict(reach, reason)
