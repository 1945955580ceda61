"""One call of a kernel, with what goes into it and where its results go."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusewright.compiler import compile_graph
from fusewright.compiler.frozen import compile_frozen
from fusewright.frontends.numpy.script import Script
from fusewright.frontends.numpy.storage import Borrowed, Storage
from fusewright.graph.nodes import Graph
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Failure, Port, Signature
from fusewright.system.forks import cached_property
from fusewright.targets.options import Options

_LOADED_KERNELS = 256
_loaded: OrderedDict[str, Any] = OrderedDict()  # each use is one call, and so needs no lock


class CheckFailed(Exception):
    """NumPy would have raised an error. The kernel has written nothing."""


class Feed(NamedTuple):
    """What goes into an input: a borrowed array, an earlier kernel's result, a replay's own
    expression, or a constant.
    """

    value: Any
    storage: Borrowed | None = None
    made: Storage | None = None
    source: str | None = None
    is_frozen: bool = False  # a constant that is worth packing and folding once

    @property
    def is_constant(self) -> bool:
        return self.storage is None and self.made is None and self.source is None

    @property
    def current(self) -> Any:
        return self.made.array if self.made else self.value


@dataclass(frozen=True)
class Launch:
    """The kernel fills `filled`, then makes the arrays to be copied into `copied`."""

    key: str  # says all that the kernel does
    graph: Graph
    feeds: list[Feed]
    filled: list[Storage]
    copied: list[Borrowed]
    spent: tuple[Storage, ...] = ()  # earlier results that nothing needs afterwards
    condition: Storage | None = None  # of the branch that follows, and among `filled`

    @property
    def truth(self) -> bool:
        assert self.condition is not None
        return bool(self.condition.array)

    @property
    def signature(self) -> Signature:
        graph = self.graph
        inputs, results = (
            tuple(Port(f"{stem}_{k}", x.dtype.numpy, x.shape) for k, x in enumerate(nodes))
            for stem, nodes in (("input", graph.inputs), ("output", graph.outputs))
        )
        written = tuple(graph.inputs.index(target) for target, _ in graph.updates)
        failures = (Failure(CheckFailed, ""),) * len(graph.checks)
        return Signature("jit", inputs, results, written, (), failures)

    @cached_property
    def _compiled(self) -> tuple[Any, tuple[Array, ...]]:
        """The kernel, and what it takes after the feeds: the work done once on frozen inputs."""
        pairs = enumerate(zip(self.graph.inputs, self.feeds, strict=True))
        frozen = [k for k, (x, feed) in pairs if feed.is_frozen and isinstance(x.size, int)]
        if frozen:
            prepare, kernel = compile_frozen(self.graph, self.signature, Options(), frozen)
            return kernel, prepare(*(self.feeds[k].value for k in frozen))
        kernel = _loaded.pop(self.key, None) or compile_graph(self.graph, self.signature, Options())
        _loaded[self.key] = kernel
        if len(_loaded) > _LOADED_KERNELS:
            _loaded.popitem(last=False)
        return kernel, ()

    def call(self, script: Script, inputs: Sequence[str]) -> str:
        """The expression for the kernel's results, which is None if the inputs do not fit."""
        kernel, prepared = self._compiled
        if not self.graph.updates:  # else a copy would hide an overlap from the kernel
            inputs = [
                script.call(_aligned, source) if _is_misaligned(feed.value) else source
                for source, feed in zip(inputs, self.feeds, strict=True)
            ]
        return script.call(kernel.attempt, *inputs, *map(script.constant, prepared))

    def run(self) -> None:
        if not self.graph.roots:
            return
        kernel, prepared = self._compiled
        results = kernel(*(feed.current for feed in self.feeds), *prepared)
        for storage, result in zip(self.filled, results, strict=False):
            storage.array = result
        for borrowed, result in zip(self.copied, results[len(self.filled) :], strict=True):
            borrowed.memory[...] = result

    def release(self) -> None:
        for storage in self.spent:
            storage.array = None


def _is_misaligned(value: Any) -> bool:
    """As are arrays that lie in a message from the network."""
    return type(value) is np.ndarray and value.flags.c_contiguous and not value.flags.aligned


def _aligned(value: Any) -> Any:
    return value.copy() if _is_misaligned(value) else value
