"""What the interpreter has in place of a program's values.

Besides these, there are immutable constants, `Varying` numbers, lazy arrays, and the tuples, lists
and dicts that the program makes, which are real ones that hold such values.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from fusewright.frontends.numpy.lazy import Lazy
from fusewright.frontends.numpy.python.cfg import ControlFlowGraph
from fusewright.frontends.numpy.scopes import Scope
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node


class Absent(enum.Enum):
    NULL = enum.auto()  # an unbound variable, or the empty slot of a call
    KEPT = enum.auto()  # whatever the real frame holds
    DEAD = enum.auto()  # nothing is going to read it
    LOST = enum.auto()  # it depends on data in a way that no graph can hold


NULL, KEPT, DEAD, LOST = Absent


class Quiet(enum.Enum):
    """An `np.errstate` that only ignores errors, as a kernel does anyway."""

    MANAGER = enum.auto()
    METHOD = enum.auto()  # its `__enter__` or its `__exit__`


@dataclass(eq=False)
class External:
    """A real object, which a plan finds in `source`. Only its type has been guarded.

    `path` names it in the profile. It `is_captured` unless it is an argument, or an item of one.
    """

    value: Any
    source: str
    path: Any
    is_captured: bool = False
    changes: dict[Any, Any] = field(default_factory=dict)  # to its items or attributes
    has_grown: bool = False


class Unread(External):
    """A variable of a real frame, on which nothing depends until it is read."""


@dataclass(eq=False)
class Frame:
    cfg: ControlFlowGraph
    globals: External
    builtins: External
    scope: Scope
    variables: dict[str, Any]
    closure: dict[str, Any]  # a `Cell` or a real one for each free variable
    stack: list[Any] = field(default_factory=list)
    at: int = 0
    previous: int = -1
    loop: NativeLoop | None = None
    rounds: dict[int, int] = field(default_factory=dict)  # how many were unrolled, by loop
    reads: int = 0  # of the heap, at the latest statement
    flags: int = 0
    combine: Callable[[Any, Any], Any] | None = None  # takes what a generator would yield
    real_cells: dict[str, str] | None = None  # their sources, if the region is part of this frame


@dataclass(eq=False)
class NativeLoop:
    header: int
    depth: int  # of the stack
    flags: int  # how many the heap had read before it
    exits: dict[int, int] = field(default_factory=dict)  # with how many inner loops each leaves
    tests: list[Node] = field(default_factory=list)  # the conditions on which it ends
    tests_variable: bool = False


@dataclass(eq=False)
class Cell:
    frame: Frame
    name: str


@dataclass(eq=False)
class Function:
    """One that the region defines."""

    code: CodeType
    globals: External
    builtins: External
    closure: tuple[Any, ...] = ()
    defaults: Any = None
    keyword_defaults: Any = None
    annotations: Any = None


@dataclass(eq=False)
class Bound:
    """A method. A string names one of an array or a container."""

    function: Any
    owner: Any


@dataclass(eq=False)
class Instance:
    """An object that the region makes."""

    kind: type
    attributes: dict[str, Any]


@dataclass(eq=False)
class Super:
    after: type
    owner: Any


@dataclass(eq=False)
class Range:
    start: Any
    stop: Any
    step: Any


@dataclass(eq=False)
class Cursor:
    """An iterator. If it `is_uniform`, `item` takes a loop's counter too."""

    length: Callable[[], Size]
    item: Callable[[Size], Any]
    is_uniform: bool
    holds: Any
    scope: Scope | None  # None once another iterator has taken it over
    position: Size = 0
    is_unrolled: bool = False


@dataclass(eq=False)
class Generator:
    frame: Frame
    is_over: bool = False


@dataclass(eq=False)
class Choice:
    """A scalar whose type depends on data, as that of a sum does which starts as the int 0.

    `value` holds it exactly, whichever of `kinds` it is, and `tag` says which.
    """

    value: Lazy
    tag: Lazy
    kinds: tuple[type, ...]


class JitFunction:
    """A compiled function. The interpreter reads its `__wrapped__` instead."""

    __wrapped__: Callable[..., Any]
    binds: bool  # whether it is a method when it stands in a class
