"""RNN, GRU and LSTM. The inputs of all steps are multiplied at once, before the loop over time."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.errors import GraphError
from fusewright.frontends.onnx.rules.control import repeat
from fusewright.frontends.onnx.rules.elementwise import UNARY
from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, apply, cast, constant, size_value, where
from fusewright.graph.views import flip, narrow, transpose
from fusewright.operators.arithmetic import clip, widen
from fusewright.operators.indexing import in_range
from fusewright.operators.products import matmul
from fusewright.operators.shapes import (
    expand_dims,
    merge_axes,
    move_axis,
    select,
    split_axis,
    stack,
)

Activation = Callable[[Node], Node]

_ACTIVATIONS: dict[str, Callable[..., Node]] = {
    "affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: apply("tanh", x * beta) * alpha,
}
_SHARED = "Relu Tanh Sigmoid LeakyRelu ThresholdedRelu HardSigmoid Elu Softsign Softplus"
_ACTIVATIONS |= {name.lower(): UNARY[name] for name in _SHARED.split()}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Gates lie along the first axis of `weights` and `bias`."""

    weights: Node  # [gate, unit, unit]
    bias: Node
    peepholes: Node | None
    activations: Sequence[Activation]
    limit: float | None
    flag: bool  # `linear_before_reset` or `input_forget`

    def recurrence(self, hidden: Node, first: int, count: int) -> list[Node]:
        """Some of the gates' shares from the hidden state, in one product."""
        weights = merge_axes(narrow(self.weights, 0, first, count), 0)
        shares = split_axis(matmul(hidden, transpose(weights, (1, 0))), 1, [count, hidden.shape[1]])
        return [select(shares, 1, k) + select(self.bias, 0, first + k) for k in range(count)]

    def activated(self, number: int, x: Node) -> Node:
        return self.activations[number](
            x if self.limit is None else clip(x, -self.limit, self.limit)
        )

    def plain(self, inputs: Sequence[Node], hidden: Node) -> list[Node]:
        return [self.activated(0, inputs[0] + self.recurrence(hidden, 0, 1)[0])]

    def gated(self, inputs: Sequence[Node], hidden: Node) -> list[Node]:
        shares = self.recurrence(hidden, 0, 2 + self.flag)
        update, reset = (self.activated(0, inputs[k] + shares[k]) for k in (0, 1))
        share = reset * shares[2] if self.flag else self.recurrence(reset * hidden, 2, 1)[0]
        return [(1 - update) * self.activated(1, inputs[2] + share) + update * hidden]

    def long_short(self, inputs: Sequence[Node], hidden: Node, cell: Node) -> list[Node]:
        sums = [a + b for a, b in zip(inputs, self.recurrence(hidden, 0, 4), strict=True)]

        def gate(k: int, seen: Node) -> Node:
            peeped = sums[k] + select(self.peepholes, 0, k) * seen if self.peepholes else sums[k]
            return self.activated(0, peeped)

        taken = gate(0, cell)
        cell = (1 - taken if self.flag else gate(2, cell)) * cell + taken * self.activated(
            1, sums[3]
        )
        return [gate(1, cell) * self.activations[2](cell), cell]


@dataclass(frozen=True)
class _Kind:
    step: Callable[..., list[Node]]
    gates: int
    states: int
    activations: tuple[str, ...]


def _activations(names: Sequence[str], **values: Sequence[float]) -> list[Activation]:
    """Each function takes the next alpha and beta, if it has any use for them."""
    left, chosen = {key: list(numbers) for key, numbers in values.items()}, list[Activation]()
    for name in names:
        function = _ACTIVATIONS[name.lower()]
        keys = left.keys() & inspect.signature(function).parameters
        chosen.append(functools.partial(function, **{k: left[k].pop(0) for k in keys if left[k]}))
    return chosen


