"""Emits a loop, a branch or a binding that runs within a thread. See `schedule.nests`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from fusewright.errors import UnsupportedError
from fusewright.graph.index import Atom, Bounded, Size, estimate, volume
from fusewright.kernel.ir import BindStep, Buffer, IfStep, Kernel, LoopStep, Nest, Program
from fusewright.llvm.builder import I1, I8, I64, Reg, Variable
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.block import Block
from fusewright.targets.cuda.codegen.kernel import emit_kernel
from fusewright.targets.cuda.codegen.place import Place
from fusewright.targets.cuda.schedule.axes import joined
from fusewright.targets.cuda.schedule.model import Loop, Schedule, ThreadedNest
from fusewright.targets.cuda.schedule.nests import checks_of, is_on_stack, rounds_of, steps_within


def emit_threaded(block: Block, plan: ThreadedNest, thread: Reg) -> None:
    """The work of one of the plan's threads."""
    fn, nest = block.fn, plan.step
    pointers = dict(block.pointers)
    for step in steps_within(nest):
        for buffer in (x for x in step.writes if x not in pointers):
            if is_on_stack(buffer):
                pointers[buffer] = fn.alloca(estimate(buffer.nbytes))
            else:
                start = thread * block.size(plan.frame) + block.size(plan.offsets[buffer])
                pointers[buffer] = pointers[plan.frames].offset(I8, start)
    failed = fn.alloca(1, 1)
    failed.store(fn.const(I8, 0))
    alone = replace(block, threads=1, thread=block.thread.like(0), pointers=pointers)
    scope = _Scope(alone, failed, {check: pointers[check] for check in nest.checks})
    if not plan.loops:
        scope.nest(nest)
        return
    counts = [rounds_of(loop) for loop in plan.loops]
    with fn.loop(thread, block.size(volume(counts)), block.size(plan.points)) as number:
        counters: dict[Atom, Reg] = {}
        for loop, count in reversed(list(zip(plan.loops, map(block.size, counts), strict=True))):
            counters[loop.counter] = number.binary("urem", count)
            number = number.binary("udiv", count)
        scope.body(plan.loops[-1], 0, counters)


@dataclass(frozen=True)
class _Scope:
    """`failed` points to a byte that is set once a check has failed. `flags` gives, for each check
    of the current body, the outermost nest's check that it stands for."""

    block: Block
    failed: Reg
    flags: Mapping[Buffer, Reg]

    def nest(self, nest: Nest) -> None:
        if isinstance(nest, LoopStep):
            with self._rounds(nest) as counter:
                self.body(nest, 0, {nest.counter: counter})
        elif isinstance(nest, IfStep):
            holds = self._truth(nest.condition)
            self.block.fn.branch(holds, lambda: self.body(nest, 0), lambda: self.body(nest, 1))
        else:
            assert isinstance(nest, BindStep)
            self.body(nest, 0, {x: self._size(x, value) for x, value in nest.sizes.items()})

    def body(self, nest: Nest, number: int, values: Mapping[Atom, Reg] | None = None) -> None:
        block = replace(self.block, sizes={**self.block.sizes, **(values or {})})
        flags = {own: self.flags[outer] for own, outer in checks_of(nest, number).items()}
        _Scope(block, self.failed, flags)._program(nest.bodies[number])

    def _program(self, program: Program) -> None:
        fn = self.block.fn
        last = {buffer: step for step in program.steps for buffer in step.writes}
        with ExitStack() as unless_failed:
            for step in program.steps:
                checks = [check for check in program.checks if last[check] is step]
                if isinstance(step, Nest):
                    self.nest(step)
                elif isinstance(step, Kernel):
                    self._kernel(step)
                    self._test(checks)
                else:
                    raise UnsupportedError(f"an exported loop or branch cannot call {step.name}")
                if checks:
                    unless_failed.enter_context(fn.when(self._is_sound(), likely=True))

    def _test(self, checks: list[Buffer]) -> None:
        for check in checks:
            with self.block.fn.when(self._truth(check), likely=False):
                for flag in (self.flags[check], self.failed):
                    device.store(flag, flag.fn.const(I8, 1))

    def _is_sound(self) -> Reg:
        return self.failed.load(I8).eq(0)

    def _kernel(self, kernel: Kernel) -> None:
        """Point after point, in the order of the axes."""
        flat = joined(kernel, [[axis] for axis in kernel.outer], kernel.inner)
        with ExitStack() as loops:
            counting = (self.block.fn.loop(0, self.block.size(x.extent)) for x in flat.outer)
            tiles = dict(zip(flat.outer, map(loops.enter_context, counting), strict=True))
            schedule = Schedule(flat, tuple(map(Loop, flat.axes)))
            emit_kernel(Place(self.block, I64, {}), schedule, tiles)

    def _truth(self, condition: Buffer | Size) -> Reg:
        if isinstance(condition, Buffer):
            return device.load(self.block.pointers[condition], I8).ne(0)
        return self.block.size(condition) > 0

    def _size(self, symbol: Bounded, value: Buffer | Size) -> Reg:
        if not isinstance(value, Buffer):
            return self.block.size(value)
        size = device.load(self.block.pointers[value], I64)
        if symbol.most is not None:
            size = size.intrinsic("smin", self.block.size(symbol.most))
        return size.intrinsic("smax", symbol.least)

    @contextmanager
    def _rounds(self, loop: LoopStep) -> Iterator[Reg]:
        fn, most = self.block.fn, loop.counter.most
        counter = Variable(fn.const(I64, 0))

        def goes_on() -> Reg:
            holds = fn.const(I1, True) if most is None else counter.value <= self.block.size(most)
            if loop.condition is not None:
                holds &= self._truth(loop.condition)
            return holds & self._is_sound() if loop.checks else holds

        with fn.when(goes_on()), fn.repeat() as again:
            position = counter.value
            yield position
            counter.value = position + 1
            again.value = goes_on()
        fn.variables.remove(counter)
