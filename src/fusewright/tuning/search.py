"""Searches a compilation's tilings for the fastest, by timing them."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusewright.compiler.targets import artefact_of
from fusewright.errors import ScheduleError
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port
from fusewright.schedule.dim import Band, Dim, format_dim
from fusewright.system.forks import cached_property
from fusewright.system.timing import format_seconds, time_calls
from fusewright.targets.pipeline import Compilation
from fusewright.tuning.space import neighbours
from fusewright.verify import Reference

# A smaller gain cannot be told from the luck of where the code happens to lie.
_LEAST_GAIN = 1.03
_SAMPLE_SECONDS = 0.002
_ROUNDS, _FINAL_ROUNDS = 3, 7


class Outcome(NamedTuple):
    dim: str
    seconds: float
    default_seconds: float
    candidates: int


@dataclass
class _Candidate:
    dim: Dim
    kernel: Any


def search(
    compilation: Compilation,
    inputs: Sequence[Array],
    deadline: float,
    progress: Callable[[str], object],
) -> Outcome:
    """Climbs from the default until `time.monotonic` reaches `deadline`, or no step is left."""
    bands = compilation.bands()
    best = default = _Candidate({}, compilation.load(artefact_of(compilation)))
    bench = _Bench(compilation, inputs, default.kernel)
    progress(f"default: {format_seconds(bench.time(default.kernel))}")
    tried, count, nearby = {""}, 0, _nearby(bands, {})
    while time.monotonic() < deadline and (dim := next(nearby, None)) is not None:
        if (text := format_dim(dim)) in tried:
            continue
        tried.add(text)
        try:
            kernel = compilation.load(artefact_of(compilation.with_options(dim=text)))
        except ScheduleError:  # the tiles overflow together
            continue
        count += 1
        if fault := bench.mismatch(kernel):
            progress(f"dim {text!r} is rejected: {fault}")
        elif bench.beats(kernel, best.kernel, 1) and bench.beats(kernel, best.kernel, _ROUNDS):
            best, nearby = _Candidate(dim, kernel), _nearby(bands, dim)
            progress(f"candidate {count}, dim {text!r}: {format_seconds(bench.time(kernel))}")
    # The best of many noisy times flatters, so the winner must win again.
    if best is default or not bench.beats(best.kernel, default.kernel, _FINAL_ROUNDS):
        seconds = bench.time(default.kernel)
        return Outcome("", seconds, seconds, count)
    pairs = bench.race(best.kernel, default.kernel, _ROUNDS)
    seconds, default_seconds = map(statistics.median, zip(*pairs, strict=True))
    return Outcome(format_dim(best.dim), seconds, default_seconds, count)


def _nearby(bands: Sequence[Band], dim: Dim) -> Iterator[Dim]:
    """One step away, and then two."""
    shuffle = random.Random(0).shuffle
    near = list(neighbours(bands, dim))
    shuffle(near)
    yield from near
    for step in near:
        far = list(neighbours(bands, step))
        shuffle(far)
        yield from far


class _Bench:
    """Checks and times kernels, all on the same arrays."""

    def __init__(self, compilation: Compilation, inputs: Sequence[Array], default: Any) -> None:
        self.compilation, self.originals = compilation, inputs
        signature = compilation.signature
        self.inputs = [x.copy() if k in signature.written else x for k, x in enumerate(inputs)]
        self.out = default(*self.inputs)
        slots = zip(signature.results, self.out, strict=True)
        self.outputs = [array for slot, array in slots if isinstance(slot, Port)]
        self.expected = [array.copy() for array in self._results()]

    def _results(self) -> list[Array]:
        written = [self.inputs[k] for k in self.compilation.signature.written]
        return [array.reshape(-1).view(np.uint8) for array in (*self.outputs, *written)]

    def _restore(self) -> None:
        for k in self.compilation.signature.written:
            self.inputs[k][...] = self.originals[k]

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self.compilation.graph, self.compilation.signature, self.originals)

    def mismatch(self, kernel: Any) -> str | None:
        """Only a kernel that lacks the default's bits needs the interpreter, which is slow."""
        for result, expected in zip(self._results(), self.expected, strict=True):
            np.invert(expected, out=result)  # so that an element that is not written shows
        self._restore()
        kernel(*self.inputs, out=self.out)
        is_same = all(map(np.array_equal, self._results(), self.expected))
        return None if is_same else self._reference.mismatch(kernel)

    def time(self, kernel: Any) -> float:
        self._restore()
        inputs, out = self.inputs, self.out
        return time_calls(lambda: kernel(*inputs, out=out), _SAMPLE_SECONDS).median

    def race(self, kernel: Any, rival: Any, rounds: int) -> list[tuple[float, float]]:
        """They take turns, so that a change in the machine's pace meets both."""
        return [(self.time(kernel), self.time(rival)) for _ in range(rounds)]

    def beats(self, kernel: Any, rival: Any, rounds: int) -> bool:
        wins = sum(own * _LEAST_GAIN < other for own, other in self.race(kernel, rival, rounds))
        return 3 * wins >= 2 * rounds
