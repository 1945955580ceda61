"""Times each kernel alone, against the time that it takes merely to move its bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright.compiler.parts import Memory, Part, aligned_zeros
from fusewright.errors import UnsupportedError
from fusewright.explaining.model import Measurement
from fusewright.graph.dtypes import DType
from fusewright.graph.index import estimate
from fusewright.graph.nodes import Graph, parameter
from fusewright.graph.primitives import Array
from fusewright.graph.reductions import reduce
from fusewright.graph.signature import Port, Signature
from fusewright.kernel.ir import Buffer, LoopStep
from fusewright.system.timing import time_calls
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation

_WORD = DType.int32
_SHORTEST = 1e-7  # seconds, about what a call costs


class Stopwatch:
    """Gives each kernel, and each floor, about `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._floors: dict[int, float] = {}

    @staticmethod
    def memory_for(
        compilation: Compilation, inputs: Callable[[], Sequence[Array]], preparation: Part | None
    ) -> Memory:
        if not isinstance(compilation, CpuCompilation):
            raise UnsupportedError("only kernels for the target 'cpu' can be measured")
        compilation.machine(compilation.options)
        arrays = inputs()
        memory = Memory(compilation.plan.program, arrays, compilation.signature.sizes(arrays))
        if preparation:
            memory.call_of(preparation)()
        return memory

    def time(
        self,
        part: Part,
        memory: Memory,
        moved: Sequence[tuple[Buffer, int]],
        known: Measurement | None,
    ) -> Measurement:
        """The parts must come in order, since each runs on what the earlier ones gave.

        `moved` holds its bytes by buffer, with symbols at their hints. It is not timed again if
        the time of its like is `known`.
        """
        call = memory.call_of(part)
        if known:
            call()
            return known
        before = [memory[buffer].copy() for buffer in part.writes]

        def restore() -> None:
            for buffer, values in zip(part.writes, before, strict=True):
                memory[buffer][...] = values

        def afresh() -> None:
            restore()
            call()

        if any(isinstance(step, LoopStep) and step.condition for step in part.program.steps):
            # Such a loop leaves its condition false, and would then run no round at all.
            both = time_calls(afresh, self._seconds).median
            seconds = max(both - time_calls(restore, self._seconds).median, _SHORTEST)
        else:
            seconds = time_calls(call, self._seconds).median
        afresh()
        count = sum(n * memory.nbytes(b) // max(1, estimate(b.nbytes)) for b, n in moved)
        return Measurement(seconds, self._floor(count), count)

    def _floor(self, count: int) -> float:
        """The faster of reading so many bytes, and of reading half of them and writing the rest."""
        words = max(2, count // _WORD.itemsize)
        if words not in self._floors:
            whole, half = parameter((words,), _WORD), parameter((words // 2,), _WORD)
            graphs = Graph((whole,), (reduce("add", whole, [0]),)), Graph((half,), (~half,))
            self._floors[words] = min(map(self._time_graph, graphs))
        return self._floors[words]

    def _time_graph(self, graph: Graph) -> float:
        nodes = *graph.inputs, *graph.outputs
        given, result = (Port("words", _WORD.numpy, node.shape) for node in nodes)
        compilation = CpuCompilation(graph, Signature("floor", (given,), (result,)), Options())
        kernel = compilation.load(compilation.artefact())
        source, target = (
            np.ndarray(
                [*map(estimate, x.shape)],
                _WORD.numpy,
                aligned_zeros(estimate(x.size) * _WORD.itemsize),
            )
            for x in nodes
        )
        out = (target,)
        return time_calls(lambda: kernel(source, out=out), self._seconds).median
