"""Finds a target by name, and compiles for it through the cache."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

from fusewright.compiler.debugging.switches import checked, dump
from fusewright.compiler.repository import tilings
from fusewright.compiler.tuned import with_tilings
from fusewright.errors import UnsupportedError
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph
from fusewright.graph.printing import format_graph
from fusewright.graph.signature import Signature
from fusewright.runtime.cache import cached_later
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation
from fusewright.targets.reproducer import reproducible

# By name, so that a back end is imported only when it is used.
TARGETS = {
    "cpu": "fusewright.targets.cpu.compilation:CpuCompilation",
    "cuda": "fusewright.targets.cuda.compilation:CudaCompilation",
    "cuda-sim": "fusewright.targets.cuda.compilation:SimulatedCudaCompilation",
    "ascend": "fusewright.targets.ascend.compilation:AscendCompilation",
    "ascend-sim": "fusewright.targets.ascend.compilation:SimulatedAscendCompilation",
}


def compilation_of(target: str) -> type[Compilation]:
    if target not in TARGETS:
        raise UnsupportedError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")
    kind: type[Compilation] = pkgutil.resolve_name(TARGETS[target])
    return kind


def compile_cached(
    content: object, target: str, options: Options, start: Callable[[], Compilation]
) -> Any:
    """A kernel to call. `content` stands for the graph in the cache key, so a hit needs none."""
    return _start_cached(content, target, options, start)()


def _start_cached(
    content: object, target: str, options: Options, start: Callable[[], Compilation]
) -> Callable[[], Any]:
    def begin() -> Callable[[], Any]:
        with reproducible(compilation := start(), "artefact"):
            return compilation.start()

    kind = compilation_of(target)
    dump(start)
    artefact = cached_later((content, target, options, kind.machine(options)), begin)
    return lambda: checked(kind.load(artefact()), start)


def artefact_of(compilation: Compilation) -> Any:
    with reproducible(compilation, "artefact"):
        return compilation.artefact()


def graph_key(graph: Graph, signature: Signature) -> object:
    """Stands for a graph in a cache key. Hints count, since they steer the order of sums."""
    sizes = (size for port in signature.inputs for size in port.shape)
    hints = [size.hint for size in sizes if isinstance(size, Symbol)]
    return format_graph(graph), repr(signature), hints


def compile_graph(graph: Graph, signature: Signature, options: Options, target: str = "cpu") -> Any:
    return start_graph(graph, signature, options, target)()


def start_graph(
    graph: Graph, signature: Signature, options: Options, target: str = "cpu"
) -> Callable[[], Any]:
    """Gives a function that waits for the kernel. Meanwhile, its code is made on other threads."""

    def start() -> Compilation:
        return with_tilings(compilation_of(target)(graph, signature, options))

    content = graph_key(graph, signature), tilings(options)
    return _start_cached(content, target, options, start)
