"""The one step of a register tile: adding the product of two registers to a sum."""

from __future__ import annotations

from fusewright.llvm.builder import Reg, Type
from fusewright.llvm.scalar import fused_multiply_add
from fusewright.targets.cpu.schedule.contraction.instructions import Dot


def multiply_add(left: Reg, right: Reg, total: Reg, dot: Dot | None) -> Reg:
    """With a `dot`, each lane of the factors is a word of narrow elements."""
    if dot is None:
        return (
            fused_multiply_add(left, right, total) if total.type.is_float else total + left * right
        )
    instruction, type = dot.instruction, total.type
    narrow = "bfloat" if type.is_float else f"i{instruction.factors[0].bits}"
    words = (right, left) if dot.is_swapped else (left, right)
    factors = [word.bitcast(Type(narrow, type.lanes * instruction.depth)) for word in words]
    name = "llvm." + instruction.intrinsic.format(type.bits * type.lanes)
    if instruction.accumulates:
        return total.fn.call(name, type, [total, *factors])
    return total + total.fn.call(name, type, factors)
