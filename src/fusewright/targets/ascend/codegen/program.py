"""Emits a scheduled program as a module with one entry function for each launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fusewright.graph.index import Axis, Size, Symbol, estimate
from fusewright.kernel.ir import Buffer, Kernel
from fusewright.targets.ascend.codegen.cube import ProductEmitter
from fusewright.targets.ascend.codegen.kernel import KernelEmitter, stored_type
from fusewright.targets.ascend.codegen.mlir import Named, Writer, memref_type
from fusewright.targets.ascend.schedule.cube import CubeProduct
from fusewright.targets.ascend.schedule.program import Launch, ScheduledProgram

ENTRY_ATTRIBUTES = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"
BLOCK_NUMBER = "hivm.hir.get_block_idx -> i64"
# The vendor's compiler passes an array of a fixed size as a bare pointer. So an array whose size is
# known only at launch is declared larger than any can be.
_ANY_SIZE = 1 << 40

# An input or an output by its place in the graph, the workspace from a byte offset, or a symbol.
Argument = tuple[Literal["input", "output", "workspace", "size"], Size]


@dataclass(frozen=True)
class Entry:
    name: str
    blocks: int
    is_cube: bool
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class AscendModule:
    """Each entry is launched when the one before it has finished."""

    text: str
    entries: tuple[Entry, ...]
    workspace_bytes: Size


def emit_program(scheduled: ScheduledProgram, name: str, symbols: Sequence[Symbol]) -> AscendModule:
    program, workspace = scheduled.program, scheduled.workspace
    places: dict[Buffer, Argument] = {}
    places.update((buffer, ("input", k)) for k, buffer in enumerate(program.inputs))
    places.update((buffer, ("output", k)) for k, buffer in enumerate(program.outputs))
    places.update((buffer, ("workspace", at)) for buffer, at in workspace.offsets.items())
    sizes: list[Argument] = [("size", symbol) for symbol in symbols]
    entries, lines = [], []
    for number, launch in enumerate(scheduled.launches):
        buffers = sorted(launch.buffers, key=lambda x: (places[x][0], estimate(places[x][1])))
        entry, arguments = f"{name}_kernel{number}", (*map(places.__getitem__, buffers), *sizes)
        entries.append(Entry(entry, launch.blocks, launch.is_cube, arguments))
        lines += _function(entry, launch, buffers, symbols)
    text = "\n".join(["module {", *(f"  {line}" for line in lines), "}\n"])
    return AscendModule(text, tuple(entries), workspace.size)


def _function(
    name: str, launch: Launch, buffers: list[Buffer], symbols: Sequence[Symbol]
) -> list[str]:
    arguments = {buffer: Named(f"%arg{k}", _array_type(buffer)) for k, buffer in enumerate(buffers)}
    sizes = [Named(f"%{symbol!r}", "i64") for symbol in symbols]
    writer, block = Writer(), Axis(-1, launch.blocks)
    words = [Named(writer.value(BLOCK_NUMBER), "i64"), *sizes]
    for atom, word in zip((block, *symbols), words, strict=True):
        writer.bind(atom, writer.value(f"arith.index_cast {word} to index"))
    dealt = 0
    for step, schedule in launch.steps:
        first = (block + -dealt % launch.blocks) % launch.blocks
        if isinstance(schedule, CubeProduct):
            ProductEmitter(writer, schedule, arguments).emit(first, launch.blocks)
        else:
            assert isinstance(step, Kernel)
            KernelEmitter(writer, step, schedule, arguments).emit(first, launch.blocks)
        dealt += estimate(schedule.tiles)
    writer.line("return")
    parameters = ", ".join(map(str, [*arguments.values(), *sizes]))
    return [f"func.func @{name}({parameters}) {ENTRY_ATTRIBUTES} {{", *writer.lines, "}"]


def _array_type(buffer: Buffer) -> str:
    size = buffer.size if isinstance(buffer.size, int) else _ANY_SIZE
    return memref_type(stored_type(buffer), [size], "gm")
