"""What a front end hands in to be explained or tuned: its compilations, in the order they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fusewright.explaining.model import Fallback, Line, Source
from fusewright.graph.primitives import Array
from fusewright.graph.printing import printable
from fusewright.targets.pipeline import Compilation


@dataclass(frozen=True)
class Subject:
    """One native call. `inputs` makes arrays to time it on, one for each input of the graph.

    `line_of` finds the user's line behind an origin. `more_stages` are texts to show besides.
    Unless it `is_steered` already, the compilation gets its kernels' tuned tilings.
    """

    compilation: Compilation
    inputs: Callable[[], Sequence[Array]]
    line_of: Callable[[str], str] = lambda _: ""
    shows_stages: bool | None = None  # by default, if the graph is small
    more_stages: dict[str, str] = field(default_factory=dict)
    is_steered: bool = False


@dataclass(frozen=True)
class Outline:
    """A file, a call of a function, or one of the graphs that PyTorch makes of a model."""

    name: str
    steps: Sequence[Subject | Fallback]
    note: str = ""
    listing: Sequence[Line] = ()


def source(origin: str, line: str) -> Source:
    return Source(printable(origin), printable(line.strip()))
