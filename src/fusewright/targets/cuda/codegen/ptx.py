"""Turns a module into PTX."""

from __future__ import annotations

from fusewright.errors import UnsupportedError
from fusewright.llvm.builder import Module
from fusewright.llvm.objects import assembly
from fusewright.llvm.processor import Processor

# The architectures that code is written for, each with the oldest version of PTX that will do.
# The driver compiles PTX for any later device as well.
_ARCHITECTURES = {70: 63, 75: 63, 80: 70, 86: 71, 89: 78, 90: 78}


def architecture(capability: int) -> int:
    """The newest that a device of this compute capability runs."""
    if capability < min(_ARCHITECTURES):
        shown = f"{capability // 10}.{capability % 10}"
        raise UnsupportedError(f"CUDA kernels need compute capability 7.0 or more, not {shown}")
    return max(known for known in _ARCHITECTURES if known <= capability)


def to_ptx(module: Module, capability: int) -> str:
    chosen = architecture(capability)
    features = frozenset({f"ptx{_ARCHITECTURES[chosen]}"})
    return assembly(module, Processor("nvptx64-nvidia-cuda", f"sm_{chosen}", features))