def _layer(
    kind: _Kind,
    site: Site,
    x: Node,
    weights: Node,
    recurrent: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    *rest: Node | None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **settings: Any,
) -> list[Node]:
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    conform, units, dtype = site.sizes.conform, recurrent.shape[-1], x.dtype
    x = conform(widen(move_axis(x, 1, 0) if layout else x), [None, None, weights.shape[-1]])
    batch, each = x.shape[1], len(kind.activations)
    names = activations or kind.activations * len(ways)
    functions = _activations(names, alpha=activation_alpha, beta=activation_beta)
    if len(functions) < each * len(ways):
        raise GraphError(f"it needs {each} activations for each direction")

    def by_gate(values: Node | None, gates: int, *last: Size) -> Node:
        shape = [len(ways), gates * units, *last]
        given = widen(conform(values, shape)) if values else constant(0, x.dtype, shape)
        return split_axis(given, 1, [gates, units])

    weights, recurrent = (
        by_gate(weights, kind.gates, x.shape[2]),
        by_gate(recurrent, kind.gates, units),
    )
    bias, (*starts, peepholes) = by_gate(bias, 2 * kind.gates), (*rest, None, None, None)[:3]
    shape = [len(ways), batch, units]
    initial = [
        widen(conform(move_axis(y, 1, 0) if layout else y, shape))
        if y
        else constant(0, x.dtype, shape)
        for y in starts[: kind.states]
    ]
    if lengths:
        given, lengths = lengths, expand_dims(cast(conform(lengths, [batch]), DType.int64), 1)
        site.trace.refuse(~in_range(given, x.shape[0] + 1), lengths, "a length is out of range")
    results = []
    for k, is_reversed in enumerate(ways):
        biases = [narrow(select(bias, 0, k), 0, n * kind.gates, kind.gates) for n in (0, 1)]
        projected = matmul(x, transpose(merge_axes(select(weights, 0, k), 0), (1, 0)))
        cell = _Cell(
            select(recurrent, 0, k),
            biases[1],
            peepholes and select(by_gate(peepholes, 3), 0, k),
            functions[k * each : (k + 1) * each],
            settings.get("clip"),
            bool(settings.get("linear_before_reset") or settings.get("input_forget")),
        )
        inputs = split_axis(projected + merge_axes(biases[0], 0), 2, [kind.gates, units])
        first = [select(y, 0, k) for y in initial]
        results.append(_over_time(site, kind, cell, inputs, first, lengths, is_reversed))
    *states, sequence = zip(*results, strict=True)
    outputs = [stack(sequence, 1), *(stack(parts, 0) for parts in states)]
    return [cast(move_axis(y, -2, 0) if layout else y, dtype) for y in outputs]


def _over_time(
    site: Site,
    kind: _Kind,
    cell: _Cell,
    inputs: Node,
    initial: Sequence[Node],
    lengths: Node | None,
    is_reversed: bool,
) -> list[Node]:
    """The last states, and the hidden one of each step. Past its length, a row gives zeros."""
    steps = inputs.shape[0]

    def step(number: Size, states: Sequence[Any]) -> list[Any]:
        time = steps - 1 - number if is_reversed else number
        now = constant(0, inputs.dtype, inputs.shape[1:]) if steps == 0 else select(inputs, 0, time)
        new = kind.step(cell, [select(now, 1, k) for k in range(kind.gates)], *states)
        if lengths is None:
            return [*new, new[0]]
        is_live = size_value(time) < lengths
        kept = (where(is_live, a, b) for a, b in zip(new, states, strict=True))
        return [*kept, where(is_live, new[0], 0)]

    outside = filter(None, [inputs, cell.weights, cell.bias, cell.peepholes, lengths])
    *states, sequence = repeat(site, steps, initial, step, list(outside))
    states = [where(lengths > 0, y, 0) if lengths else y for y in states]
    return [*states, flip(sequence, 0) if is_reversed else sequence]


rule("RNN", since=7)(functools.partial(_layer, _Kind(_Cell.plain, 1, 1, ("Tanh",))))
rule("GRU", since=7)(functools.partial(_layer, _Kind(_Cell.gated, 3, 1, ("Sigmoid", "Tanh"))))
rule("LSTM", since=7)(
    functools.partial(_layer, _Kind(_Cell.long_short, 4, 2, ("Sigmoid", "Tanh", "Tanh")))
)
