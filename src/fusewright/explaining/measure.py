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
from fusewright.kernel.ir import Buffer
from fusewright.system.timing import time_calls
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation

_WORD = DType.int32


class Stopwatch:
    """Gives each kernel, and each floor, about `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._floors: dict[int, float] = {}

    def time(
        self,
        compilation: Compilation,
        parts: Sequence[Part],
        traffic: Sequence[Sequence[tuple[Buffer, int]]],
        inputs: Callable[[], Sequence[Array]],
    ) -> list[Measurement]:
        """The parts run in order, each on what the earlier ones gave. `traffic` holds each part's
        bytes by buffer, with symbols at their hints."""
        if not isinstance(compilation, CpuCompilation):
            raise UnsupportedError("only kernels for the target 'cpu' can be measured")
        compilation.machine(compilation.options)
        arrays = inputs()
        memory = Memory(compilation.plan.program, arrays, compilation.signature.sizes(arrays))
        measurements = []
        for part, moved in zip(parts, traffic, strict=True):
            call = memory.call_of(part)
            call()
            results = [memory[buffer].copy() for buffer in part.writes]
            seconds = time_calls(call, self._seconds).median
            for buffer, result in zip(part.writes, results, strict=True):
                memory[buffer][...] = result  # an update in place has run many times
            count = sum(n * memory[b].nbytes // max(1, estimate(b.nbytes)) for b, n in moved)
            measurements.append(Measurement(seconds, self._floor(count), count))
        return measurements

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
