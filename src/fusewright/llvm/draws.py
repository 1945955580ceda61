"""The count of a kernel's calls, as LLVM IR for any target."""

from __future__ import annotations

from fusewright.graph.callees.draws import Draw
from fusewright.llvm.builder import I64, Reg


def emit_draw(draw: Draw, result: Reg) -> None:
    """The counter starts as zeros in the code's own memory, which is of `result`'s kind."""
    fn, space = result.fn, result.type.scalar.removeprefix("ptr")
    name = f"draws{len(fn.module.globals)}"
    fn.module.globals[name] = f"internal{space} global [8 x i8] zeroinitializer, align 8"
    counter = fn.symbol(name, result.type)
    count = fn.emit(I64, f"atomicrmw add {counter}, i64 1 monotonic, align 8")
    if not draw.repeatable:
        count += fn.call("llvm.readcyclecounter", I64, []) + (
            counter.convert("ptrtoint", I64) << 20
        )
    result.store(count)
