"""The stages for an Ascend NPU, and for running its code on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fusewright.errors import UnsupportedError
from fusewright.graph.index import estimate
from fusewright.graph.nodes import Graph
from fusewright.graph.signature import Port
from fusewright.kernel.ir import Program
from fusewright.kernel.printing import format_step
from fusewright.runtime.binary import Binary
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.system import host_processor
from fusewright.schedule.dim import Band
from fusewright.system.forks import cached_property
from fusewright.system.host import require_linux
from fusewright.targets.ascend.codegen.legalise import legalise, require_types
from fusewright.targets.ascend.codegen.program import Argument, AscendModule, emit_program
from fusewright.targets.ascend.schedule.device import DEFAULT_DEVICE, DEVICES, Device
from fusewright.targets.ascend.schedule.program import (
    ScheduledProgram,
    in_launches,
    schedule_program,
)
from fusewright.targets.ascend.simulator import simulated
from fusewright.targets.ascend.toolchain import lower_for_device, vendor_tool
from fusewright.targets.manifest import identifier, manifest, stored_size
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation

_ONLY_EXPORTS = (
    "the target 'ascend' only exports: use fw.export_description or `fusewright build`, "
    "or run the same code on a CPU with the target 'ascend-sim'"
)


class AscendCompilation(Compilation):
    @staticmethod
    def machine(options: Options) -> object:
        raise UnsupportedError(_ONLY_EXPORTS)

    def artefact(self) -> Any:
        raise UnsupportedError(_ONLY_EXPORTS)

    @staticmethod
    def load(artefact: Any) -> Any:
        raise UnsupportedError(_ONLY_EXPORTS)

    @cached_property
    def device(self) -> Device:
        platform = self.platform
        described = platform.arch if platform and platform.process == "aicore" else None
        name = self.options.soc_version or described or DEFAULT_DEVICE
        if name not in DEVICES:
            raise UnsupportedError(
                f"cannot compile for {name!r:.60}: set soc_version to one of {', '.join(DEVICES)}"
            )
        return DEVICES[name]

    @cached_property
    def simplified(self) -> Graph:
        require_types(self.graph)
        return legalise(super().simplified)

    @cached_property
    def scheduled(self) -> ScheduledProgram:
        return schedule_program(self.plan.program, self.device, self.tiles)

    def bands(self) -> list[Band]:
        return self.scheduled.bands(self.device)

    @cached_property
    def module(self) -> AscendModule:
        return emit_program(
            self.scheduled, identifier(self.signature.name), [*self.signature.sources]
        )

    def export(self) -> dict[str, bytes]:
        module, code = self.module, self.module.text.encode()
        outputs = [k for k, slot in enumerate(self.signature.results) if isinstance(slot, Port)]

        def described(argument: Argument) -> dict[str, int | str]:
            kind, number = argument
            return {kind: outputs[estimate(number)] if kind == "output" else stored_size(number)}

        launches = [
            {
                "kernelName": entry.name,
                "coreType": "CubeCore" if entry.is_cube else "VectorCore",
                "blockDim": entry.blocks,
                "args": list(map(described, entry.arguments)),
            }
            for entry in module.entries
        ]
        description = manifest(
            self.signature,
            "ascend",
            module.entries[0].name if module.entries else "",
            code,
            socVersion=self.device.name,
            coreType="MIX" if any(entry.is_cube for entry in module.entries) else "VectorCore",
            workspaceBytes=stored_size(module.workspace_bytes),
            launches=launches,
        )
        return {".mlir": code, ".json": description}

    def scheduled_text(self, step: int) -> str:
        text = format_step(self.scheduled.program.steps[step])
        return f"{text}\n{self.scheduled.schedules[step]}"

    def narrowed(self, program: Program, steps: slice) -> ScheduledProgram:
        pairs = list(zip(program.steps, self.scheduled.schedules[steps], strict=True))
        return in_launches(program, pairs, self.device)

    def generated(self) -> Iterator[tuple[str, str]]:
        launches = (
            f"{entry.name} on {entry.blocks} {'cube' if entry.is_cube else 'vector'} cores"
            for entry in self.module.entries
        )
        yield "launches", "\n".join(launches)
        yield "HIVM MLIR", self.module.text


class SimulatedAscendCompilation(AscendCompilation):
    @staticmethod
    def machine(options: Options) -> object:
        require_linux("the target 'ascend-sim'")
        return host_processor(), vendor_tool("bishengir-opt").stat().st_mtime_ns

    def artefact(self) -> Binary:
        lower_for_device(self.module.text, self.device)  # nothing runs that the vendor refuses
        return simulated(self.module, self.signature)

    @staticmethod
    def load(artefact: Binary) -> Kernel:
        return Kernel(artefact)
