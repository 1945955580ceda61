"""Takes gradients by running a piece again in PyTorch, where the compiled pass will not do.

That is so for gradients that are themselves differentiated, and for batched or sparse ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.frontends.torch.modes import Modes
from fusewright.frontends.torch.rules.registry import BadValueError

aten = torch.ops.aten
_FAILURE = "the compiled forward pass cannot be run again for a higher derivative"


class Result(NamedTuple):
    """An output, the tensor of which an output is a view, or an input as it is left."""

    kind: Literal["output", "base", "input"]
    number: int


class Record(NamedTuple):
    """What one call leaves for a replay. `versions` pairs each input with its count of writes."""

    inputs: list[Any]
    versions: list[tuple[torch.Tensor, int]]
    draws: Sequence[torch.Tensor]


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
            versions.append((x, x._version))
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
            raise BadValueError(f"{_FAILURE}: an earlier backward pass did not retain the graph")
        if any(x._version != version for x, version in record.versions):
            raise BadValueError(f"{_FAILURE}: an input has been modified by an inplace operation")
        is_recorded, inputs = torch.is_grad_enabled(), list(record.inputs)
        with self.modes.restored():
            with torch.enable_grad():
                # Gradients stop at these, so hooks on the caller's tensors do not fire twice.
                ends = {k: _Alias.apply(inputs[k]) for k in numbers}
                inputs = [ends.get(k, x) for k, x in enumerate(inputs)]
                inputs = [x.clone() if k in self.written else x for k, x in enumerate(inputs)]
            states = _random_states()
            with _Redraws(self.draws, record.draws):
                outputs = plain(*inputs)
        if not all(map(torch.equal, states, _random_states())):
            raise BadValueError(f"{_FAILURE}: some of its random numbers were not kept")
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


def kind_of_draw(target: Any) -> str | None:
    """The same for a random operator and for its in-place form. A dropout draws its mask."""
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return None
    name = str(target.overloadpacket.__name__).strip("_").removesuffix("_functional")
    if "attention" in name or "rnn" in name:  # These draw only for a dropout of their own.
        return None
    return "bernoulli" if name == "native_dropout" else name.removesuffix("_like")


def _random_states() -> list[torch.Tensor]:
    on_devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ()
    return [torch.get_rng_state(), *on_devices]


class _Redraws(TorchDispatchMode):  # type: ignore[misc]
    """Gives each random operator the numbers that it drew in the compiled pass."""

    supports_higher_order_operators = True

    def __init__(self, kinds: Sequence[str], draws: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._draws = iter(zip(kinds, draws, strict=True))

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (kind := kind_of_draw(operator)):
            return operator(*args, **kwargs or {})
        drawn_kind, drawn = next(self._draws, ("", torch.empty(0)))
        is_in_place = operator._schema.is_mutable
        is_dropout = operator is aten.native_dropout.default
        if drawn_kind != kind or ((is_in_place or is_dropout) and drawn.shape != args[0].shape):
            raise BadValueError(f"{_FAILURE}: the numbers that {operator} drew were not kept")
        if is_dropout:
            x, p = args[:2]
            return x * drawn * (1 / (1 - p) if p < 1 else 0), drawn
        return args[0].copy_(drawn) if is_in_place else drawn.clone()
