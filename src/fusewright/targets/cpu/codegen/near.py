"""Gathers elements that lie near each other with two loads and a permutation."""

from __future__ import annotations

from fusewright.llvm.builder import I32, Reg, Type

_SUFFIXES = {16: "hi", 32: "d", 64: "q"}


def can_pick(type: Type, features: frozenset[str]) -> bool:
    """Whether the processor permutes such a register by numbers that are known at run time."""
    bits = type.bits * type.lanes
    if "avx512bw" in features:
        return type.bits in _SUFFIXES and bits in (256, 512)
    return "avx2" in features and (type.bits, bits) == (32, 256)


def pick(pointer: Reg, type: Type, distances: Reg) -> Reg:
    """The elements at these distances from a pointer, which are less than twice the lanes."""
    fn, integers = pointer.fn, type.as_integer
    low, high = (pointer.offset(type, k).load(integers) for k in (0, 1))
    if type.bits < 64:
        distances = distances.convert("trunc", integers.times(1))
    if "avx512bw" in fn.module.features:
        name = f"llvm.x86.avx512.vpermi2var.{_SUFFIXES[type.bits]}.{type.bits * type.lanes}"
        return fn.call(name, integers, [low, distances, high]).bitcast(type)
    low, high = (fn.call("llvm.x86.avx2.permd", I32.times(8), [x, distances]) for x in (low, high))
    return (distances < type.lanes).select(low, high).bitcast(type)
