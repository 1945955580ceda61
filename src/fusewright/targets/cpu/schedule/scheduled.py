"""A program with a schedule for each step, down through its loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from fusewright.fuse.memory import Arena
from fusewright.graph.index import Size
from fusewright.kernel.ir import Buffer, Kernel, Nest, Program, Step
from fusewright.kernel.printing import format_nest, format_program, format_step
from fusewright.schedule.dim import Band
from fusewright.targets.cpu.schedule.contraction.model import ContractionSchedule
from fusewright.targets.cpu.schedule.model import Schedule

StepSchedule: TypeAlias = "Schedule | ContractionSchedule | NestSchedule"
ScheduledStep: TypeAlias = "tuple[Step, StepSchedule]"


class LazyBand(NamedTuple):
    """A band is worked out only on request. Without a kernel it takes no tiles."""

    kernel: Kernel | None = None
    make: Callable[[], Band] = lambda: Band(())


@dataclass(frozen=True)
class ScheduledProgram:
    """Long reductions have become several steps. There is a schedule for each step."""

    program: Program
    schedules: tuple[StepSchedule, ...]
    bands: tuple[LazyBand, ...] = ()

    @staticmethod
    def of(program: Program, pairs: Iterable[ScheduledStep]) -> ScheduledProgram:
        """The program with other steps."""
        listed = list(pairs)
        steps = tuple(step for step, _ in listed)
        return ScheduledProgram(replace(program, steps=steps), tuple(plan for _, plan in listed))

    @property
    def pairs(self) -> list[ScheduledStep]:
        return list(zip(self.program.steps, self.schedules, strict=True))

    def all_pairs(self) -> Iterator[ScheduledStep]:
        """Those inside loops and branches too."""
        for step, schedule in self.pairs:
            yield step, schedule
            for body in schedule.bodies if isinstance(schedule, NestSchedule) else ():
                yield from body.all_pairs()

    def text_of(self, number: int) -> str:
        """A step with its schedule."""
        step, schedule = self.program.steps[number], self.schedules[number]
        if not isinstance(schedule, NestSchedule):
            return f"{format_step(step)}\n{schedule}"
        assert isinstance(step, Nest)
        texts = [format_program(x.program, x.text_of, titled=False) for x in schedule.bodies]
        return f"{format_nest(step, texts)}\n{schedule}"


@dataclass(frozen=True)
class NestSchedule:
    """The buffers of each body lie in its arena, or, if they are small, on the stack.

    The threads share out the `blocks` of a loop that `is_shared`, which are runs of its rounds.
    `scratch` then has a `frame` for each block, and a thread uses that of the first it is given.
    Any other nest runs on the calling thread, and shares out the steps of its bodies.
    """

    bodies: tuple[ScheduledProgram, ...]
    arenas: tuple[Arena, ...]
    scratch: Buffer
    frame: Size  # in bytes
    round_work: Size  # about the nanoseconds of one run of a body
    work: Size
    blocks: Size = 1
    is_shared: bool = False
    is_ours: bool = False  # the scheduler has made it, out of plain kernels
    is_long: bool = False  # a loop that may run for so long that Ctrl-C must be able to stop it

    def __str__(self) -> str:
        return f"threads share {self.blocks} runs of rounds" if self.is_shared else "in order"
