"""The AVX-512 instructions that LLVM does not select by itself."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.llvm.builder import I8, I16, I32, Reg
from fusewright.llvm.math.lanes import in_registers

_CURRENT_ROUNDING = 4
_THREE_QUARTERS_UP, _NAN_IF_NEGATIVE = 0b0011, 0b1100
_LESSER_SIZE = 0b0010  # with the sign of the first operand


def available(x: Reg) -> bool:
    return {"avx512vl", "avx512dq"} <= x.fn.module.features


def _unmasked(name: str, *operands: Reg, immediate: int | None = None) -> Reg:
    fn, type = operands[0].fn, operands[0].type
    bits = next((size for size in (128, 256) if type.bits * type.lanes <= size), 512)
    width = bits // type.bits
    intrinsic = f"llvm.x86.avx512.mask.{name}.{'ps' if type.bits == 32 else 'pd'}.{bits}"
    controls = [
        *([] if immediate is None else [fn.const(I32, immediate)]),
        fn.const(type.times(width), 0),
        fn.const(I16 if width == 16 else I8, -1),
        *([fn.const(I32, _CURRENT_ROUNDING)] if bits == 512 else []),
    ]

    def instruction(*parts: Reg) -> Reg:
        return fn.call(intrinsic, type.times(width), [*parts, *controls], pure=True)

    return in_registers(width, instruction, *operands)


def scale(x: Reg, exponent: Reg) -> Reg:
    """x * 2**exponent, rounded once."""
    return _unmasked("scalef", x, exponent)


def at_most_in_size(x: Reg, bound: float) -> Reg:
    """x, cut off at `bound` on both sides of zero. A quiet NaN becomes one of the two."""
    return _unmasked("range", x, x.like(bound), immediate=_LESSER_SIZE)


def exponent(x: Reg) -> Reg:
    """floor(log2(|x|)), also of zeros, subnormals, infinities and NaN."""
    return _unmasked("getexp", x)


def mantissa(x: Reg) -> Reg:
    """x, scaled by a power of two into [0.75, 1.5). 1 for zeros and infinity; NaN if x < 0."""
    return _unmasked("getmant", x, immediate=_THREE_QUARTERS_UP | _NAN_IF_NEGATIVE)


def look_up(table: Sequence[float], index: Reg, like: Reg) -> Reg:
    """The entries, out of 16, that the low four bits of `index` name."""
    fn, register = like.fn, like.type.times(512 // like.type.bits)

    def instruction(part: Reg) -> Reg:
        if register.lanes == 16:
            name, arguments = "permvar.sf", [fn.vector(register, table), part]
        else:
            low, high = fn.vector(register, table[:8]), fn.vector(register, table[8:])
            name, arguments = "vpermi2var.pd", [low, part, high]
        return fn.call(f"llvm.x86.avx512.{name}.512", register, arguments, pure=True)

    return in_registers(register.lanes, instruction, index)
