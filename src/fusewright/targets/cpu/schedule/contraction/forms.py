"""Chooses the form in which a contraction is tiled: as it is or in words, and whole or in parts."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from fusewright.kernel.ir import Buffer, Kernel
from fusewright.kernel.printing import format_kernel
from fusewright.llvm.processor import Processor
from fusewright.schedule.split import split_totals
from fusewright.system.memos import memoised
from fusewright.targets.cpu.schedule.contraction.choice import Chooser
from fusewright.targets.cpu.schedule.contraction.cycles import kernel_cycles, least_cycles
from fusewright.targets.cpu.schedule.contraction.product import Choice
from fusewright.targets.cpu.schedule.contraction.words import in_words

# A sum is shared out in parts at least this long, if there are too few tiles to go round.
_SHORTEST_PART = 4096


class Form(NamedTuple):
    """The kernels `before` and `after` the chooser's are ordinary ones."""

    before: list[Kernel]
    chooser: Chooser
    choice: Choice
    after: list[Kernel]


def best_form(kernel: Kernel, processor: Processor, constants: Collection[Buffer]) -> Form:
    plain = Chooser(kernel, processor, constants)
    words = in_words(plain)
    if words is None:
        return _in_parts(Form([], plain, _choose(plain), []))
    once = [x for x in words.before if all(buffer in constants for buffer in x.reads)]
    known = {*constants, *(buffer for x in once for buffer in x.writes)}
    chooser = Chooser(words.kernel, processor, known, words.dot)
    form = Form(words.before, chooser, _choose(chooser), [])
    cycles = form.choice.cycles
    cycles += sum(kernel_cycles(x, processor) for x in words.before if x not in once)
    if cycles > least_cycles(plain) and (choice := _choose(plain)).cycles < cycles:
        form = Form([], plain, choice, [])
    return _in_parts(form)


@dataclass(frozen=True)
class _Problem:
    """Equal for contractions that differ only in their buffers, as a model's layers do."""

    key: Hashable
    chooser: Chooser = field(compare=False)


def _choose(chooser: Chooser) -> Choice:
    kernel = chooser.kernel
    buffers = dict.fromkeys((*kernel.reads, *kernel.writes))
    names = {buffer: f"b{k}" for k, buffer in enumerate(buffers)}
    kinds = tuple((x.dtype, x.size, x in chooser.constants) for x in buffers)
    text = format_kernel(kernel, names.__getitem__)
    key = text, kinds, kernel.axes, chooser.processor, chooser.dot
    return _cheapest(_Problem(key, chooser))


@memoised(256)
def _cheapest(problem: _Problem) -> Choice:
    return min(problem.chooser.candidates(), key=lambda choice: choice.cycles)


def _in_parts(form: Form) -> Form:
    """A long sum with few results is cut into parts, which later kernels add up."""
    chooser, kernel = form.chooser, form.chooser.kernel
    longest = max(kernel.inner, key=chooser.extents.__getitem__)
    parts = min(
        chooser.processor.wanted_chunks // chooser.tiles(form.choice, kernel.outer),
        chooser.count(kernel.inner) // _SHORTEST_PART,
    )
    size = -(-chooser.extents[longest] // (max(1, parts) * chooser.lanes)) * chooser.lanes
    if size >= chooser.extents[longest]:
        return form
    kernel, *after = split_totals(kernel, longest, size)
    chooser = Chooser(kernel, chooser.processor, chooser.constants, chooser.dot)
    return Form(form.before, chooser, _choose(chooser), after)
