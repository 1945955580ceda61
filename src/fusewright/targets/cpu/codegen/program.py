"""Emits a whole program as the two functions of the CPU ABI."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.fuse.memory import allocate, phases
from fusewright.graph.index import Expr, Size, Symbol, estimate
from fusewright.graph.ranges import greatest
from fusewright.graph.signature import Signature
from fusewright.kernel.ir import Kernel
from fusewright.llvm.builder import I1, I32, I64, PTR, Module
from fusewright.llvm.indices import emit_fits
from fusewright.llvm.processor import Processor
from fusewright.runtime.abi import MEASURE, RUN, CpuModule
from fusewright.targets.cpu.codegen.phases import PhaseEmitter
from fusewright.targets.cpu.codegen.scopes import Layout, Scope
from fusewright.targets.cpu.schedule.scheduled import ScheduledProgram

# With more kernels than this, all have functions of their own.
_MANY_KERNELS = 8
# A line that is not optimised takes up to a nanosecond more, which should not show.
_NS_FOR_EACH_LINE = 100


def emit_program(
    scheduled: ScheduledProgram,
    signature: Signature,
    processor: Processor,
    polls: bool = True,
    progress: Callable[[Module], None] = lambda module: None,
) -> CpuModule:
    """Code that `polls` for signals needs the runtime, so exported code does not.

    `progress` is called each time that the module has gained a separable function.
    """
    program, module = scheduled.program, Module(processor.features, processor.triple)
    arena = allocate(program, phases(program))
    sizes = [size for port in signature.ports for size in port.shape]
    sizes += [*(requirement.size for requirement in signature.requirements), arena.size]
    sizes += arena.offsets.values()  # long sums, which each task would work out again
    symbolic = list(dict.fromkeys(size for size in sizes if isinstance(size, Expr)))
    symbols = tuple(size for size in symbolic if isinstance(size, Symbol))
    measured = tuple(size for size in symbolic if not isinstance(size, Symbol))
    slots = {buffer: k for k, buffer in enumerate((*program.inputs, *program.outputs))}
    places: dict[Size, int] = {size: k for k, size in enumerate((*symbols, *measured))}
    layout = Layout(slots, arena.offsets, symbols, places)

    fn = module.function(RUN, I32, [PTR, PTR, PTR], prefix="")
    table, given, launch = fn.parameters
    emitter = PhaseEmitter(module, scheduled, processor, polls, progress)
    emitter.program(Scope(fn, layout, given, table, launch), scheduled)
    fn.ret(fn.const(I32, 0))
    if symbols:
        _emit_measure(module, layout, scheduled, measured)
    work = sum(estimate(schedule.work) for schedule in scheduled.schedules)
    _skip_optimising_calls(module, work)
    return CpuModule(module, symbols, measured, arena.size, min(work, 1 << 40))


def _skip_optimising_calls(module: Module, work: int) -> None:
    """The code that only shares out and calls a model's kernels is a fifth of LLVM's work."""
    callers = [fn for fn in module.functions.values() if not fn.prefix]
    tasks = {name for fn in callers for name in fn.symbols & module.functions.keys()}
    callers += [module.functions[name] for name in tasks.difference(module.separable)]
    lines = sum(fn.lines for fn in callers)
    if len(module.separable) > _MANY_KERNELS and work > _NS_FOR_EACH_LINE * lines:
        for fn in callers:
            fn.attributes += " noinline optnone"


def _emit_measure(
    module: Module, layout: Layout, scheduled: ScheduledProgram, measured: tuple[Size, ...]
) -> None:
    fn = module.function(MEASURE, I1, [PTR], prefix="")
    scope = Scope(fn, layout, fn.parameters[0])
    for size in measured:
        scope.sizes.offset(I64, layout.places[size]).store(scope.index(size))
    kernels = [step for step, _ in scheduled.all_pairs() if isinstance(step, Kernel)]
    points = [greatest(kernel.points) or 0 for kernel in kernels]
    fn.ret(emit_fits(fn, [*measured, *points], scope.bound))
