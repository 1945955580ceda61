"""The processors that tests build for."""

import dataclasses

from fusewright.graph.nodes import Graph
from fusewright.llvm.processor import PROCESSORS
from fusewright.runtime.system import host_processor
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.random_graphs import signature_of

RUNNABLE = [name for name, cpu in PROCESSORS.items() if cpu.features <= host_processor().features]


class SmallCaches(CpuCompilation):
    """Takes the paths for arrays that outgrow the caches and need threads, with small arrays."""

    @property
    def processor(self):
        return dataclasses.replace(
            super().processor,
            l2=4096,
            l3=8192,
            aligned_row_bytes=64,
            staged_block_bytes=1024,
            long_running=1000,
            piece_bytes=256,
            stream_gap_bytes=256,
            parallel_ns=40,
            chunk_ns=15,
        )


def kernel_of(inputs, outputs, **options):
    graph = Graph(tuple(inputs), tuple(outputs))
    compilation = CpuCompilation(graph, signature_of(graph), Options(**options))
    return compilation.load(compilation.artefact())
