"""Finds the steps of a program that give the same results on every call."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from fusewright.kernel.axes import symbols
from fusewright.kernel.ir import Buffer, Kernel, Program, Step


def _is_fixed(step: Step) -> bool:
    """Whether it is a kernel that no size given at launch bears on."""
    is_static = all(isinstance(buffer.size, int) for buffer in step.writes)
    return isinstance(step, Kernel) and is_static and not symbols(step)


def constant_buffers(
    program: Program, frozen: Collection[Buffer], is_fixed: Callable[[Step], bool] = _is_fixed
) -> set[Buffer]:
    """The `frozen` inputs, and the scratch buffers that fixed steps make from nothing else."""
    varying = {*program.inputs, *program.outputs, *program.checks}.difference(frozen)
    count = None
    while count != len(varying):  # a buffer's later writer may spoil what an earlier step made
        count = len(varying)
        for step in program.steps:
            if not is_fixed(step) or not varying.isdisjoint((*step.reads, *step.writes)):
                varying.update(step.writes)
    return {*frozen, *(buffer for step in program.steps for buffer in step.writes)} - varying


def split_constant(program: Program, frozen: Collection[Buffer]) -> tuple[Program, Program]:
    """A program that makes constants from the frozen inputs, and one that does the rest.

    The second takes all the inputs, and after them the outputs of the first.
    """
    constants = constant_buffers(program, frozen)
    early = tuple(step for step in program.steps if constants.issuperset(step.writes))
    late = tuple(step for step in program.steps if not constants.issuperset(step.writes))
    made = constants.difference(frozen)
    passed = tuple(dict.fromkeys(b for step in late for b in step.reads if b in made))
    taken = tuple(buffer for buffer in program.inputs if buffer in frozen)
    return (
        replace(program, inputs=taken, outputs=passed, steps=early, checks=()),
        replace(program, inputs=program.inputs + passed, steps=late),
    )
