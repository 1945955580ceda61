"""Joins a compiled piece to autograd's graph.

Inputs and saved tensors are grouped by the outputs whose gradients reach them, and each group has a
node. So a backward pass visits, frees and checks what eager's would. If there are several outputs,
each has a node too, which collects its tangent: the first group to run computes for all.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import fx
from torch._dynamo import compiled_autograd

from fusewright.frontends.torch.gradients.replay import Record, Replay
from fusewright.frontends.torch.linking import Boxed, as_function
from fusewright.frontends.torch.rules.registry import BadValueError
from fusewright.frontends.torch.sharing import has_storage
from fusewright.frontends.torch.workarounds import with_eager_checkpoints
from fusewright.system.forks import cached_property

_MOST_BACKWARD_PASSES = 8  # Each set of used outputs has its own. Further sets run in PyTorch.


@dataclass(frozen=True)
class Group:
    """The inputs and the saved tensors that exactly these tangents reach, all by number."""

    outputs: frozenset[int]
    inputs: Sequence[int]
    saved: Sequence[int]


@dataclass(frozen=True)
class Plan:
    """For each tangent, `places` has where its result stands, and `stays_view` whether that shares
    memory that autograd must know of. The backward pass ends its arguments with `tokens` Nones."""

    groups: Sequence[Group]
    places: Sequence[int]
    stays_view: Sequence[bool]
    tokens: int
    replay: Replay

    @property
    def is_one_node(self) -> bool:
        return len(self.places) == 1


class Source(Protocol):
    """Where a piece's backward passes come from."""

    @property
    def plain(self) -> fx.GraphModule: ...

    def backward(self, used: frozenset[int]) -> fx.Graph | None: ...


