"""Tunes a description for this machine's CPU or GPU, on request or as it is built."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fusewright.compiler import repository
from fusewright.compiler.repository import Entry
from fusewright.compiler.targets import compilation_of
from fusewright.errors import ArgumentError, FusewrightError, ScheduleError
from fusewright.frontends.description import (
    Description,
    Source,
    read_description,
)
from fusewright.runtime.cache import cached
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation
from fusewright.tuning.advice import Advice, look_up
from fusewright.tuning.keys import keys_of
from fusewright.tuning.search import Problem, search
from fusewright.verify import description_inputs

DEFAULT_SECONDS = 5.0
TUNED_TARGETS = "cpu", "cuda"
_ONLINE_SECONDS = {1: 1.0, 2: DEFAULT_SECONDS, 3: 30.0}


class Tuned(NamedTuple):
    """`dim` is empty if the default is the fastest. The times are of one call.

    `candidates` is how many tilings were timed, or None if the repository had the answer.
    `attrs` are the attributes that were found: `dim`, or on CUDA the shapes of the launch.
    """

    dim: str
    seconds: float
    default_seconds: float
    candidates: int | None
    repository: Path
    attrs: dict[str, str]

    @staticmethod
    def of(entry: Entry, candidates: int | None, path: Path) -> Tuned:
        times = entry.seconds, entry.default_seconds
        return Tuned(entry.dim, *times, candidates, path, entry.settings)


class Measured(NamedTuple):
    entry: Entry
    candidates: int | None


@dataclass(frozen=True)
class Tuning:
    """`of` and `keep` run where the repository is. `measure` may run on another machine.

    `obstacle` says why the repository cannot be written, which matters only if there is a search.
    """

    source: Source
    options: Options
    seconds: float
    size: int | None
    path: Path
    keys: repository.Keys
    known: Advice
    obstacle: FusewrightError | None
    target: str

    @staticmethod
    def of(
        source: Source,
        options: Options,
        seconds: float,
        force: bool = False,
        size: int | None = None,
        target: str = "cpu",
    ) -> Tuning:
        check_settings(options, seconds)
        if target not in TUNED_TARGETS:
            raise ArgumentError(f"only cpu and cuda can be tuned, not {target!r:.40}")
        if target == "cuda" and (options.bind_block or options.bind_thread):
            raise ScheduleError("there is nothing to tune with a bind_block or a bind_thread")
        path, keys = repository.path_to_write(options), keys_of(read_description(source).document)
        record, _ = repository.read_record(path, keys)
        known, obstacle = Advice() if force else Advice(record), None
        try:
            repository.require_writable(path)
        except FusewrightError as error:
            obstacle = error
        return Tuning(source, options, seconds, size, path, keys, known, obstacle, target)

    def measure(self, progress: Callable[[str], object] = lambda _: None) -> Measured:
        deadline, size = time.monotonic() + self.seconds, self.size
        description = read_description(self.source)
        compilation = _start(description, self.options, self.target)
        if entry := self.known.steer(compilation).entry:
            return Measured(entry, None)
        if _is_dynamic(description) and not (isinstance(size, int) and size > 0):
            name = self.source.name
            raise ArgumentError(f"{name} has dynamic dimensions: give the size to tune them at")
        if self.obstacle:
            raise self.obstacle
        inputs = description_inputs(description, size=size or 1)
        best = search(self._kind(compilation, inputs), deadline, progress)
        return Measured(best.entry(self.keys, compilation), best.candidates)

    @property
    def _kind(self) -> type[Problem]:
        if self.target == "cpu":
            return Problem
        from fusewright.tuning.launches import (
            LaunchProblem,  # a CPU's build never loads CUDA's code
        )

        return LaunchProblem

    def keep(self, measured: Measured) -> Tuned:
        entry, candidates = measured
        if candidates is not None:
            repository.add_entry(self.path, self.keys, entry)
        return Tuned.of(entry, candidates, self.path)


def advice_for(source: Source, options: Options, runs_on_this_cpu: bool) -> Advice:
    """What the repository holds, after `online_tuning` has added to it."""
    advice = look_up(source, options)
    if not (options.online_tuning and runs_on_this_cpu and _leaves_room(options)):
        return advice

    def is_due() -> bool:
        description = read_description(source)
        return not _is_dynamic(description) and not advice.steer(_start(description, options)).entry

    machine = compilation_of("cpu").machine(options)
    if not cached(("is due for tuning", source, advice.record, options, machine), is_due):
        return advice
    tuning = Tuning.of(source, options, _ONLINE_SECONDS[options.online_tuning])
    tuning.keep(tuning.measure())
    return look_up(source, options)


def check_settings(options: Options, seconds: float) -> None:
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise ArgumentError(f"cannot tune for {seconds!r:.40} seconds")
    if not _leaves_room(options):
        raise ScheduleError("there is nothing to tune with a dim, or without schedule or use_repo")


def _leaves_room(options: Options) -> bool:
    return options.schedule and options.use_repo and not options.dim


def _start(description: Description, options: Options, target: str = "cpu") -> Compilation:
    kind = compilation_of(target)
    kind.machine(options)  # refuses a processor whose code cannot run here
    return kind(description.graph, description.signature, options)


def _is_dynamic(description: Description) -> bool:
    return not all(isinstance(n, int) for port in description.signature.inputs for n in port.shape)
