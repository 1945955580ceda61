"""Tunes a large program one kernel at a time, since compiling all of it for each try is slow."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.compiler import repository
from fusewright.compiler.frozen import FrozenCompilation
from fusewright.compiler.parts import SIZES, aligned_zeros, signature_of
from fusewright.compiler.targets import artefact_of
from fusewright.compiler.tuned import TunableKernel, for_band, tiled, tunable_kernels
from fusewright.compiler.unit import Loaded
from fusewright.fuse.planner import Plan
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port
from fusewright.kernel.ir import Program
from fusewright.reference.comparison import sizes_of
from fusewright.reference.distance import distance, tolerance_of
from fusewright.schedule.dim import Dim
from fusewright.system.forks import cached_property
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.tuning.search import FINAL_ROUNDS, Bench, Outcome, Problem, Settings, search
from fusewright.tuning.tuner import Tuned

# A kernel with less of the program's time than this is not worth a search.
_LEAST_SHARE = 0.01


def tune_kernels(
    compilation: CpuCompilation,
    inputs: Sequence[Array],
    path: Path,
    seconds: float,
    force: bool,
    progress: Callable[[str], object],
) -> Iterator[tuple[str, Tuned]]:
    """Names each distinct kernel, the slowest first, as soon as its entry is in the repository."""
    repository.require_writable(path)
    copies: dict[repository.Keys, list[TunableKernel]] = {}
    for tunable in tunable_kernels(compilation):
        copies.setdefault(tunable.keys, []).append(tunable)
    if not copies:
        return
    whole = _Whole(compilation, inputs)
    problems = {keys: whole.isolate(same[0]) for keys, same in copies.items()}
    problems = {keys: x for keys, x in problems.items() if len(x.compilation.bands()) == 1}
    costs = {keys: len(copies[keys]) * _default_seconds(x) for keys, x in problems.items()}
    for keys in sorted(costs, key=costs.__getitem__, reverse=True):
        if costs[keys] < _LEAST_SHARE * sum(costs.values()):
            break
        name, problem = _name(copies[keys]), problems[keys]
        record, _ = repository.read_record(path, keys)
        entry = next((x for x in record.entries if x.machine == compilation.hardware), None)
        candidates = None
        if force or not entry:
            progress(name)
            best = search(problem, time.monotonic() + seconds, progress)
            if (dim := best.settings.get("dim")) and (why := whole.objection(dim, copies[keys])):
                progress(f"dim {dim!r} is rejected: {why}")
                best = Outcome({}, best.default_seconds, best.default_seconds, best.candidates)
            entry, candidates = best.entry(keys, problem.compilation), best.candidates
            repository.add_entry(path, keys, entry)
        yield name, Tuned.of(entry, candidates, path)


def _name(same: Sequence[TunableKernel]) -> str:
    first = same[0]
    origins = ", ".join(first.kernel.origins[:1]) + ", ..." * (len(first.kernel.origins) > 1)
    others = f" and {len(same) - 1} like it" if len(same) > 1 else ""
    return f"band {first.band} ({origins or 'a copy'}){others}"


def _default_seconds(problem: Problem) -> float:
    kernel = problem.build({})
    return Bench(problem, kernel).time(kernel)


@dataclass(frozen=True)
class _Comparing(Problem):
    """Its candidates are judged by their distance from the default, which needs no graph."""

    tolerance: float

    def build(self, settings: Settings) -> Any:
        return self.load(self.compilation.with_options(dim=settings.get("dim")))

    def load(self, compilation: Any) -> Any:
        """Work on frozen inputs is done here, and so is not timed."""
        if not isinstance(compilation, FrozenCompilation):
            return compilation.load(artefact_of(compilation))
        prepare, kernel = (half.load(artefact_of(half)) for half in compilation.halves())
        return Loaded(kernel, prepare(*(self.inputs[k] for k in compilation.frozen)))

    def fault(self, kernel: Any, found: Sequence[Array], default: Sequence[Array]) -> str | None:
        error = distance(found, default)
        return None if error <= self.tolerance else f"it differs from the default by {error:.1e}"


@dataclass(frozen=True)
class _Isolated(FrozenCompilation):
    """One kernel of a program. It has no graph."""

    program: Program = field(kw_only=True)

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.program, [{}], [[]], {})

    @cached_property
    def simplified(self) -> Graph:
        return self.graph


class _Whole:
    """The program on its real inputs. A kernel that wins alone may lose among the others."""

    def __init__(self, compilation: CpuCompilation, inputs: Sequence[Array]) -> None:
        self.compilation, self.sizes = compilation, compilation.signature.sizes(inputs)
        self.problem = _Comparing(compilation, inputs, tolerance_of(compilation.graph))
        self.dim: Dim = {}

    def isolate(self, tunable: TunableKernel) -> Problem:
        kernel, whole = tunable.kernel, self.compilation
        buffers = tuple(dict.fromkeys((*kernel.reads, *kernel.writes)))
        program = Program((*buffers, SIZES), (), (kernel,))
        signature = signature_of(program, whole.signature)
        frozen = tuple(k for k, buffer in enumerate(buffers) if buffer in tunable.constants)
        alone = _Isolated(Graph((), ()), signature, whole.options, frozen=frozen, program=program)
        inputs = [_harmless(port, self.sizes) for port in signature.inputs]
        return _Comparing(alone, inputs, self.problem.tolerance)

    @cached_property
    def _best(self) -> Any:
        return self.problem.load(self.compilation)

    @cached_property
    def _bench(self) -> Bench:
        return Bench(self.problem, self._best)

    def objection(self, own: str, same: Sequence[TunableKernel]) -> str | None:
        """Why a kernel's best tiles will not do in the program. If they will, it keeps them."""
        dim = {**self.dim, **{k: x for copy in same for k, x in for_band(own, copy.band).items()}}
        kernel = self.problem.load(tiled(self.compilation, dim))
        if fault := self._bench.mismatch(kernel):
            return fault
        if self._bench.beats(self._best, kernel, FINAL_ROUNDS):
            return "the whole program is slower with it"
        self.dim, self._best = dim, kernel
        return None


def _harmless(port: Port, sizes: Mapping[Symbol, int]) -> Array:
    """Floats are near 1, so that sums do not cancel. Wide integers, as indices, are 0."""
    shape, rng = sizes_of(port.shape, sizes), np.random.default_rng(0)
    array: Array = np.ndarray(
        shape, port.dtype, aligned_zeros(math.prod(shape) * port.dtype.itemsize)
    )
    if port.dtype.kind in "fV":
        array[...] = rng.random(shape, np.float32) + 0.25
    elif port.dtype.itemsize == 1:
        array[...] = rng.integers(0, 2, shape, np.uint8)
    return array
