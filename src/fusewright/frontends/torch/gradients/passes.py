"""Makes a piece's backward passes as they are first needed, since a forward pass may have none."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import fx

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.caching import stored
from fusewright.frontends.torch.gradients.planning import compile_backward
from fusewright.frontends.torch.partition import Partition
from fusewright.frontends.torch.pieces import RunsEagerly
from fusewright.frontends.torch.settings import Settings
from fusewright.frontends.torch.tracing import Trace, Tracer
from fusewright.llvm.parallel import release_compiler_memory
from fusewright.system.collector import collector_paused

_Started = tuple[fx.Graph | None, Callable[[], object]]  # a pass, and what stores it


@dataclass
class BackwardPasses:
    """There is no `trace` if the forward pass came from the cache, where it has that `key`."""

    tracer: Tracer
    trace: Trace | None
    fingerprint: str
    tangents: int
    key: object | None
    settings: Settings
    _started: dict[frozenset[int], _Started] = field(default_factory=dict)
    _was_needed: ClassVar[bool] = False

    @property
    def plain(self) -> fx.GraphModule:
        return self.tracer.module

    def anticipate(self) -> None:
        """Once a process has trained, LLVM gets a head start on a piece's only pass."""
        if BackwardPasses._was_needed and self.tangents == 1:
            with suppress(RunsEagerly, UnsupportedError):  # It comes again if the pass is needed.
                self._started[frozenset([0])] = self._start(frozenset([0]))

    def backward(self, used: frozenset[int]) -> fx.Graph | None:
        BackwardPasses._was_needed = True
        try:
            with torch._dynamo.convert_frame.compile_lock, collector_paused():
                started = self._started.pop(used, None)
                graph, store = started or self._start(used)
                store()
                release_compiler_memory()
                return graph
        except RunsEagerly:
            return None

    def _start(self, used: frozenset[int]) -> _Started:
        return stored(self.key and (self.key, used), lambda: self.compile(used))

    def compile(
        self, used: frozenset[int], observe: Callable[[Partition], None] = lambda parts: None
    ) -> fx.Graph | None:
        if self.trace is None:
            if (trace := self.tracer.trace()).fingerprint() != self.fingerprint:
                raise RunsEagerly("PyTorch's settings have changed since the forward pass")
            self.trace = trace
        with self.tracer.context():
            return compile_backward(self.trace, used, self.settings, observe)

    def __reduce__(self) -> tuple[Any, ...]:
        everything = frozenset(range(self.tangents))
        return StoredPasses, (self.plain, {everything: self.backward(everything)})


@dataclass(frozen=True)
class StoredPasses:
    """A program that was stored cannot trace, so PyTorch runs the passes that it lacks."""

    plain: fx.GraphModule
    passes: dict[frozenset[int], fx.Graph | None]

    def backward(self, used: frozenset[int]) -> fx.Graph | None:
        return self.passes.get(used)
