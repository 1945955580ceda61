"""Takes gradients by running a piece again in PyTorch, where the compiled pass will not do.

That is so for gradients that are themselves differentiated, and for batched or sparse ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from fusewright.frontends.torch.gradients.draws import NO_REPLAY, redrawn
from fusewright.frontends.torch.modes import Modes
from fusewright.frontends.torch.rules.registry import BadValueError
from fusewright.frontends.torch.sharing import sample_of


class Result(NamedTuple):
    """An output, the tensor of which an output is a view, or an input as it is left."""

    kind: Literal["output", "base", "input"]
    number: int


class Record(NamedTuple):
    """What a call leaves for a replay. `versions` has each input's count of writes and sample."""

    inputs: list[Any]
    versions: list[tuple[torch.Tensor, int, bytes]]
    draws: Sequence[torch.Tensor | None]


@dataclass(frozen=True)
class Replay:
    """`results` go with the tangents, and `draws` are the kinds of the random operators."""

    modes: Modes
    results: Sequence[Result]
    written: Set[int]
    draws: Sequence[str]

    def record(self, arguments: Sequence[Any]) -> Record:
        """Call it before the forward pass, with gradients enabled."""
        inputs, versions = list(arguments), []
        for k, x in enumerate(arguments):
            if not isinstance(x, torch.Tensor) or x.is_inference():
                continue
            if k in self.written:
                inputs[k] = x.clone()
                continue
            if not x.is_leaf and x.layout is torch.strided:
                # Holding x itself would make a cycle if a result were later added into it.
                inputs[k], x = _Alias.apply(x), x.detach()
            versions.append((x, x._version, sample_of(x)))
        return Record(inputs, versions, ())

    def gradients(
        self,
        plain: Callable[..., Any],
        record: Record | None,
        tangents: Mapping[int, torch.Tensor],
        numbers: Sequence[int],
    ) -> dict[int, torch.Tensor | None]:
        """Of the inputs with those `numbers`."""
        if record is None:
            raise BadValueError(f"{NO_REPLAY}: an earlier backward pass did not retain the graph")
        if any([x._version, sample_of(x)] != known for x, *known in record.versions):
            raise BadValueError(f"{NO_REPLAY}: an input has been modified by an inplace operation")
        is_recorded, inputs = torch.is_grad_enabled(), list(record.inputs)
        with self.modes.restored():
            with torch.enable_grad():
                # Gradients stop at these, so hooks on the caller's tensors do not fire twice.
                ends = {k: _Alias.apply(inputs[k]) for k in numbers}
                inputs = [ends.get(k, x) for k, x in enumerate(inputs)]
                inputs = [x.clone() if k in self.written else x for k, x in enumerate(inputs)]
            with redrawn(self.draws, record.draws):
                outputs = plain(*inputs)
        results = {k: self._found(self.results[k], inputs, outputs) for k in tangents}
        used = [k for k, x in results.items() if x.requires_grad]
        gradients = used and torch.autograd.grad(
            [results[k] for k in used],
            [*ends.values()],
            [tangents[k] for k in used],
            create_graph=is_recorded,
            allow_unused=True,
        )
        return dict(zip(ends, gradients, strict=False))

    @staticmethod
    def _found(result: Result, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        x = (inputs if result.kind == "input" else outputs)[result.number]
        return x._base if result.kind == "base" and x._is_view() else x


class _Alias(torch.autograd.Function):  # type: ignore[misc]
    """The same elements and gradient. Unlike a view, it holds no reference to the tensor."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient
