"""Emits a whole program: its phases in turn, each on one thread or shared out in one launch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fusewright.fuse.memory import allocate, phases
from fusewright.graph.index import Atom, Expr, Size, Symbol, estimate, total
from fusewright.graph.signature import Port, Signature
from fusewright.kernel.ir import Buffer, Kernel
from fusewright.llvm.builder import I1, I8, I32, I64, PTR, VOID, Function, Module, Reg
from fusewright.llvm.indices import emit_fits, emit_index
from fusewright.llvm.processor import Processor
from fusewright.runtime.abi import MEASURE, RUN, CpuModule
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.steps import Share, buffers_of, emit_step, may_inline, step_key
from fusewright.targets.cpu.schedule.program import ScheduledProgram
from fusewright.targets.cpu.schedule.solver import PARALLEL_WORK

# With more steps than this, each gets a function, since LLVM is slow on long ones.
_INLINED_STEPS = 4
# A step of this many nanoseconds is shared out by itself. Smaller ones are laid end to end.
_SHARED_ALONE = 8 * PARALLEL_WORK


def emit_program(
    scheduled: ScheduledProgram, signature: Signature, processor: Processor
) -> CpuModule:
    return _Emitter(scheduled, signature, processor).emit()


class _Emitter:
    def __init__(
        self, scheduled: ScheduledProgram, signature: Signature, processor: Processor
    ) -> None:
        self.program, self.schedules = scheduled.program, scheduled.schedules
        self.module = Module(processor.features)
        self.phases = phases(self.program)
        self.arena = allocate(self.program, self.phases)
        self.slots = {b: k for k, b in enumerate((*self.program.inputs, *self.program.outputs))}
        ports = [*signature.inputs, *(r for r in signature.results if isinstance(r, Port))]
        sizes = [size for port in ports for size in port.shape]
        sizes += [*(requirement.size for requirement in signature.requirements), self.arena.size]
        sizes += self.arena.offsets.values()  # long sums, which each task would work out again
        symbolic = list(dict.fromkeys(size for size in sizes if isinstance(size, Expr)))
        self.symbols = tuple(size for size in symbolic if isinstance(size, Symbol))
        self.measured = tuple(size for size in symbolic if not isinstance(size, Symbol))
        self.places = {size: k for k, size in enumerate((*self.symbols, *self.measured))}
        pairs = list(zip(self.program.steps, self.schedules, strict=True))
        self.keys = [step_key(*pair) for pair in pairs] if len(pairs) > 1 else [""]
        self.repeats = Counter(self.keys)
        self.functions: dict[str, str] = {}

    def emit(self) -> CpuModule:
        fn = self.module.function(RUN, I32, [PTR, PTR, PTR], prefix="")
        buffers, sizes, launch = fn.parameters
        closure = buffers
        if self.symbols:
            closure = fn.alloca(16)
            closure.store(buffers)
            closure.offset(PTR, 1).store(sizes)
        for number, phase in enumerate(self.phases):
            work = total(self.schedules[k].work for k in phase)
            is_divisible = len(phase) > 1 or self.schedules[phase[0]].blocks != 1
            if not is_divisible or (isinstance(work, int) and work < PARALLEL_WORK):
                for k in phase:
                    self._step(fn, buffers, sizes, k, None)
            else:
                self._launch(fn, launch, self._task(f"phase{number}", phase), closure, sizes, work)
            written = {buffer for k in phase for buffer in self.program.steps[k].writes}
            for status, check in enumerate(self.program.checks, 1):
                if check in written:
                    with fn.when(self._pointer(buffers, sizes, check).load(I8).ne(0), likely=False):
                        fn.ret(fn.const(I32, status))
        fn.ret(fn.const(I32, 0))
        if self.symbols:
            self._measure()
        work = sum(estimate(schedule.work) for schedule in self.schedules)
        return CpuModule(self.module, self.symbols, self.measured, self.arena.size, work)

    def _bound(self, sizes: Reg) -> dict[Atom, Reg]:
        return {symbol: self._size(sizes, symbol) for symbol in self.symbols}

    def _size(self, sizes: Reg, size: Size) -> Reg:
        """A number, a symbol or one of the measured sizes."""
        if isinstance(size, int):
            return sizes.fn.const(I64, size)
        return sizes.fn.pure(I64, f"load i64, {sizes.offset(I64, self.places[size])}")

    def _pointer(self, buffers: Reg, sizes: Reg, buffer: Buffer) -> Reg:
        slot = buffers.offset(PTR, self.slots.get(buffer, len(self.slots)))
        start = self._size(sizes, self.arena.offsets.get(buffer, 0))
        return slot.load(PTR).offset(I8, start)

    def _measure(self) -> None:
        fn = self.module.function(MEASURE, I1, [PTR], prefix="")
        (sizes,) = fn.parameters
        for k, size in enumerate(self.measured, len(self.symbols)):
            sizes.offset(I64, k).store(emit_index(fn, size, self._bound(sizes)))
        points = [step.points for step in self.program.steps if isinstance(step, Kernel)]
        fn.ret(emit_fits(fn, [*self.measured, *points], self._bound(sizes)))

    def _launch(
        self, fn: Function, launch: Reg, task: str, closure: Reg, sizes: Reg, work: Size
    ) -> None:
        shares = emit_index(fn, 2 * work // PARALLEL_WORK, self._bound(sizes))
        wanted = shares.intrinsic("smin", 1 << 20).convert("trunc", I32)
        if isinstance(work, int):
            fn.call(launch, I32, [fn.symbol(task), closure, wanted])
            return
        with fn.when(wanted >= 2):
            fn.call(launch, I32, [fn.symbol(task), closure, wanted])
        with fn.when(wanted < 2):
            fn.call(task, I32, [fn.const(I32, 0), fn.const(I32, 1), closure])

    def _task(self, name: str, phase: Sequence[int]) -> str:
        fn = self.module.function(name, I32, [I32, I32, PTR])
        task, tasks = (parameter.convert("zext", I64) for parameter in fn.parameters[:2])
        buffers = sizes = fn.parameters[2]
        if self.symbols:
            buffers, sizes = buffers.load(PTR), buffers.offset(PTR, 1).load(PTR)
        works = {k: self.schedules[k].work for k in phase}
        small = {k: w + 1 for k, w in works.items() if isinstance(w, int) and w < _SHARED_ALONE}
        start, length = 0, sum(small.values())
        for k in phase:
            blocks = emit_index(fn, self.schedules[k].blocks, self._bound(sizes))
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
            self._step(fn, buffers, sizes, k, (first, last))
        fn.ret(fn.const(I32, 0))
        return name

    def _step(self, fn: Function, buffers: Reg, sizes: Reg, number: int, share: Share) -> None:
        step, schedule, key = self.program.steps[number], self.schedules[number], self.keys[number]
        used = buffers_of(step)
        pointers = [self._pointer(buffers, sizes, buffer) for buffer in used]

        def emit(fn: Function, sizes: Reg, pointers: Sequence[Reg], share: Share) -> None:
            place = Place(fn, dict(zip(used, pointers, strict=True)), self._bound(sizes))
            emit_step(place, step, schedule, share)

        if may_inline(schedule) and self.repeats[key] == 1 and len(self.keys) <= _INLINED_STEPS:
            with fn.scope():
                emit(fn, sizes, pointers, share)
            return
        if key not in self.functions:
            self.functions[key] = f"kernel{len(self.functions)}"
            own = self.module.function(
                self.functions[key], VOID, [I64, I64, PTR, *[PTR] * len(used)]
            )
            first, last, own_sizes, *own_pointers = own.parameters
            emit(own, own_sizes, own_pointers, (first, last))
        share = share or (fn.const(I64, 0), emit_index(fn, schedule.blocks, self._bound(sizes)))
        fn.call(self.functions[key], VOID, [*share, sizes, *pointers])
