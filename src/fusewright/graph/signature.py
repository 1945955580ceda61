"""How a graph looks to its caller: the arrays that go in and come out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.graph.index import Shape, Size, Symbol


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

    @property
    def ports(self) -> list[Port]:
        """The inputs, then the results that are no echo."""
        return [*self.inputs, *(result for result in self.results if isinstance(result, Port))]

    @property
    def sources(self) -> dict[Symbol, tuple[int, int]]:
        """For each symbol, the input and the axis that a call reads it from."""
        first: dict[Symbol, tuple[int, int]] = {}
        for k, port in enumerate(self.inputs):
            for axis, size in enumerate(port.shape):
                if isinstance(size, Symbol):
                    first.setdefault(size, (k, axis))
        return first

    def sizes(self, inputs: Sequence[np.ndarray[Any, Any]]) -> dict[Symbol, int]:
        """The value of each symbol in a call."""
        return {symbol: inputs[k].shape[axis] for symbol, (k, axis) in self.sources.items()}
