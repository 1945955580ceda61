"""Chooses the form in which a contraction is tiled: as it is or in words, and whole or in parts."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fusewright.kernel.axes import footprint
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
# A run of a matrix's rows is at least this many times as large as its partial sums.
_RUN_OVER_SUMS = 64
# Runs serve up to so many rows of the other operand. For each, a tile reads so many of the matrix.
_MOST_USES, _ROWS_AT_ONCE = 4, 4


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
    return problem.chooser.cheapest(problem.chooser.candidates())


def in_runs(form: Form) -> Form:
    """Cuts the sum of a few rows times a large row-major matrix, so that threads take whole rows.

    Memory delivers one long run a quarter faster than short pieces of many rows. With elements of
    32 bits or more, a tile's pieces are long enough as they are.
    """
    chooser, choice, kernel = form.chooser, form.choice, form.chooser.kernel
    step, matrix = choice.steps[-1], max(chooser.operands, key=lambda operand: operand.elements)
    uses, length = chooser.uses(matrix), step.extent
    is_plain = kernel.inner == (step,) and not (kernel.limits or chooser.shared or form.after)
    if not (choice.streams and is_plain and isinstance(length, int)) or uses > _MOST_USES:
        return form
    size = length * matrix.distance(step)
    most = size // (_RUN_OVER_SUMS * chooser.count(kernel.outer) * chooser.itemsize)
    is_dense = size <= sum(map(footprint, matrix.main_loads))
    is_narrow = all(load.buffer.dtype.bits < 32 for load in matrix.main_loads)
    if most < 2 or size < chooser.processor.l2 // 2 or not (is_dense and is_narrow):
        return form
    parts = min(1 << most.bit_length() - 1, chooser.processor.wanted_chunks)
    chunk = max(2, _ROWS_AT_ONCE * uses // len(matrix.main_loads))
    part = -(-length // (parts * chunk)) * chunk
    if part >= length:
        return form
    kernel, *after = split_totals(kernel, step, part)
    (step,) = kernel.inner
    choice = replace(choice, steps=[step], chunk={step: chunk}, in_runs=True)
    chooser = Chooser(kernel, chooser.processor, chooser.constants, chooser.dot)
    return Form(form.before, chooser, choice, after)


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
