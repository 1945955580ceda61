"""Schedules every step of a program for a CPU."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType

from fusewright.fuse.memory import phases
from fusewright.graph.ranges import is_below
from fusewright.kernel.ir import Buffer, Invocation, Kernel, Nest, Program
from fusewright.llvm.processor import Processor
from fusewright.schedule.dim import Tiles
from fusewright.schedule.tiling import traffic
from fusewright.targets.cpu.schedule import nests
from fusewright.targets.cpu.schedule.chain.find import with_chains
from fusewright.targets.cpu.schedule.conditional import with_conditional_stores
from fusewright.targets.cpu.schedule.contraction.few_rows import choice_by_rows
from fusewright.targets.cpu.schedule.contraction.solver import (
    contraction_band,
    reuses_operands,
    solve_contraction,
)
from fusewright.targets.cpu.schedule.inlined import inlined_schedule
from fusewright.targets.cpu.schedule.overrides import band
from fusewright.targets.cpu.schedule.parallel import split_for_threads
from fusewright.targets.cpu.schedule.scheduled import LazyBand, ScheduledProgram, ScheduledStep
from fusewright.targets.cpu.schedule.solver import call_schedule, plain_schedule, solve
from fusewright.targets.cpu.schedule.transposing import with_merged_rows

# In a body, a kernel of fewer points than this is never worth sharing out.
_SMALL_KERNEL = 1 << 14
_NO_TILES: Mapping[int, Tiles] = MappingProxyType({})


def schedule_program(
    program: Program,
    processor: Processor,
    plain: bool,
    constants: Collection[Buffer] = (),
    tiles: Mapping[int, Tiles] = _NO_TILES,
) -> ScheduledProgram:
    """Work on `constants` alone will be done once for all calls. `tiles` are by band."""
    scheduler = _Scheduler(processor, plain, frozenset(program.inputs), constants, tiles)
    return replace(scheduler.run(program), bands=tuple(scheduler.bands))


@dataclass(frozen=True)
class _Scheduler:
    processor: Processor
    plain: bool
    arguments: frozenset[Buffer]
    constants: Collection[Buffer]
    tiles: Mapping[int, Tiles]
    bands: list[LazyBand] = field(default_factory=list)
    is_body: bool = False
    is_serial: bool = False  # inside a loop whose rounds the threads share
    is_ours: bool = False  # inside a nest that this scheduler has made

    def run(self, given: Program) -> ScheduledProgram:
        may_nest = not (self.plain or self.is_serial or self.is_ours)
        program = with_chains(given, self.processor) if may_nest else given
        moved = [traffic(step) if isinstance(step, Kernel) else 0 for step in program.steps]
        launched: dict[int, int] = {}
        for phase in phases(program):
            launched |= dict.fromkeys(phase, sum(moved[k] for k in phase))
        theirs = {id(step) for step in given.steps}
        pairs: list[ScheduledStep] = []
        for number, step in enumerate(program.steps):
            if isinstance(step, Nest):
                pairs += self._nest(step, self.is_ours or id(step) not in theirs)
                self.bands.append(LazyBand())
            elif isinstance(step, Invocation):
                pairs.append((step, call_schedule(step)))
                self.bands.append(LazyBand())
            elif self.plain:
                pairs.append((step, plain_schedule(step)))
            elif reuses_operands(kernel := with_conditional_stores(step, self.arguments)):
                pairs += self._contraction(kernel, may_nest)
            else:
                is_piece = not program.pieced.isdisjoint(kernel.writes)
                pairs += self._kernel(kernel, launched[number] - moved[number], is_piece)
        scheduled = ScheduledProgram.of(program, pairs)
        return (
            nests.join_branches(scheduled)
            if any(isinstance(x, Nest) for x, _ in pairs)
            else scheduled
        )

    def _parts(self, kernel: Kernel) -> list[Kernel]:
        if self.is_serial or (self.is_body and is_below(kernel.points, _SMALL_KERNEL)):
            return [kernel]
        return list(split_for_threads(with_merged_rows(kernel), self.processor))

    def _kernel(self, kernel: Kernel, company: int, is_piece: bool) -> list[ScheduledStep]:
        if self.is_body and (inlined := inlined_schedule(kernel, self.processor)):
            return [(kernel, inlined)]
        pairs: list[ScheduledStep] = []
        for part in self._parts(kernel):
            asked = self.tiles.get(len(self.bands))
            solved = solve(part, self.processor, company, asked, is_piece=is_piece)
            pairs.append((part, solved))
            self.bands.append(LazyBand(part, partial(band, part, solved, self.processor)))
        return pairs

    def _contraction(self, kernel: Kernel, may_nest: bool) -> list[ScheduledStep]:
        processor, constants, asked = (
            self.processor,
            self.constants,
            self.tiles.get(len(self.bands)),
        )
        self.bands.append(LazyBand(kernel, partial(contraction_band, kernel, processor, constants)))
        if may_nest and (choice := choice_by_rows(kernel, processor, constants)):
            return self._nest(choice, is_ours=True, tiles={0: asked} if asked else {})

        def attendants(kernels: list[Kernel]) -> list[ScheduledStep]:
            return [(part, solve(part, processor)) for x in kernels for part in self._parts(x)]

        before, tiled, plan, after = solve_contraction(kernel, processor, constants, asked)
        return [*attendants(before), (tiled, plan), *attendants(after)]

    def _nest(
        self, nest: Nest, is_ours: bool, tiles: Mapping[int, Tiles] = _NO_TILES
    ) -> list[ScheduledStep]:
        """What is the same each time, such as packed weights, comes before the nest."""
        is_shared = not (self.plain or self.is_serial) and nests.shares_rounds(nest, self.processor)
        unproved = set() if is_ours else nests.unproved_buffers(nest)
        invariant = nests.invariant_buffers(nest, self.constants) - unproved
        is_serial = self.is_serial or is_shared
        inner = replace(self, constants=invariant, tiles=tiles, bands=[], is_body=True)
        inner = replace(inner, is_serial=is_serial, is_ours=is_ours)
        early: list[ScheduledStep] = []
        bodies = []
        for program in nest.bodies:
            hoisted, body = nests.hoist(inner.run(program), invariant, unproved)
            early += [(replace(step, origins=nest.origins), plan) for step, plan in hoisted]
            bodies.append(body)
        return [*early, nests.schedule_nest(nest, bodies, is_shared, is_ours)]
