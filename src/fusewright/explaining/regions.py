"""Works out the report on what a front end has compiled."""

from __future__ import annotations

import re
from collections.abc import Iterator

from fusewright.compiler.parts import Part, recurring_parts
from fusewright.compiler.tuned import renumbered, with_tilings
from fusewright.explaining.kernels import Group, PlanReader
from fusewright.explaining.measure import Stopwatch
from fusewright.explaining.model import Code, Flow, Line, Measurement, Region
from fusewright.explaining.outline import Outline, Subject
from fusewright.graph.printing import printable
from fusewright.kernel.printing import format_program
from fusewright.targets.pipeline import Compilation
from fusewright.targets.reproducer import reproducible

# The stages of a larger graph would bury the rest of the report.
_MOST_NODES_WITH_STAGES = 200


def report_on(outline: Outline, stopwatch: Stopwatch | None) -> Flow:
    steps = [_region(x, stopwatch) if isinstance(x, Subject) else x for x in outline.steps]
    lines = [
        Line(x.number, printable(x.text.rstrip().expandtabs()), x.how, printable(x.reason))
        for x in outline.listing
    ]
    return Flow(printable(outline.name), printable(outline.note), steps, lines)


def _region(subject: Subject, stopwatch: Stopwatch | None) -> Region:
    compilation = subject.compilation if subject.is_steered else with_tilings(subject.compilation)
    with reproducible(compilation):
        is_small = len(compilation.graph.nodes()) <= _MOST_NODES_WITH_STAGES
        is_shown = is_small if subject.shows_stages is None else subject.shows_stages
        stages = dict(compilation.stages()) if is_shown else {}
        preparation, parts = recurring_parts(compilation)
        firsts: dict[str, Group] = {}
        groups = [_group(part, compilation, firsts) for part in parts]
        reader = PlanReader.of(compilation, subject.line_of)
        kernels = reader.kernels(groups)
        if stopwatch:
            memory = stopwatch.memory_for(compilation, subject.inputs, preparation)
            times: dict[str, Measurement] = {}
            for kernel, part, moved in zip(kernels, parts, reader.traffic(groups), strict=True):
                kernel.measured = stopwatch.time(part, memory, moved, times.get(kernel.same_as))
                times[kernel.name] = kernel.measured
        return Region(kernels, stages | subject.more_stages)


def _group(part: Part, whole: Compilation, firsts: dict[str, Group]) -> Group:
    """`firsts` gains it, unless it has one that is the same but for its buffers."""

    def generate() -> Iterator[tuple[str, str]]:
        with reproducible(whole):
            yield from part.compilation.generated()

    schedule = format_program(part.program, part.compilation.scheduled_text, titled=False)
    own = Group(part.numbers, schedule, Code(generate))
    first = firsts.setdefault(_without_names(schedule, part), own)
    return own if first is own else Group(part.numbers, schedule, first.code, first)


def _without_names(schedule: str, part: Part) -> str:
    buffers = dict.fromkeys(x for step in part.program.steps for x in (*step.reads, *step.writes))
    names = {x.name: f"<{k} {x.dtype} {x.size}>" for k, x in enumerate(buffers)}
    return renumbered(re.sub(r"[\w.]+", lambda word: names.get(word[0], word[0]), schedule))
