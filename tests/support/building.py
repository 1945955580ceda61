"""Small float32 graphs, compiled for this machine."""

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, parameter
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.random_graphs import signature_of


def tensor(*shape):
    return parameter(shape, DType.float32)


def compiled(inputs, outputs=(), updates=()):
    graph = Graph(tuple(inputs), tuple(outputs), tuple(updates))
    return CpuCompilation(graph, signature_of(graph), Options())
