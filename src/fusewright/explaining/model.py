"""What a report holds. Its JSON has these fields, and users' text in it is already `printable`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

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
    """A loop or a branch is one too. It has `bodies`, whose kernels share its code and its time.

    `same_as` names the first kernel that differs from this one only in its buffers.
    """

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
    same_as: str = ""
    bodies: list[Body] = field(default_factory=list)

    @property
    def origin(self) -> str:
        """The operator or the line that it is best known by: its product's, or else its first."""
        products = (x.origin for x in self.operations if x.name == "contract" and x.origin)
        return next(products, self.sources[0].origin if self.sources else "")

    @property
    def inner(self) -> list[Kernel]:
        """The kernels of its bodies, at all depths."""
        return [x for body in self.bodies for own in body.kernels for x in (own, *own.inner)]


class Body(Struct):
    """`heading` says when it runs, as in "loop k0 < 100" or "else"."""

    heading: str
    kernels: list[Kernel]


class Kind(NamedTuple):
    """Kernels that are the same, as those of a model's layers are, and their totals."""

    kernels: list[Kernel]

    @property
    def bytes_moved(self) -> int:
        return sum(kernel.bytes_moved for kernel in self.kernels)

    @property
    def bytes_saved(self) -> int:
        return sum(kernel.bytes_saved for kernel in self.kernels)

    @property
    def seconds(self) -> float:
        return sum(kernel.measured.seconds for kernel in self.kernels if kernel.measured)


class Region(Struct, tag="region", tag_field="kind"):
    """One native call. `stages` holds the text of each stage of its compilation."""

    kernels: list[Kernel]
    stages: dict[str, str]

    @property
    def kinds(self) -> list[Kind]:
        found: dict[str, Kind] = {}
        for kernel in self.kernels:
            found.setdefault(kernel.same_as or kernel.name, Kind([])).kernels.append(kernel)
        return list(found.values())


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
