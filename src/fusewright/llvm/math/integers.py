"""The primitives on integers and bools. Each takes first whether its operands are signed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from fusewright.llvm.builder import F32, F64, I32, Reg
from fusewright.llvm.math.lanes import any_lane, variables


def _quotient(signed: bool, a: Reg, b: Reg) -> Reg:
    """For a divisor that is neither 0 nor -1."""
    if a.type.lanes == 1 or a.type.bits == 64 or b.literal is not None:
        return a.binary("sdiv" if signed else "udiv", b)
    # Vector units divide only floats. With bits to spare, rounding never reaches the next integer.
    wide = F64 if a.type.bits == 32 else F32
    widen = "sitofp" if signed else "uitofp"
    ratio = a.convert(widen, wide) / b.convert(widen, wide)
    narrow = "fptoui" if a.type.bits == 32 and not signed else "fptosi"
    return ratio.convert(narrow, I32).convert("trunc", a.type)


def divide(signed: bool, a: Reg, b: Reg) -> Reg:
    if b.literal is not None and (b.literal + 1) % (1 << b.type.bits) > 1:
        return _quotient(signed, a, b)
    # The hardware traps on 0, and may on -1. For those, and for 1, the answer is a * b.
    trivial = (b + 1).compare("ule", 2) if signed else b.eq(0)
    return trivial.select(a * b, _quotient(signed, a, trivial.select(1, b)))


def remainder(signed: bool, a: Reg, b: Reg) -> Reg:
    return b.eq(0).select(0, a - divide(signed, a, b) * b)


def power(signed: bool, base: Reg, exponent: Reg) -> Reg:
    steps = (exponent < 0).select(exponent & 1, exponent) if signed else exponent
    with variables(base.like(1), base, steps) as (product, square, left), base.fn.repeat() as again:
        product.value = (left.value & 1).ne(0).select(product.value * square.value, product.value)
        square.value = square.value * square.value
        left.value = left.value.binary("lshr", 1)
        again.value = any_lane(left.value.ne(0))
    if not signed:
        return product.value
    return ((exponent < 0) & base.ne(1) & base.ne(-1)).select(0, product.value)


def _shift(opcode: str, x: Reg, count: Reg) -> Reg:
    last = x.type.bits - 1
    if opcode == "ashr":
        return x >> count.intrinsic("umin", last)
    if x.type.bits == 64 and "nvptx" in x.fn.module.features:
        # LLVM 22 leaves the test below to PTX's shift, which sees only 32 bits of the count.
        count = count.intrinsic("umin", x.type.bits)
    return count.compare("ule", last).select(x.binary(opcode, count), 0)


def _absolute(signed: bool, x: Reg) -> Reg:
    return x.intrinsic("smax", -x) if signed else x


def _extremum(name: str, signed: bool, a: Reg, b: Reg) -> Reg:
    if a.type.bits == 1:
        return a | b if name == "max" else a & b
    return a.intrinsic(("s" if signed else "u") + name, b)


def _signless(operation: Callable[..., Reg]) -> Callable[..., Reg]:
    return lambda signed, *operands: operation(*operands)


INTEGER_PRIMITIVES: dict[str, Callable[..., Reg]] = {
    "neg": _signless(operator.neg),
    "abs": _absolute,
    "add": _signless(operator.add),
    "sub": _signless(operator.sub),
    "mul": _signless(operator.mul),
    "div": divide,
    "rem": remainder,
    "pow": power,
    "max": functools.partial(_extremum, "max"),
    "min": functools.partial(_extremum, "min"),
    "not": _signless(operator.invert),
    "and": _signless(operator.and_),
    "or": _signless(operator.or_),
    "xor": _signless(operator.xor),
    "shl": lambda signed, x, count: _shift("shl", x, count),
    "shr": lambda signed, x, count: _shift("ashr" if signed else "lshr", x, count),
    "popcount": lambda signed, x: x.intrinsic("ctpop"),
    "eq": _signless(Reg.eq),
    "ne": _signless(Reg.ne),
    "lt": lambda signed, a, b: a.compare("slt" if signed else "ult", b),
    "le": lambda signed, a, b: a.compare("sle" if signed else "ule", b),
}
