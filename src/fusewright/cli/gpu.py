"""The commands have NumPy arrays, and a CUDA kernel takes device arrays."""

from __future__ import annotations

from fusewright.compiler.unit import Loaded, Unit
from fusewright.targets.cuda.runtime.host_arrays import OnGpu
from fusewright.targets.options import Options


def host_kernel(unit: Unit, attrs: Options, target: str) -> Loaded:
    """A kernel that takes NumPy arrays, whatever its target."""
    loaded = unit.load(attrs, target)
    return Loaded(OnGpu(loaded.kernel), loaded.weights) if target == "cuda" else loaded
