"""The stages for a CPU."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from fusewright.errors import UnsupportedError
from fusewright.kernel.ir import Buffer, Program
from fusewright.llvm.builder import Module
from fusewright.llvm.objects import assembly
from fusewright.llvm.pieces import Pieces
from fusewright.llvm.processor import PROCESSORS, Processor
from fusewright.loops.cpu import Cpu
from fusewright.runtime.abi import CpuModule
from fusewright.runtime.binary import Binary
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.native.shared import start_runtime
from fusewright.runtime.system import host_processor, on_linux, on_this_system
from fusewright.schedule.dim import Band
from fusewright.system.forks import cached_property
from fusewright.targets.cpu.codegen.program import emit_program
from fusewright.targets.cpu.export.library import described_processor, library_files
from fusewright.targets.cpu.schedule.program import schedule_program
from fusewright.targets.cpu.schedule.scheduled import ScheduledProgram
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation


class CpuCompilation(Compilation):
    reduces_across = True

    @staticmethod
    def machine(options: Options) -> Processor:
        processor = _processor(options)
        if not processor.features <= host_processor().features:
            raise UnsupportedError(f"this machine cannot run {options.processor} code")
        return processor

    @cached_property
    def processor(self) -> Processor:
        if not self.platform:
            return _processor(self.options)
        described = None if self.options.processor else described_processor(self.platform)
        named = PROCESSORS.get(self.options.processor or "host")
        return on_linux(named or described or self.platform.host or host_processor())

    @property
    def hardware(self) -> str:
        return f"{self.processor.cpu} with {8 * self.processor.vector_bytes}-bit vectors"

    @property
    def cpu(self) -> Cpu:
        processor = self.processor
        return Cpu(
            processor.vector_bytes, processor.registers, processor.l1, processor.l2, processor.l3
        )

    def bands(self) -> list[Band]:
        if not self.options.schedule:
            return super().bands()
        return [band.make() for band in self.scheduled.bands]

    @property
    def constants(self) -> Collection[Buffer]:
        """The buffers that are the same in every call."""
        return ()

    @cached_property
    def scheduled(self) -> ScheduledProgram:
        program, is_plain = self.plan.program, not self.options.schedule
        processor = self.processor.streaming() if self.options.streams_weights else self.processor
        return schedule_program(program, processor, is_plain, self.constants, self.tiles)

    @cached_property
    def module(self) -> CpuModule:
        return self._emitted(lambda module: None)

    def _emitted(self, progress: Callable[[Module], None]) -> CpuModule:
        polls = not self.platform
        return emit_program(self.scheduled, self.signature, self.processor, polls, progress)

    def artefact(self) -> Binary:
        return self.start()()

    def start(self) -> Callable[[], Binary]:
        if not self.platform:
            start_runtime()
        pieces = Pieces(self.processor)
        module = self._emitted(pieces.advance)
        code = pieces.finish(module.ir)
        return Binary.later(module, self.signature, self.processor, code)

    @staticmethod
    def load(artefact: Binary) -> Kernel:
        return Kernel(artefact)

    def export(self) -> dict[str, bytes]:
        return library_files(self.artefact())

    def scheduled_text(self, step: int) -> str:
        return self.scheduled.text_of(step)

    def narrowed(self, program: Program, steps: slice) -> ScheduledProgram:
        return ScheduledProgram(program, self.scheduled.schedules[steps])

    def generated(self) -> Iterator[tuple[str, str]]:
        yield "LLVM IR", str(self.module.ir)
        yield "assembly", assembly(self.module.ir, self.processor)


def _processor(options: Options) -> Processor:
    """One that this machine cannot run keeps its own system, since its code is only shown."""
    named, host = PROCESSORS.get(options.processor or "host"), host_processor()
    return (on_this_system(named) if named.features <= host.features else named) if named else host
