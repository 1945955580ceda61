"""Conversions. In a register, a bool is an i1 and a half is its bit pattern in an i16."""

from __future__ import annotations

import numpy as np

from fusewright.graph.dtypes import DType, Number
from fusewright.llvm.builder import F16, F32, F64, I1, I16, I32, Reg, Type
from fusewright.llvm.math.floats import absolute, bits_of, is_nan, minimum

_FLOAT_TYPES = {DType.float32: F32, DType.float64: F64}
_DROPPED_BITS = 13  # of a float32's fraction, in a float16
_REBIAS = 127 - 15  # between the exponent fields of the two


def register_type(dtype: DType) -> Type:
    return I1 if dtype is DType.bool else _FLOAT_TYPES.get(dtype) or Type(f"i{dtype.bits}")


def encode_half(value: Number, dtype: DType) -> int:
    if dtype is DType.bfloat16:
        return int(np.array(dtype.convert(value), np.float32).view(np.uint32)) >> 16
    return int(np.array(dtype.convert(value), dtype.numpy).view(np.uint16))


def cast(x: Reg, source: DType, result: DType) -> Reg:
    if source is result:
        return x
    if source.is_half:
        return cast(_widen_half(x, source), DType.float32, result)
    if result is DType.bool:
        return x.ne(0)
    if result is DType.bfloat16 and source.bits == 8:  # which needs no rounding
        return bits_of(cast(x, source, DType.float32)).binary("lshr", 16).convert("trunc", I16)
    if result.is_half:
        single = _round_to_odd(x) if source is DType.float64 else cast(x, source, DType.float32)
        return _to_float16(single) if result is DType.float16 else _to_bfloat16(single)
    type = register_type(result)
    wider = type.bits > x.type.bits
    if source.is_float and result.is_float:
        return x.convert("fpext" if wider else "fptrunc", type)
    if source.is_float:
        return _to_integer(x, result)
    if source is DType.bool and result.is_float:
        return x.select(x.fn.const(x.type.of(type), 1), 0)
    if result.is_float:
        return x.convert("sitofp" if source.kind == "i" else "uitofp", type)
    return x.convert(("sext" if source.kind == "i" else "zext") if wider else "trunc", type)


def _to_integer(x: Reg, result: DType) -> Reg:
    """Goes through a signed type of 32 bits or more, so that small overflows wrap as in NumPy."""
    type = register_type(result)

    def truncate(value: Reg) -> Reg:
        whole = value.convert("fptosi", I32 if type.bits < 32 else type)
        return x.fn.pure(whole.type, f"freeze {whole}")  # out of range, it would be poison

    if result.kind == "i" or type.bits < 32:
        return truncate(x).convert("trunc", type)
    top_bit = 1 << type.bits - 1
    return (x >= top_bit).select(truncate(x - top_bit) ^ top_bit, truncate(x))


def _converts_float16(x: Reg) -> bool:
    return not x.fn.module.features.isdisjoint(("f16c", "neon", "nvptx"))


def _widen_half(x: Reg, source: DType) -> Reg:
    single = x.type.of(F32)
    if source is DType.bfloat16:
        return (x.convert("zext", I32) << 16).bitcast(single)
    if x.type.lanes == 1 and "f16c" in x.fn.module.features:
        # LLVM would insert it into a used register, and so wait for the previous row's result.
        whole = x.splat(8).bitcast(F32.times(4)).intrinsic("arithmetic.fence")
        return _widen_half(whole.bitcast(I16.times(8)), source).extract(0)
    if _converts_float16(x):
        return x.bitcast(x.type.of(F16)).convert("fpext", F32)
    bits = x.convert("zext", I32)
    size = bits & 0x7FFF
    normal = (size << _DROPPED_BITS) + (_REBIAS << 23)
    normal = (size >= 0x7C00).select(normal | 0x7F800000, normal)
    subnormal = bits_of(size.convert("sitofp", F32) * 2.0**-24)
    return ((size < 0x0400).select(subnormal, normal) | (bits ^ size) << 16).bitcast(single)


def _round_off(bits: Reg, count: int) -> Reg:
    """Drops `count` low bits, rounding to nearest and ties to even."""
    odd = bits.binary("lshr", count) & 1
    return (bits + ((1 << count - 1) - 1) + odd).binary("lshr", count)


def _to_float16(x: Reg) -> Reg:
    if _converts_float16(x):
        return x.convert("fptrunc", F16).bitcast(x.type.of(I16))
    size = minimum(absolute(x), 2.0**16)  # which becomes infinity
    normal = _round_off(bits_of(size) - (_REBIAS << 23), _DROPPED_BITS)
    # Floats just above a half are as far apart as subnormal float16s.
    subnormal = bits_of(size + 0.5) - bits_of(x.like(0.5))
    rounded = is_nan(x).select(0x7E00, (size < 2.0**-14).select(subnormal, normal))
    return (rounded | bits_of(x).binary("lshr", 16) & 0x8000).convert("trunc", I16)


def _to_bfloat16(x: Reg) -> Reg:
    """In integers, because x86's own instruction flushes subnormals to zero."""
    return is_nan(x).select(0x7FC0, _round_off(bits_of(x), 16)).convert("trunc", I16)


def _round_to_odd(x: Reg) -> Reg:
    """A float32 that rounds to the same half as the float64 `x`: never a tie unless `x` is one."""
    nearest = x.convert("fptrunc", F32)
    back = nearest.convert("fpext", F64)
    toward_zero = bits_of(nearest) - (absolute(back) > absolute(x)).convert("zext", I32)
    return (toward_zero | back.ne(x).convert("zext", I32)).bitcast(nearest.type)
