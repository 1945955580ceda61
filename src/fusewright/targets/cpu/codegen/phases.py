"""Emits a program's phases in turn, each on one thread or shared out in one launch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.fuse.memory import phases
from fusewright.graph.index import Size, estimate, total
from fusewright.graph.ranges import is_below
from fusewright.kernel.ir import Kernel, Nest
from fusewright.llvm.builder import I8, I32, I64, PTR, VOID, Module, Reg
from fusewright.llvm.processor import Processor
from fusewright.runtime.abi import INTERRUPTED, POLL
from fusewright.targets.cpu.codegen.direction import in_alternating_pieces
from fusewright.targets.cpu.codegen.nests import emit_nest, enter_nest
from fusewright.targets.cpu.codegen.scopes import Scope
from fusewright.targets.cpu.codegen.search import is_settled
from fusewright.targets.cpu.codegen.steps import Share, buffers_of, emit_step, may_inline, step_key
from fusewright.targets.cpu.schedule.bandwidth import reversible_pieces
from fusewright.targets.cpu.schedule.model import Schedule
from fusewright.targets.cpu.schedule.nests import handover_ns
from fusewright.targets.cpu.schedule.scheduled import NestSchedule, ScheduledProgram, ScheduledStep
from fusewright.targets.cpu.schedule.search import mark_of

# With more top-level steps than this, each gets a function, since LLVM is slow on long ones.
_INLINED_STEPS = 4
# In these multiples of the least work that is shared out: a step that is shared out by itself,
# where smaller ones are laid end to end, and a step of a body that is worth a call.
_SHARED_ALONE, _WORTH_A_CALL = 8, 1


class PhaseEmitter:
    """With `polls`, long loops ask now and then whether a signal's handler has raised."""

    def __init__(
        self,
        module: Module,
        top: ScheduledProgram,
        processor: Processor,
        polls: bool,
        progress: Callable[[Module], None],
    ) -> None:
        self.module, self.parallel_ns, self.polls = module, processor.parallel_ns, polls
        self.processor, self.progress = processor, progress
        self.is_alone = len(top.schedules) == 1 and not isinstance(top.schedules[0], NestSchedule)
        self.keys: dict[int, str] = {}
        self.repeats = Counter(map(self._key, top.pairs))
        self.functions: dict[str, str] = {}
        self.tasks = 0

    def _key(self, pair: ScheduledStep) -> str:
        if id(pair[1]) not in self.keys:
            self.keys[id(pair[1])] = "" if self.is_alone else step_key(*pair)
        return self.keys[id(pair[1])]

    def program(self, scope: Scope, scheduled: ScheduledProgram) -> None:
        """Returns from the function as soon as a check fails, or a loop is interrupted."""
        pairs = scheduled.pairs
        least = self.parallel_ns
        if scope.launch and not scope.table:
            least += handover_ns(scheduled, self.processor)
        for phase in phases(scheduled.program):
            steps = [pairs[k] for k in phase]
            for step, _ in steps if scope.table else ():
                for flag in step.checks if isinstance(step, Nest) else ():
                    scope.pointer(flag).store(scope.fn.const(I8, 0))
            leading = [pair for pair in steps if scope.launch and _launches_itself(pair)]
            shared = [pair for pair in steps if not (scope.launch and _launches_itself(pair))]
            called = self._phase(scope, shared, least) if shared else []
            called += [pair for pair in leading if self._step(scope, pair, None)]
            self._stop_if_failed(scope, scheduled, steps, called)

    def _phase(self, scope: Scope, steps: list[ScheduledStep], least: int) -> list[ScheduledStep]:
        """Shares out work of `least` nanoseconds or more. Gives the steps that it has called."""
        work = total(schedule.work for _, schedule in steps)
        is_divisible = len(steps) > 1 or steps[0][1].blocks != 1
        if scope.launch is None or not is_divisible or is_below(work, least):
            return [pair for pair in steps if self._step(scope, pair, None)]
        if scope.table is None:  # scalars would leave their registers for the sake of a launch
            small = [pair for pair in steps if is_below(pair[1].work, self.parallel_ns // 8)]
            if small and len(small) < len(steps):
                large = [pair for pair in steps if not any(pair is x for x in small)]
                return [pair for pair in small if self._step(scope, pair, None)] + self._phase(
                    scope, large, least
                )
        self._launch(scope, scope.launch, steps, work)
        return steps

    def _stop_if_failed(
        self,
        scope: Scope,
        scheduled: ScheduledProgram,
        steps: Sequence[ScheduledStep],
        called: Sequence[ScheduledStep],
    ) -> None:
        fn, stop = scope.fn, _stopper(scope)
        if self.polls and any(isinstance(x, NestSchedule) and x.is_long for _, x in called):
            with fn.when(fn.call(POLL, I32, []).ne(0), likely=False):
                stop(INTERRUPTED)
        # A nest in this function has returned by itself.
        tested = [step for step, _ in steps if not isinstance(step, Nest)]
        written = {x for step in (*tested, *(step for step, _ in called)) for x in step.writes}
        for status, check in enumerate(scheduled.program.checks, 1):
            if check in written:
                with fn.when(scope.pointer(check).load(I8).ne(0), likely=False):
                    if check in scope.flags:
                        scope.flags[check].store(fn.const(I8, 1))
                    stop(status)

    def _launch(self, scope: Scope, launch: Reg, steps: list[ScheduledStep], work: Size) -> None:
        fn = scope.fn
        used = {buffer: None for step, _ in steps for buffer in buffers_of(step)}
        wanted = scope.index(2 * work // self.parallel_ns).intrinsic("smin", 1 << 20)
        wanted = wanted.convert("trunc", I32)
        kernels = [(x, y) for x, y in steps if isinstance(x, Kernel) and isinstance(y, Schedule)]
        if len(steps) == len(kernels) == 1 and mark_of(search := kernels[0][0]):
            wanted = is_settled(scope.place(search.writes), search).select(1, wanted)
        pieces = reversible_pieces(kernels, self.processor) if len(kernels) == len(steps) else 0
        closure, reopen = scope.closure(used)
        task = self._task(reopen, steps)
        shared = fn.symbol(task), closure
        if pieces:
            shared = in_alternating_pieces(*shared, scope.index(pieces))
        if isinstance(work, int):
            fn.call(launch, I32, [*shared, wanted])
            return
        with fn.when(wanted >= 2):
            fn.call(launch, I32, [*shared, wanted])
        with fn.when(wanted < 2):
            fn.call(task, I32, [fn.const(I32, 0), fn.const(I32, 1), closure])

    def _task(self, reopen: Callable[[Reg], Scope], steps: Sequence[ScheduledStep]) -> str:
        self.tasks += 1
        fn = self.module.function(f"phase{self.tasks}", I32, [I32, I32, PTR])
        task, tasks = (parameter.convert("zext", I64) for parameter in fn.parameters[:2])
        scope, alone = reopen(fn.parameters[2]), _SHARED_ALONE * self.parallel_ns
        works = [schedule.work for _, schedule in steps]
        small = {k: w + 1 for k, w in enumerate(works) if isinstance(w, int) and w < alone}
        # A margin shares cache lines with what it surrounds, so the same thread should write both.
        large = {x for k, (step, _) in enumerate(steps) if k not in small for x in step.writes}
        small = {k: work for k, work in small.items() if large.isdisjoint(steps[k][0].writes)}
        start, length = 0, sum(small.values())
        for k, pair in enumerate(steps):
            blocks = scope.index(pair[1].blocks)
            if k in small and len(small) > 1:
                # The task's stretch of the line of small steps, measured in this step's blocks.
                ends = [(end * length).binary("udiv", tasks) - start for end in (task, task + 1)]
                ends = [end.intrinsic("smax", 0).intrinsic("smin", small[k]) for end in ends]
                first, last = (
                    (end * blocks + small[k] // 2).binary("udiv", small[k]) for end in ends
                )
                start += small[k]
            else:
                first, last = (
                    (end * blocks + tasks - 1).binary("udiv", tasks) for end in (task, task + 1)
                )
            self._step(scope, pair, (first, last))
        fn.ret(fn.const(I32, 0))
        return fn.name

    def _step(self, scope: Scope, pair: ScheduledStep, share: Share) -> bool:
        """Says whether it has called a function for the step."""
        if self._is_inlined(scope, pair):
            with scope.fn.scope():
                self._emit(scope, pair, share)
            return False
        (step, schedule), fn = pair, scope.fn
        used = buffers_of(step)
        words = [*map(scope.pointer, used), *scope.counters.values()]
        launch = [scope.launch] if scope.launch and _launches_itself(pair) else []
        key = repr((self._key(pair), [x.key for x in scope.counters], len(launch), share is None))
        if key not in self.functions:
            self.functions[key] = name = f"kernel{len(self.functions)}"
            types = [I64, I64, PTR, *(word.type for word in (*words, *launch))]
            own = self.module.function(name, VOID, types)
            first, last, sizes, *given = own.parameters
            inner = scope.moved(sizes, used, given[: len(words)])
            if isinstance(schedule, NestSchedule):
                inner = replace(inner, launch=given[-1] if launch else None)
                inner = enter_nest(inner, schedule, used)
            self._emit(inner, pair, share and (first, last))
            if fn.name not in self.module.optimised:  # a tight loop keeps its callees near
                self.module.separable.append(name)
                self.progress(self.module)
        share = share or (fn.const(I64, 0), fn.const(I64, 0))
        fn.call(self.functions[key], VOID, [*share, scope.sizes, *words, *launch])
        return True

    def _is_inlined(self, scope: Scope, pair: ScheduledStep) -> bool:
        step, schedule = pair
        if isinstance(step, Nest):
            return scope.budget is not None
        if not may_inline(schedule):
            return False
        if scope.table is not None:
            return self.repeats[self._key(pair)] == 1 and self.repeats.total() <= _INLINED_STEPS
        # In a long function, LLVM would hold a kernel's constants in registers that others need.
        return scope.budget is None or estimate(schedule.work) < _WORTH_A_CALL * self.parallel_ns

    def _emit(self, scope: Scope, pair: ScheduledStep, share: Share) -> None:
        step, schedule = pair
        if isinstance(schedule, NestSchedule):
            assert isinstance(step, Nest)
            emit_nest(scope, step, schedule, share, self.program, self.polls)
        else:
            emit_step(scope.place(buffers_of(step)), step, schedule, share)


def _launches_itself(pair: ScheduledStep) -> bool:
    return isinstance(pair[1], NestSchedule) and not pair[1].is_shared


def _stopper(scope: Scope) -> Callable[[int], None]:
    """Only the top level has a status. It tests the checks again once a nest has returned."""
    fn = scope.fn
    return lambda status: fn.ret(fn.const(I32, status) if scope.table else None)
