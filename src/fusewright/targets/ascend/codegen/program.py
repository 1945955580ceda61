"""Emits a scheduled program as a module with one entry function for each launch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fusewright.graph.index import Axis, estimate
from fusewright.kernel.ir import Buffer
from fusewright.targets.ascend.codegen.kernel import KernelEmitter, stored_type
from fusewright.targets.ascend.codegen.mlir import Named, Writer, memref_type
from fusewright.targets.ascend.schedule.program import Launch, ScheduledProgram

ENTRY_ATTRIBUTES = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"
BLOCK_NUMBER = "hivm.hir.get_block_idx -> i64"

# An input or an output by its place in the graph, or the workspace from a byte offset.
Argument = tuple[Literal["input", "output", "workspace"], int]


@dataclass(frozen=True)
class Entry:
    name: str
    blocks: int
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class AscendModule:
    """Each entry is launched when the one before it has finished."""

    text: str
    entries: tuple[Entry, ...]
    workspace_bytes: int


def emit_program(scheduled: ScheduledProgram, name: str) -> AscendModule:
    program, workspace = scheduled.program, scheduled.workspace
    places: dict[Buffer, Argument] = {}
    places.update((buffer, ("input", k)) for k, buffer in enumerate(program.inputs))
    places.update((buffer, ("output", k)) for k, buffer in enumerate(program.outputs))
    places.update((b, ("workspace", estimate(at))) for b, at in workspace.offsets.items())
    entries, lines = [], []
    for number, launch in enumerate(scheduled.launches):
        buffers = sorted(launch.buffers, key=places.__getitem__)
        entry = f"{name}_kernel{number}"
        entries.append(Entry(entry, launch.blocks, tuple(places[buffer] for buffer in buffers)))
        lines += _function(entry, launch, buffers)
    text = "\n".join(["module {", *(f"  {line}" for line in lines), "}\n"])
    return AscendModule(text, tuple(entries), estimate(workspace.size))


def _function(name: str, launch: Launch, buffers: list[Buffer]) -> list[str]:
    arguments = {
        buffer: Named(f"%arg{k}", memref_type(stored_type(buffer), [buffer.size], "gm"))
        for k, buffer in enumerate(buffers)
    }
    writer, block = Writer(), Axis(-1, launch.blocks)
    number = writer.value(BLOCK_NUMBER)
    writer.bind(block, writer.value(f"arith.index_cast {number} : i64 to index"))
    dealt = 0
    for kernel, schedule in launch.kernels:
        first = (block + -dealt % launch.blocks) % launch.blocks
        KernelEmitter(writer, kernel, schedule, arguments).emit(first, launch.blocks)
        dealt += schedule.tiles
    writer.line("return")
    parameters = ", ".join(map(str, arguments.values()))
    return [f"func.func @{name}({parameters}) {ENTRY_ATTRIBUTES} {{", *writer.lines, "}"]
