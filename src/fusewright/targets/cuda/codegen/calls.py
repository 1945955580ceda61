"""Emits the steps that are not kernels."""

from __future__ import annotations

from fusewright.errors import UnsupportedError
from fusewright.graph.callees.draws import Draw
from fusewright.graph.callees.external import ExternalCall
from fusewright.kernel.ir import Invocation
from fusewright.llvm.builder import I8, I64, VOID, Reg
from fusewright.llvm.draws import emit_draw
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.block import Block
from fusewright.targets.cuda.codegen.nests import emit_threaded
from fusewright.targets.cuda.codegen.scatters import emit_count, emit_group, emit_sort
from fusewright.targets.cuda.schedule.model import Threaded, ThreadedNest
from fusewright.targets.cuda.schedule.scatters import CountDigits, GroupedScatter, SortByDigit


class Abort:
    """Ends the launch with an error, if its operand is true."""

    name, points = "abort", 1


def emit_threads(block: Block, work: Invocation | ThreadedNest, number: Reg) -> None:
    """Each thread of the work's block `number` runs one of its points."""
    task = work if isinstance(work, ThreadedNest) else work.callee
    if isinstance(task, ExternalCall):
        raise UnsupportedError(f"{task.name} runs on the host, so no single launch can hold it")
    assert isinstance(task, Threaded)
    point = number * block.threads + block.thread.convert("zext", I64)
    with block.fn.when(point < block.size(task.points)):
        if isinstance(work, ThreadedNest):
            emit_threaded(block, work, point)
        else:
            _emit_point(block, work, point)


def _emit_point(block: Block, step: Invocation, point: Reg) -> None:
    fn, callee = block.fn, step.callee
    pointers = [block.pointers[buffer] for buffer in step.arguments]
    match callee:
        case Draw():
            emit_draw(callee, *pointers)
        case Abort():
            with fn.when(device.load(pointers[0], I8).ne(0), likely=False):
                fn.call(device.TRAP, VOID, [])
        case CountDigits():
            emit_count(block, callee, point, *pointers)
        case SortByDigit():
            emit_sort(block, callee, point, *pointers)
        case GroupedScatter():
            emit_group(block, callee, point)
        case _:
            raise AssertionError(callee)
