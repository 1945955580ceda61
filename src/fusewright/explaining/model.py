"""What a report holds. Its JSON has these fields, and users' text in it is already `printable`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct, field

from fusewright.system.forks import cached_property


class Source(Struct, frozen=True):
    """An operator or a place in a program, with the line that stands there if it can be read."""

    origin: str
    line: str = ""


class Operation(Struct):
    """A node of the graph. `operands` are places in its kernel's list of operations."""

    name: str
    type: str
    origin: str
    operands: list[int]


class Boundary(Struct):
    """A value that one kernel hands to another through memory. Both are given by name."""

    value: str
    bytes: int
    writer: str
    reader: str
    reason: str


class Measurement(Struct):
    """`floor` is the seconds that it takes merely to move `bytes`."""

    seconds: float
    floor: float
    bytes: int


class Code:
    """A kernel's final code, which is generated when it is first read."""

    def __init__(self, generate: Callable[[], Iterator[tuple[str, str]]]) -> None:
        self._generate = generate

    @cached_property
    def listing(self) -> dict[str, str]:
        *_, (language, text) = self._generate()
        return {"language": language, "text": text}


class Kernel(Struct):
    name: str
    sources: list[Source]
    operations: list[Operation]
    reads: list[str]
    writes: list[str]
    bytes_moved: int
    bytes_saved: int
    not_fused: list[Boundary]
    schedule: str
    code: Code
    measured: Measurement | None


class Region(Struct, tag="region", tag_field="kind"):
    """One native call. `stages` holds the text of each stage of its compilation."""

    kernels: list[Kernel]
    stages: dict[str, str]


class Fallback(Struct, tag="fallback", tag_field="kind"):
    """Work that is left to `library`."""

    library: str
    source: Source
    reason: str

    @property
    def operator(self) -> str:
        return self.source.origin


class Line(Struct):
    """A line of a function, and what became of it. `reason` says why it stays in Python."""

    number: int
    text: str
    how: Literal["compiled", "python", ""] = ""
    reason: str = ""


class Flow(Struct):
    """A description, a call of a function, or one of the graphs that PyTorch makes of a model."""

    name: str
    note: str
    steps: list[Region | Fallback]
    listing: list[Line] = field(default_factory=list)

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [step for step in self.steps if isinstance(step, Fallback)]


class Explanation(Struct):
    title: str
    graphs: list[Flow]
    version: int = 1

    @property
    def kernels(self) -> list[Kernel]:
        return [k for flow in self.graphs for region in flow.regions for k in region.kernels]
