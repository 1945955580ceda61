"""How a graph looks to its caller: the arrays that go in and come out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.graph.index import Shape, Size


@dataclass(frozen=True)
class Port:
    """A dense, row-major array. It has its node's bytes, but may differ in shape and type.

    A complex port, say, stands for a float node with a last axis of 2.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape


@dataclass(frozen=True)
class Echo:
    """A result that is an input array itself. Its slot among the outputs is never written."""

    name: str
    input: int


@dataclass(frozen=True)
class Requirement:
    """A call is refused with `message` unless `size >= 0`."""

    size: Size
    message: str


@dataclass(frozen=True)
class Failure:
    """What a graph's check raises."""

    error: type[Exception]
    message: str


@dataclass(frozen=True)
class Signature:
    """`inputs` go with `Graph.inputs`, the ports among `results` with `Graph.outputs`, and
    `failures` with `Graph.checks`. `written` lists the inputs that the graph updates.

    Each symbol stands alone as a dimension of some input, from which a call reads it.
    """

    name: str
    inputs: tuple[Port, ...]
    results: tuple[Port | Echo, ...]
    written: tuple[int, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    failures: tuple[Failure, ...] = ()
