"""The model of a processor that schedules are chosen from."""

from __future__ import annotations

from dataclasses import dataclass

LINE = 64  # bytes of a cache line
WAY = 4096  # lines that lie a multiple of this many bytes apart share a set of the first cache


@dataclass(frozen=True)
class Processor:
    """LLVM's names for a CPU, and its cache sizes in bytes.

    The number of threads is left out on purpose: results may not depend on it.
    """

    triple: str
    cpu: str
    features: frozenset[str]  # all that it has, implied ones included
    l1: int = 32 << 10
    l2: int = 1 << 20
    l3: int = 32 << 20

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if self.features & {"avx512bw", "neon"} else 16


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_SSE = frozenset({"sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_AVX2 = _SSE | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

PROCESSORS = {
    "sse": Processor(_X86, "x86-64-v2", _SSE, l2=256 << 10),
    "avx2": Processor(_X86, "x86-64-v3", _AVX2, l2=512 << 10),
    "avx512": Processor(_X86, "x86-64-v4", _AVX512),
    "neon": Processor(_ARM, "generic", frozenset({"neon", "fp-armv8"}), l1=64 << 10),
}
