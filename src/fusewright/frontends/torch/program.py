"""What Dynamo gets back for a graph: a function that can also be stored."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.precompile_context import BackendCacheArtifact

from fusewright.frontends.torch.gradients.nodes import Differentiable
from fusewright.frontends.torch.linking import as_function
from fusewright.frontends.torch.pickling import dumps
from fusewright.frontends.torch.pieces import held_tensors
from fusewright.frontends.torch.sharing import Placement
from fusewright.frontends.torch.workarounds import with_eager_checkpoints


class Program(SerializableCallable):  # type: ignore[misc]
    """Runs the linked `graph`, or Dynamo's own `plain` one where that will not do.

    A graph writes its arguments last, so one that fails lacks the writes that eager had made by
    then. If it `can_repeat`, PyTorch runs it again, up to the same failure.
    """

    def __init__(
        self,
        plain: fx.GraphModule,
        graph: fx.Graph | None = None,
        placement: Placement | None = None,
        can_repeat: bool = False,
    ) -> None:
        self._plain, self._graph, self._placement = plain, graph, placement
        self._can_repeat = can_repeat
        self._eager = functools.cache(lambda: with_eager_checkpoints(plain))
        self._held = [*held_tensors(plain).values()]
        self._run = graph and as_function(graph, joins_launches=True)
        targets = {node.target for node in graph.nodes} if graph else ()
        training = self._differentiable = [x for x in targets if isinstance(x, Differentiable)]
        targets = {*targets, *(node.target for x in training for node in x.forward.nodes)}
        # Eager draws other numbers from a seed than we do, so a graph with noise stays compiled.
        self._training = [] if torch.randint in targets else training

    def __call__(self, *arguments: Any) -> Any:
        inputs = [*arguments, *self._held]
        if (
            not self._run
            or (self._placement and not self._placement.holds(inputs))
            or (self._training and self._expects_replay())
        ):
            return self._eager()(*arguments)
        try:
            if torch._C._is_any_autocast_enabled():  # The graph has its casts already.
                with torch._C._DisableAutocast():
                    return self._run(inputs)
            return self._run(inputs)
        except (RuntimeError, IndexError):
            if not self._can_repeat:
                raise
        return self._eager()(*arguments)

    def _expects_replay(self) -> bool:
        """A program that takes higher derivatives would run each forward pass twice.

        A checkpoint, which is a hook on saved tensors, must recompute just as it first computed.
        """
        return any(x.was_replayed for x in self._training) and not (
            torch._C._autograd._top_saved_tensors_default_hooks(True)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self.deserialize_compile_artifacts, (self.serialize_compile_artifacts(self),)

    @classmethod
    def serialize_compile_artifacts(cls, program: Program) -> bytes:
        parts = program._plain, program._graph, program._placement, program._can_repeat
        return dumps((parts, [(x, x.source) for x in program._differentiable]))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Program:
        parts, sources = pickle.loads(data)
        for piece, source in sources:
            piece.source = source
        return cls(*parts)


class PrecompiledProgram(BackendCacheArtifact):  # type: ignore[misc]
    """How PyTorch's precompile keeps a program: `content` holds its bytes."""

    def after_deserialization(self) -> Program:
        return Program.deserialize_compile_artifacts(self.content)


def mark_dynamic(tensors: Sequence[torch.Tensor], axes: Sequence[Sequence[int]]) -> None:
    """Tells Dynamo which sizes vary, so that a graph that takes these need not compile twice."""
    for tensor, own in zip(tensors, axes, strict=True):
        tensor._dynamo_propagated_dynamic_indices = set(own)
