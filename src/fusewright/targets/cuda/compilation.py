"""The stages for an NVIDIA GPU, and for running its code on a CPU."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

from fusewright.errors import DeviceError, FusewrightError, ScheduleError
from fusewright.kernel.ir import Program
from fusewright.kernel.printing import format_step
from fusewright.llvm.builder import Module
from fusewright.runtime.system import host_processor
from fusewright.system.forks import cached_property
from fusewright.system.host import require_linux
from fusewright.targets.cuda.codegen.abi import Extents, Launch, Launches, format_actions
from fusewright.targets.cuda.codegen.actions import emit_launches
from fusewright.targets.cuda.codegen.export import emit_single_launch
from fusewright.targets.cuda.codegen.program import Geometry
from fusewright.targets.cuda.codegen.ptx import architecture, to_ptx
from fusewright.targets.cuda.codegen.simulated import translate
from fusewright.targets.cuda.runtime.driver import installed_gpu
from fusewright.targets.cuda.runtime.kernel import CudaKernel
from fusewright.targets.cuda.runtime.simulator import SimulatedKernel
from fusewright.targets.cuda.schedule.model import MOST_BLOCKS, Budget, Gpu, ScheduledProgram
from fusewright.targets.cuda.schedule.program import (
    block_threads,
    schedule_program,
)
from fusewright.targets.manifest import identifier, manifest, stored_size
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation
from fusewright.targets.platform import Platform

_LARGEST_BLOCK, _MOST_THREADS = (1024, 1024, 64), 1024
_LARGEST_GRID = MOST_BLOCKS, 65535, 65535
_MOST_MULTIPROCESSORS = 1 << 16


class CudaCompilation(Compilation):
    has_vendor_library: ClassVar[bool] = True
    tuned_attributes = ("dim", "bind_block", "bind_thread")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.options.bind_block or self.options.bind_thread:
            _ = self.geometry  # refused at once, like a `dim`

    @staticmethod
    def machine(options: Options) -> object:
        return None if options.compute_capability else installed_gpu()

    def for_installed_gpu(self) -> CudaCompilation:
        if not isinstance(gpu := self.machine(self.options), Gpu):
            return self
        named = f"sm_{gpu.capability}"
        platform = replace(self._platform, compute_capability=named, sm_count=gpu.multiprocessors)
        return replace(self, platform=platform)

    @property
    def hardware(self) -> str:
        """An export, or a report made without a device, goes by the GPU that it names."""
        gpu = self.gpu
        with suppress(DeviceError):
            gpu = gpu if self.platform else self.for_installed_gpu().gpu
        return f"sm_{gpu.capability} with {gpu.multiprocessors} multiprocessors"

    def artefact(self) -> Any:
        here = self.for_installed_gpu()
        module, launches = here.module
        return to_ptx(module, here.gpu.capability).encode(), launches, self.signature

    @staticmethod
    def load(artefact: Any) -> Any:
        return CudaKernel(*artefact)

    @property
    def _platform(self) -> Platform:
        is_ours = self.platform is not None and self.platform.process in (None, "cuda")
        return self.platform if self.platform and is_ours else Platform()

    @cached_property
    def gpu(self) -> Gpu:
        named = self.options.compute_capability or self._platform.compute_capability
        count = self.options.sm_count or self._platform.sm_count or Gpu.multiprocessors
        if not 0 < count <= _MOST_MULTIPROCESSORS:
            raise FusewrightError(f"sm_count must lie between 1 and {_MOST_MULTIPROCESSORS}")
        return Gpu(architecture(_capability(named)) if named else Gpu.capability, count)

    @cached_property
    def geometry(self) -> Geometry:
        block = _extents("bind_thread", self.options.bind_thread, _LARGEST_BLOCK, _MOST_THREADS)
        grid = _extents("bind_block", self.options.bind_block, _LARGEST_GRID, MOST_BLOCKS)
        return Geometry(block or (block_threads(self.plan.program), 1, 1), grid)

    def _scheduled(self, float_atomics: bool, **abilities: bool) -> ScheduledProgram:
        if self.options.enable_atomic_add is not None:
            float_atomics = self.options.enable_atomic_add
        budget = Budget(self.gpu, self.geometry.threads, float_atomics, **abilities)
        return schedule_program(self.plan.program, budget, not self.options.schedule)

    @cached_property
    def scheduled(self) -> ScheduledProgram:
        """A description's own `enable_atomic_add` speaks for MindSpore, and for no other caller."""
        chosen = self.options.vendor_products
        uses_vendor = self.has_vendor_library if chosen is None else chosen
        return self._scheduled(float_atomics=False, vendor_products=uses_vendor)

    @cached_property
    def module(self) -> tuple[Module, Launches]:
        name = f"{identifier(self.signature.name)}_kernel"
        return emit_launches(self.scheduled, self.signature, self.geometry, name)

    @cached_property
    def single_launch(self) -> tuple[Module, Launches]:
        signature, name = self.signature, f"{identifier(self.signature.name)}_kernel0"
        scheduled = self._scheduled(self._platform.enable_atomic_add, has_host=False)
        count = self.gpu.multiprocessors
        return emit_single_launch(scheduled, signature, self.geometry, name, count)

    def export(self) -> dict[str, bytes]:
        module, program = self.single_launch
        ptx, (launch,) = to_ptx(module, self.gpu.capability).encode(), program.launches
        assert isinstance(launch, Launch)
        keys: dict[str, object] = {"architecture": f"sm_{self.gpu.capability}"}
        for stem, extents in (("blockIdx", launch.grid), ("threadIdx", launch.block)):
            keys |= {f"{stem}.{name}": size for name, size in zip("xyz", extents, strict=True)}
        if program.workspace != 0:
            keys["workspace"] = {"num": 1, "size": [stored_size(program.workspace)]}
        if program.symbols:
            keys["sizes"] = list(map(stored_size, program.symbols))
        return {".ptx": ptx, ".json": manifest(self.signature, "cuda", launch.name, ptx, **keys)}

    def scheduled_text(self, step: int) -> str:
        text = format_step(self.scheduled.program.steps[step])
        return "\n".join([text, *map(str, self.scheduled.parts[step])])

    def narrowed(self, program: Program, steps: slice) -> ScheduledProgram:
        return ScheduledProgram(program, self.scheduled.parts[steps])

    def generated(self) -> Iterator[tuple[str, str]]:
        module, program = self.module
        lines = format_actions(program.launches)
        yield "launches", "\n".join([*lines, f"workspace: {program.workspace} bytes"])
        yield "LLVM IR", str(module)
        yield "PTX", to_ptx(module, self.gpu.capability)