class Differentiable:
    """The target of a node that takes a piece's inputs, and gives its results with their history.

    `forward` gives those results, the values to save, and what its random operators drew. The
    `source` is set when the piece is linked.
    """

    __name__ = "differentiable"

    source: Source

    def __init__(self, forward: fx.Graph, plan: Plan) -> None:
        self.forward, self.plan = forward, plan
        self.was_replayed = False
        self._backward: dict[frozenset[int], Boxed | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Differentiable, (self.forward, self.plan)

    @cached_property
    def _run(self) -> Boxed:
        return as_function(self.forward)

    def __call__(self, *arguments: Any) -> list[Any]:
        plan, was_enabled = self.plan, torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(True)
            record = plan.replay.record(arguments)
            torch._C._set_grad_enabled(False)
            results, saved, draws = self._run(list(arguments))
            torch._C._set_grad_enabled(True)
            results = list(results)
            pairs = zip(plan.places, plan.stays_view, strict=True)
            outputs = [results[k] if stays else results[k].detach() for k, stays in pairs]
            call = _Call(self, list(saved), record._replace(draws=draws))
            for k, output in zip(plan.places, call.join(arguments, outputs), strict=True):
                results[k] = output
            return results
        finally:
            torch._C._set_grad_enabled(was_enabled)

    def backward_for(self, used: frozenset[int]) -> Boxed | None:
        if used not in self._backward and len(self._backward) < _MOST_BACKWARD_PASSES:
            graph = self.source.backward(used)
            self._backward[used] = graph and as_function(graph)
        return self._backward.get(used)


@dataclass
class _Pass:
    """One backward pass through a call. `gradients` were computed from the tangents in `used`."""

    tangents: dict[int, torch.Tensor] = field(default_factory=dict)
    used: frozenset[int] = frozenset()
    gradients: dict[int, torch.Tensor | None] = field(default_factory=dict)


class _Call:
    def __init__(self, function: Differentiable, saved: list[Any], record: Record) -> None:
        self.function, self.plan = function, function.plan
        self.saved = saved  # Those that a node takes are then None here.
        self.record: Record | None = record
        self.contexts: dict[int, Callable[[], Any]] = {}  # Weak, since each context holds this.
        self.passes: dict[int, _Pass] = {}

    def join(self, arguments: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Any:
        groups = self.plan.groups
        if self.plan.is_one_node:
            return self._node(0, arguments, outputs)
        ends = [self._node(k, arguments, [torch.empty(0)])[0] for k in range(len(groups))]
        return [
            _OutputNode.apply(
                (self, k, x), *(end for end, g in zip(ends, groups, strict=True) if k in g.outputs)
            )
            for k, x in enumerate(outputs)
        ]

    def _node(self, number: int, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
        group, saved = self.plan.groups[number], []
        for k in group.saved:
            x, self.saved[k] = self.saved[k], None
            saved.append(x.detach() if x._is_view() else x)
        # Autograd records a node only if some input of it needs a gradient.
        inputs = [arguments[k] for k in group.inputs] or [torch.empty(0, requires_grad=True)]
        return _GroupNode.apply((self, number, saved, outputs), *inputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def collect(self, number: int, tangent: torch.Tensor) -> None:
        if compiled_autograd.in_compiled_autograd_region and self.current_pass().used:
            self.passes.clear()  # Its passes have no numbers, so a new tangent starts the next.
        self.current_pass().tangents[number] = tangent

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def current_pass(self) -> _Pass:
        task = torch._C._current_graph_task_id()
        if task not in self.passes:
            self.passes[task] = _Pass()
            if not compiled_autograd.in_compiled_autograd_region:
                engine = torch.autograd.Variable._execution_engine
                engine.queue_callback(lambda: self.passes.pop(task))
        return self.passes[task]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def gradients(self, number: int, state: _Pass) -> list[torch.Tensor | None]:
        group = self.plan.groups[number]
        if not group.outputs.intersection(state.tangents) <= state.used:
            state.used = frozenset(state.tangents)
            state.gradients = self._computed(state.tangents)
        return [state.gradients.pop(k, None) for k in group.inputs] or [None]

    def _computed(self, tangents: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor | None]:
        function, used = self.function, frozenset(tangents)
        groups = {k: x for k, x in enumerate(self.plan.groups) if not x.outputs.isdisjoint(used)}
        record = self.record
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self.record = None
        is_ordinary = not torch.is_grad_enabled() and all(map(has_storage, tangents.values()))
        # Compiled autograd has taken the saved tensors away from their nodes.
        is_ordinary &= not compiled_autograd.in_compiled_autograd_region
        if not (run := is_ordinary and function.backward_for(used)):
            function.was_replayed = True
            numbers = [k for group in groups.values() for k in group.inputs]
            plain = with_eager_checkpoints(function.source.plain, recomputes=False)
            return self.plan.replay.gradients(plain, record, tangents, numbers)
        del record
        arguments = [*self.saved, *map(tangents.get, range(len(self.plan.places)))]
        arguments += [None] * self.plan.tokens
        for number, group in groups.items():
            _unpack(self.contexts[number](), group.saved, arguments)
        with torch._C._DisableAutocast():
            return dict(run(arguments))


def _unpack(context: Any, places: Sequence[int], arguments: list[Any]) -> None:
    """Unless the graph is retained, the arguments are then the only hold on the saved tensors."""
    tensors = context.saved_tensors
    if len(tensors) != len(places):
        raise BadValueError(
            "Trying to backward through the graph a second time: specify retain_graph=True"
        )
    for k, tensor in zip(places, tensors, strict=True):
        arguments[k] = tensor
    context.maybe_clear_saved_tensors()


class _GroupNode(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *inputs: torch.Tensor) -> tuple[Any, ...]:
        ctx.call, ctx.number, saved, outputs = parts
        ctx.call.contexts[ctx.number] = weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if ctx.call.plan.is_one_node:
            state = _Pass({k: x for k, x in enumerate(tangents) if x is not None})
        else:
            state = ctx.call.current_pass()
        return None, *ctx.call.gradients(ctx.number, state)


class _OutputNode(torch.autograd.Function):  # type: ignore[misc]
    """Its inputs are empty tensors that lead to the groups."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *ends: torch.Tensor) -> Any:
        ctx.call, ctx.number, output = parts
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, tangent: torch.Tensor | None) -> tuple[None, ...]:
        if tangent is not None:
            ctx.call.collect(ctx.number, tangent)
        return (None,) * len(ctx.needs_input_grad)
