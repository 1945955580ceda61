"""Dot instructions, which add the products of the narrow elements in each 32-bit lane to a sum."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.graph.dtypes import DType
from fusewright.llvm.processor import Processor

WORD_BYTES = 4


@dataclass(frozen=True)
class DotInstruction:
    """Any one of `features` provides it. `intrinsic` is LLVM's name, with a place for the width."""

    name: str
    factors: tuple[DType, DType]
    features: tuple[str, ...]
    intrinsic: str
    accumulates: bool = True  # or else an addition follows it
    latency_cycles: int = 4

    @property
    def depth(self) -> int:
        """How many elements a word holds."""
        return WORD_BYTES // self.factors[0].itemsize

    @property
    def dtype(self) -> DType:
        """Of the sums."""
        return DType.float32 if self.factors[0].is_float else DType.int32


_HALVES, _SHORTS = (DType.bfloat16, DType.bfloat16), (DType.int16, DType.int16)
_SIGNED, _UNSIGNED = (DType.int8, DType.int8), (DType.uint8, DType.uint8)
_MIXED = DType.uint8, DType.int8
_VNNI = "avx512vnni", "avxvnni"

# The fastest come first. None of them saturates, which rules out x86's pmaddubsw.
_INSTRUCTIONS = (
    DotInstruction("vdpbf16ps", _HALVES, ("avx512bf16",), "x86.avx512bf16.dpbf16ps.{}", True, 6),
    DotInstruction("vpdpbusd", _MIXED, _VNNI, "x86.avx512.vpdpbusd.{}"),
    DotInstruction("vpdpwssd", _SHORTS, _VNNI, "x86.avx512.vpdpwssd.{}"),
    DotInstruction("vpmaddwd", _SHORTS, ("avx512bw",), "x86.avx512.pmaddw.d.512", False, 1),
    DotInstruction("vpmaddwd", _SHORTS, ("avx2",), "x86.avx2.pmadd.wd", False, 1),
    DotInstruction("pmaddwd", _SHORTS, ("sse2",), "x86.sse2.pmadd.wd", False, 1),
    DotInstruction("bfdot", _HALVES, ("bf16",), "aarch64.neon.bfdot.v4f32.v8bf16"),
    DotInstruction("sdot", _SIGNED, ("dotprod",), "aarch64.neon.sdot.v4i32.v16i8"),
    DotInstruction("udot", _UNSIGNED, ("dotprod",), "aarch64.neon.udot.v4i32.v16i8"),
    DotInstruction("usdot", _MIXED, ("i8mm",), "aarch64.neon.usdot.v4i32.v16i8"),
)


def dot_instructions(processor: Processor) -> list[DotInstruction]:
    """Those that the processor has at its full width."""
    features = processor.features
    if processor.vector_bytes == 64:
        features -= {"avxvnni"}
    return [x for x in _INSTRUCTIONS if not features.isdisjoint(x.features)]


@dataclass(frozen=True)
class Dot:
    """An instruction as one contraction uses it."""

    instruction: DotInstruction
    is_swapped: bool  # whether the contraction's second operand is the instruction's first

    @property
    def factors(self) -> tuple[DType, ...]:
        """The types that it needs, in the contraction's order."""
        return self.instruction.factors[:: -1 if self.is_swapped else 1]

    def __str__(self) -> str:
        left, right = self.factors
        return f"{self.instruction.name} on words of {self.instruction.depth} {left} and {right}"
