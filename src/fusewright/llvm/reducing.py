"""The steps of a reduction, for any target."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright.graph.dtypes import DType, Number
from fusewright.graph.primitives import identity
from fusewright.kernel.ir import Running, Total
from fusewright.llvm.builder import Function, Reg, Variable
from fusewright.llvm.scalar import constant, emit_primitive

Combine = Callable[[Reg, Reg], Reg]


def combiner(reducer: str, dtype: DType) -> Combine:
    return lambda so_far, more: emit_primitive(reducer, [so_far, more], dtype, dtype)


def combine_all(registers: Sequence[Reg], combine: Combine) -> Reg:
    """Pairwise, which is shorter and more accurate than a chain."""
    if len(registers) == 1:
        return registers[0]
    middle = len(registers) // 2
    return combine(
        combine_all(registers[:middle], combine), combine_all(registers[middle:], combine)
    )


def neutral_number(value: Total | Running) -> Number:
    """What a reduction starts from. A running sum starts from -0, which keeps a leading -0."""
    keeps_sign = isinstance(value, Running) and value.reducer == "add" and value.dtype.is_float
    return -0.0 if keeps_sign else identity(value.reducer, value.dtype)


def neutral(fn: Function, value: Total | Running, lanes: int = 1) -> Reg:
    return constant(fn, value.dtype, neutral_number(value), lanes)


def add_compensated(total: Variable, error: Variable, term: Reg) -> None:
    """Adds to `total`, and keeps in `error` what that rounds away (Knuth's two-sum)."""
    both = total.value + term
    taken = both - total.value
    error.value += (total.value - (both - taken)) + (term - taken)
    total.value = both


def corrected(total: Reg, error: Reg) -> Reg:
    return error.eq(error).select(total + error, total)  # past infinity the error is NaN
