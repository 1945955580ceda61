"""Finds chains: the kernels around a contraction whose result is far larger than its operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.graph.index import Size, Symbol, evaluate, leaves_of, total, volume
from fusewright.graph.nodes import topological
from fusewright.kernel.ir import Buffer, Kernel, Load, Program, Step, Total
from fusewright.llvm.processor import Processor
from fusewright.targets.cpu.schedule.chain.blocks import cut_into_blocks

# A size known only at launch may well grow to this, and then by this factor.
_LARGE_SIZE, _GROWTH = 1024, 1024
# Below this ratio of a result to its operands, those are too large to read again for each block.
_EXPANSION = 1.9


def with_chains(program: Program, processor: Processor) -> Program:
    """Each chain becomes one loop over its blocks."""
    steps = list(program.steps)
    arguments = {*program.inputs, *program.outputs, *program.checks}
    results = [step.writes[0] for step in steps if _expands(step, processor)]
    for result in sorted(results, key=lambda buffer: -_large(buffer.nbytes)):
        numbers, large = _linked(steps, result)
        members = [member for k in numbers if isinstance(member := steps[k], Kernel)]
        written = {buffer for member in members for buffer in member.writes}
        others = [other for k, other in enumerate(steps) if k not in numbers]
        is_closed = len(members) == len(numbers) > 1 and arguments.isdisjoint(large)
        if not is_closed or not written.isdisjoint((*program.inputs, *program.checks)):
            continue
        shared = arguments.union(*((*other.reads, *other.writes) for other in others))
        chain = cut_into_blocks(members, written - shared, processor)
        if chain is not None:
            steps = _gathered(steps, numbers, chain) or steps
    return replace(program, steps=tuple(steps))


def _large(size: Size, scale: int = 1) -> int:
    symbols = [leaf for leaf in leaves_of(size) if isinstance(leaf, Symbol)]
    return evaluate(size, {symbol: scale * max(symbol.hint, _LARGE_SIZE) for symbol in symbols})


def _expands(step: Step, processor: Processor) -> bool:
    """With sizes known only at launch, the result must also grow faster than the operands.

    A chain of few blocks leaves threads idle, and only saving that much memory is worth the risk.
    """
    if not isinstance(step, Kernel) or not step.is_contraction:
        return False
    factors = [x for value in step.values if isinstance(value, Total) for x in value.operands]
    loads = [value for value in topological(factors) if isinstance(value, Load)]
    read, result = total(volume(axis.extent for axis in x.axes) for x in loads), step.writes[0]
    ratio, later = (_large(result.size, k) / max(1, _large(read, k)) for k in (1, _GROWTH))
    outgrows = isinstance(result.size, int) or later > ratio * _GROWTH / 2
    return outgrows and ratio >= _EXPANSION and _large(result.nbytes) > 2 * processor.l2


def _linked(steps: Sequence[Step], first: Buffer) -> tuple[list[int], set[Buffer]]:
    """The steps that pass on values of the size of `first`, and those values."""
    products = {b for x in steps if isinstance(x, Kernel) and x.is_contraction for b in x.writes}
    large, numbers = set[Buffer](), []
    found = {first}
    while not found <= large:
        large |= found
        numbers = [k for k, x in enumerate(steps) if not large.isdisjoint((*x.reads, *x.writes))]
        touched = [b for k in numbers for b in (*steps[k].writes, *products & {*steps[k].reads})]
        found = {buffer for buffer in touched if buffer.size == first.size}
    return numbers, large


def _gathered(steps: Sequence[Step], numbers: Sequence[int], whole: Step) -> list[Step] | None:
    """The steps with `whole` for those that are numbered, unless another must run between them."""
    before, after = list(steps[: numbers[0]]), list[Step]()
    members: list[Step] = []
    for k in range(numbers[0], numbers[-1] + 1):
        step = steps[k]
        is_late = any(_conflict(step, earlier) for earlier in after)
        if k in numbers and is_late:
            return None
        if k in numbers:
            members.append(step)
        elif is_late or any(_conflict(step, member) for member in members):
            after.append(step)
        else:
            before.append(step)
    return [*before, whole, *after, *steps[numbers[-1] + 1 :]]


def _conflict(a: Step, b: Step) -> bool:
    return bool({*a.writes} & {*b.reads, *b.writes} or {*a.reads} & {*b.writes})