class SimulatedCudaCompilation(CudaCompilation):
    has_vendor_library = False

    @staticmethod
    def machine(options: Options) -> object:
        require_linux("the target 'cuda-sim'")
        return host_processor()

    def artefact(self) -> Any:
        module, launches = self.module
        return translate(module, host_processor()), launches, self.signature

    @staticmethod
    def load(artefact: Any) -> Any:
        return SimulatedKernel(*artefact)


def _capability(text: str) -> int:
    found = re.fullmatch(r"(\d{1,2})\.(\d)|sm_(\d{1,2})(\d)", text, re.ASCII)
    if not found:
        raise FusewrightError(f"compute_capability is like '8.0' or 'sm_80', not {text!r:.40}")
    return int("".join(filter(None, found.groups())))


def _extents(name: str, text: str | int | None, largest: Extents, most: int) -> Extents | None:
    """Reads "x [y [z]]"."""
    if not text:
        return None
    if not re.fullmatch(r"\s*\d{1,10}(\s+\d{1,10}){0,2}\s*", str(text), re.ASCII):
        raise ScheduleError(f"{name} takes one to three sizes, not {text!r:.40}")
    x, y, z, *_ = *map(int, str(text).split()), 1, 1
    fits = all(size <= limit for size, limit in zip((x, y, z), largest, strict=True))
    if not fits or not 0 < math.prod((x, y, z)) <= most:
        limits = " x ".join(map(str, largest))
        raise ScheduleError(f"{name} {text!r} must be within {limits}, and from 1 to {most} in all")
    return x, y, z
