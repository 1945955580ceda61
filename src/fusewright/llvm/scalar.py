"""The elementwise primitives as LLVM IR, for any target and any number of lanes.

The code calls nothing outside its module, and on one target a lane's result depends on neither
its neighbours nor their number. A few primitives branch, so they may end the current block.
"""

from __future__ import annotations

from fusewright.graph.dtypes import DType, Number
from fusewright.llvm.builder import I8, Function, Reg, Type
from fusewright.llvm.math import FLOAT_PRIMITIVES
from fusewright.llvm.math.casts import cast, encode_half, register_type
from fusewright.llvm.math.floats import fused_multiply_add
from fusewright.llvm.math.integers import INTEGER_PRIMITIVES

__all__ = [
    "constant",
    "emit_primitive",
    "from_memory",
    "fused_multiply_add",
    "memory_type",
    "register_type",
    "to_memory",
]


def memory_type(dtype: DType) -> Type:
    return I8 if dtype is DType.bool else register_type(dtype)


def from_memory(value: Reg, dtype: DType) -> Reg:
    return value.ne(0) if dtype is DType.bool else value


def to_memory(value: Reg, dtype: DType) -> Reg:
    return value.convert("zext", I8) if dtype is DType.bool else value


def constant(fn: Function, dtype: DType, value: Number, lanes: int = 1) -> Reg:
    number = encode_half(value, dtype) if dtype.is_half else dtype.convert(value)
    return fn.const(register_type(dtype).times(lanes), number)


def emit_primitive(name: str, operands: list[Reg], source: DType, result: DType) -> Reg:
    """`source` is the operands' type. It may be a half type only in cast, bitcast and select."""
    first = operands[0]
    if name == "cast":
        return cast(first, source, result)
    if name == "bitcast":
        return first.bitcast(first.type.of(register_type(result)))
    if name == "select":
        return first.select(*operands[1:])
    if source.is_float:
        assert not source.is_half, f"{name} of {source} was not widened"
        return FLOAT_PRIMITIVES[name](*operands)
    return INTEGER_PRIMITIVES[name](source.kind == "i", *operands)
