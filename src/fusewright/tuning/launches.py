"""The launch shapes that the tuner tries for a CUDA kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusewright.graph.primitives import Array
from fusewright.targets.cuda.compilation import CudaCompilation
from fusewright.targets.cuda.runtime.host_arrays import OnGpu
from fusewright.tuning.search import Problem, Settings

_THREADS = 128, 256, 512, 64, 1024
_BLOCKS_PER_MULTIPROCESSOR = 4, 8, 2, 16, 1


class LaunchProblem(Problem):
    def build(self, settings: Settings) -> Any:
        return OnGpu(super().build(settings))

    def nearby(self, settings: Settings) -> Iterator[Settings]:
        """Another size of block, or a fixed grid whose blocks loop over the tiles."""
        assert isinstance(self.compilation, CudaCompilation)
        multiprocessors = self.compilation.for_installed_gpu().gpu.multiprocessors
        yield from (settings | {"bind_thread": str(count)} for count in _THREADS)
        for count in _BLOCKS_PER_MULTIPROCESSOR:
            yield settings | {"bind_block": str(count * multiprocessors)}

    def timed_call(self, kernel: Any, inputs: Sequence[Array], out: Any) -> Callable[[], object]:
        call: Callable[[], object] = kernel.resident_call(inputs)
        return call
