"""Searches a compilation's tilings for the fastest, by timing them."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusewright.compiler.repository import FORMAT, Entry, Keys
from fusewright.compiler.targets import artefact_of
from fusewright.errors import ScheduleError
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port
from fusewright.runtime.threads import get_num_threads
from fusewright.schedule.dim import Band, Dim, format_dim, read_dim
from fusewright.system.forks import cached_property
from fusewright.system.timing import format_seconds, time_calls
from fusewright.targets.pipeline import Compilation
from fusewright.targets.weights import bytes_of
from fusewright.tuning.advice import band_extents, described
from fusewright.tuning.space import neighbours
from fusewright.verify import Reference

# A smaller gain cannot be told from the luck of where the code happens to lie.
_LEAST_GAIN = 1.03
_SAMPLE_SECONDS = 0.002
_ROUNDS, FINAL_ROUNDS = 3, 7


# Values for some of a compilation's `tuned_attributes`. None at all is the default.
Settings = dict[str, str]


class Outcome(NamedTuple):
    settings: Settings
    seconds: float
    default_seconds: float
    candidates: int

    def entry(self, keys: Keys, compilation: Compilation) -> Entry:
        return Entry(
            format=FORMAT,
            structure=keys.structure,
            machine=str(compilation.hardware),
            bands=band_extents(compilation),
            dim=self.settings.get("dim", ""),
            bind_block=self.settings.get("bind_block", ""),
            bind_thread=self.settings.get("bind_thread", ""),
            threads=get_num_threads(),
            seconds=float(f"{self.seconds:.4g}"),
            default_seconds=float(f"{self.default_seconds:.4g}"),
        )


@dataclass
class _Candidate:
    settings: Settings
    kernel: Any


@dataclass(frozen=True)
class Problem:
    """A compilation to find the fastest `dim` for, and the arrays to time it on."""

    compilation: Compilation
    inputs: Sequence[Array]

    def build(self, settings: Settings) -> Any:
        compilation = self.compilation.with_options(**settings) if settings else self.compilation
        return compilation.load(artefact_of(compilation))

    def nearby(self, settings: Settings) -> Iterator[Settings]:
        start = read_dim(settings["dim"]) if settings else {}
        texts = map(format_dim, _nearby(self._bands, start))
        return ({"dim": text} if text else {} for text in texts)

    def timed_call(self, kernel: Any, inputs: Sequence[Array], out: Any) -> Callable[[], object]:
        return lambda: kernel(*inputs, out=out)

    @cached_property
    def _bands(self) -> list[Band]:
        return self.compilation.bands()

    def fault(self, kernel: Any, found: Sequence[Array], default: Sequence[Array]) -> str | None:
        """Judges a candidate whose results lack the default's bits."""
        return self._reference.mismatch(kernel)

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self.compilation.graph, self.compilation.signature, self.inputs)


def search(problem: Problem, deadline: float, progress: Callable[[str], object]) -> Outcome:
    """Climbs from the default until `time.monotonic` reaches `deadline`, or no step is left."""
    best = default = _Candidate({}, problem.build({}))
    bench = Bench(problem, default.kernel)
    progress(f"default: {format_seconds(bench.time(default.kernel))}")
    tried, count, nearby = {""}, 0, problem.nearby({})
    while time.monotonic() < deadline and (settings := next(nearby, None)) is not None:
        if (text := described(settings)) in tried:
            continue
        tried.add(text)
        try:
            kernel = problem.build(settings)
        except ScheduleError:  # the tiles overflow together
            continue
        count += 1
        if fault := bench.mismatch(kernel):
            progress(f"{text} is rejected: {fault}")
        elif bench.beats(kernel, best.kernel, 1) and bench.beats(kernel, best.kernel, _ROUNDS):
            best, nearby = _Candidate(settings, kernel), problem.nearby(settings)
            progress(f"candidate {count}, {text}: {format_seconds(bench.time(kernel))}")
    # The best of many noisy times flatters, so the winner must win again.
    if best is default or not bench.beats(best.kernel, default.kernel, FINAL_ROUNDS):
        seconds = bench.time(default.kernel)
        return Outcome({}, seconds, seconds, count)
    pairs = bench.race(best.kernel, default.kernel, _ROUNDS)
    seconds, default_seconds = map(statistics.median, zip(*pairs, strict=True))
    return Outcome(best.settings, seconds, default_seconds, count)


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


class Bench:
    """Checks and times kernels, all on the same arrays."""

    def __init__(self, problem: Problem, default: Any) -> None:
        self.problem, self.signature = problem, problem.compilation.signature
        written = self.signature.written
        self.inputs = [x.copy() if k in written else x for k, x in enumerate(problem.inputs)]
        self.out = default(*self.inputs)
        slots = zip(self.signature.results, self.out, strict=True)
        self.outputs = [array for slot, array in slots if isinstance(slot, Port)]
        self.results = [*self.outputs, *(self.inputs[k] for k in written)]
        self.expected = [array.copy() for array in self.results]

    def _restore(self) -> None:
        for k in self.signature.written:
            self.inputs[k][...] = self.problem.inputs[k]

    def mismatch(self, kernel: Any) -> str | None:
        """Only a kernel that lacks the default's bits needs a slower judgement."""
        pairs = [
            (bytes_of(a), bytes_of(b)) for a, b in zip(self.results, self.expected, strict=True)
        ]
        for result, expected in pairs:
            np.invert(expected, out=result)  # so that an element that is not written shows
        self._restore()
        kernel(*self.inputs, out=self.out)
        is_same = all(np.array_equal(*pair) for pair in pairs)
        return None if is_same else self.problem.fault(kernel, self.results, self.expected)

    def time(self, kernel: Any) -> float:
        self._restore()
        call = self.problem.timed_call(kernel, self.inputs, self.out)
        return time_calls(call, _SAMPLE_SECONDS).median

    def race(self, kernel: Any, rival: Any, rounds: int) -> list[tuple[float, float]]:
        """They take turns, so that a change in the machine's speed meets both."""
        return [(self.time(kernel), self.time(rival)) for _ in range(rounds)]

    def beats(self, kernel: Any, rival: Any, rounds: int) -> bool:
        wins = sum(own * _LEAST_GAIN < other for own, other in self.race(kernel, rival, rounds))
        return 3 * wins >= 2 * rounds
