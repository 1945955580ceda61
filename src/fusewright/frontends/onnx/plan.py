"""A compiled model. Running one needs neither the `onnx` package nor the compiler."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.files import ModelFiles, Weight
from fusewright.graph.index import estimate
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port
from fusewright.runtime.binary import Binary
from fusewright.runtime.cache import mapped
from fusewright.runtime.kernel import Kernel
from fusewright.system.host import SYSTEM

_ALIGNMENT = 64
_LEAST_MAPPED_BYTES = 1 << 20


@dataclass(frozen=True)
class Probe:
    """A result of one stage that the next ones were translated for.

    Where it `is_free`, it is the value of a size symbol. Elsewhere it must be the `example`.
    """

    key: str
    example: Array
    is_free: Array

    def sizes(self, found: Array) -> list[int] | None:
        """The values of its symbols, or None if it does not fit."""
        found, is_fixed = found.reshape(-1), ~self.is_free
        sizes: list[int] = found[self.is_free].tolist()
        fits = found[is_fixed].tobytes() == self.example[is_fixed].tobytes()
        return sizes if fits and all(0 <= size <= limits.ELEMENTS for size in sizes) else None


@dataclass(frozen=True)
class Code:
    """With the weights that it reads as they are in the model."""

    binary: Binary
    weights: tuple[Weight, ...]


@dataclass(frozen=True)
class Stage:
    """One native call. A run keeps a list of arrays, which starts as the feeds. Each stage adds
    its results, and then an empty array of the shape `(0, size)` for each symbol of its probe.

    `main` takes those `arguments`, its weights, and the results of the `preparations`.
    """

    main: Code
    arguments: tuple[int, ...]
    preparations: tuple[Code, ...]
    probe: Probe | None  # of the first result
    load: Callable[[Binary], Any] = Kernel


@dataclass(frozen=True)
class Plan:
    """For the feeds of these names, and for those sizes and values that its stages accept."""

    feeds: tuple[str, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[int, ...]  # places in the list of arrays


class LoadedPlan:
    """`model_key` stands for the contents of the files."""

    def __init__(self, plan: Plan, files: ModelFiles, model_key: object) -> None:
        self._plan = plan
        self._stages = [
            (stage.load(stage.main.binary).attempt, stage, _weights(stage, files, model_key))
            for stage in plan.stages
        ]

    def run(self, feeds: Mapping[str, Any], observed: dict[str, Array]) -> list[Array] | None:
        """None if the feeds do not fit. Then `observed` has gained what the probes found."""
        if len(feeds) != len(self._plan.feeds):
            return None
        arrays: list[Any] = [*map(feeds.get, self._plan.feeds)]
        for attempt, stage, weights in self._stages:
            results = attempt(*map(arrays.__getitem__, stage.arguments), *weights)
            if results is None:
                return None
            arrays += results
            if stage.probe:
                observed[stage.probe.key] = results[0]
                if (sizes := stage.probe.sizes(results[0])) is None:
                    return None
                arrays += [np.empty((0, size), np.uint8) for size in sizes]
        return [*map(arrays.__getitem__, self._plan.outputs)]


def _weights(stage: Stage, files: ModelFiles, model_key: object) -> list[Array]:
    """The two kinds are cached apart, since programs that pack differently can share the first."""

    def prepared() -> Iterator[Iterator[memoryview]]:
        for code in stage.preparations:
            own = code.binary.ports[len(code.weights) :]
            results = [np.empty(_shape(port), port.dtype) for port in own]
            Kernel(code.binary)(*map(files.read, code.weights), out=results)
            yield from map(files.chunks, results)

    def contents(weights: Sequence[Weight]) -> object:
        return model_key, [x.tobytes() if isinstance(x, np.ndarray) else repr(x) for x in weights]

    ports, kept = stage.main.binary.signature.inputs[len(stage.arguments) :], stage.main.weights
    key = [(contents(code.weights), code.binary.code) for code in stage.preparations]
    return [
        *_shared(contents(kept), ports[: len(kept)], lambda: map(files.chunks, kept)),
        *_shared(key, ports[len(kept) :], prepared),
    ]


def _shared(
    key: object, ports: Sequence[Port], make: Callable[[], Iterator[Iterator[memoryview]]]
) -> list[Array]:
    """Arrays in one block of the cache. `make` yields the chunks of each in turn."""
    lengths = [math.prod(_shape(port)) * port.dtype.itemsize for port in ports]
    ends = list(itertools.accumulate(length + -length % _ALIGNMENT for length in lengths))

    if sum(ends[-1:]) > SYSTEM.usable_memory():
        raise MemoryError

    def pieces() -> Iterator[memoryview]:
        for length, chunks in zip(lengths, make(), strict=True):
            yield from chunks
            yield memoryview(bytes(-length % _ALIGNMENT))

    if sum(ends[-1:]) >= _LEAST_MAPPED_BYTES:
        block = np.frombuffer(mapped(key, ends[-1], pieces), np.uint8)
    else:
        spare = np.zeros(sum(ends[-1:]) + _ALIGNMENT, np.uint8)
        block, start = spare[-spare.ctypes.data % _ALIGNMENT :], 0
        for piece in pieces():
            block.data[start : (start := start + len(piece))] = piece
    return [
        block[start : start + length].view(port.dtype).reshape(_shape(port))
        for port, start, length in zip(ports, [0, *ends], lengths, strict=False)
    ]


def _shape(port: Port) -> list[int]:
    return [estimate(size) for size in port.shape]
