"""Translates a model for some feeds, and cuts the result into one graph for each native call."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx.dimensions import Dimensions
from fusewright.frontends.onnx.files import ModelError, Weight
from fusewright.frontends.onnx.interface import Interface
from fusewright.frontends.onnx.plan import Probe
from fusewright.frontends.onnx.reader import Model
from fusewright.frontends.onnx.sizes import NeedsFeeds
from fusewright.frontends.onnx.trace import Check, Trace
from fusewright.frontends.onnx.translation import Translator
from fusewright.frontends.onnx.values import type_of, typed, values_of
from fusewright.graph.control import map_bodies, substituted
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, Symbol
from fusewright.graph.layout import Order, carry_layouts
from fusewright.graph.nodes import (
    Compound,
    Graph,
    Input,
    Node,
    Result,
    View,
    parameter,
    topological,
)
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port, Requirement, Signature
from fusewright.operators.quantisation import without_round_trips

_MOST_PASSES = 3


@dataclass(frozen=True)
class Piece:
    """The graph of a `Stage`. Its inputs are the `arguments`, and then the `weights`."""

    graph: Graph
    signature: Signature
    arguments: tuple[int, ...]
    weights: tuple[Weight, ...]
    probe: Probe | None


@dataclass(frozen=True)
class Translation:
    feeds: tuple[str, ...]
    pieces: tuple[Piece, ...]
    outputs: tuple[int, ...]  # see `Plan`
    size_names: Mapping[Symbol, str]


def translate(
    model: Model,
    interface: Interface,
    named_sizes: Mapping[str, int],
    feeds: Mapping[str, Array] | None = None,
    observed: Mapping[str, Array] | None = None,
) -> Translation:
    """Without feeds it may raise `NeedsFeeds`. A pass may show how to improve the next."""
    ports = [*interface.inputs, *(x for x in interface.overridable if x.name in (feeds or ()))]
    dimensions = Dimensions(named_sizes, feeds)
    for _ in range(_MOST_PASSES):
        trace = Trace(model.files, feeds is None, observed or {})
        inputs = dimensions.inputs(ports, trace.sizes)
        trace.feeds.update(zip(inputs, (feeds or {}).values(), strict=False))
        given = {port.name: typed(x, port.dtype) for port, x in zip(ports, inputs, strict=True)}
        try:
            results = Translator(model, trace).main(given)
        except GraphError as error:
            if feeds is None and trace.sizes.examples:
                raise NeedsFeeds(error) from None  # the guessed sizes may be at fault
            raise
        if not dimensions.learn(trace.sizes.equalities, trace.origins):
            break
    outputs = []
    for port, result in zip(interface.outputs, results, strict=True):
        if result is None or isinstance(result, tuple):
            raise UnsupportedError(f"the output {port.name!r} is no tensor")
        if type_of(result) != port.dtype:
            raise ModelError(f"the output {port.name!r} is {type_of(result)}, not {port.dtype}")
        outputs.append(values_of(result))
    cutter = _Cutter(trace, dict(zip(inputs, (port.name for port in ports), strict=True)))
    pieces, places = cutter.cut(outputs, [port.name for port in interface.outputs])
    return Translation(tuple(port.name for port in ports), pieces, places, dimensions.names)


class _Cutter:
    """A node is computed in the first stage that needs it, and passed on to later ones."""

    def __init__(self, trace: Trace, feeds: Mapping[Input, str]) -> None:
        self._trace, self._names = trace, feeds
        self._slots: dict[Node, int] = {x: k for k, x in enumerate(feeds)}
        self._always: list[Node] = list(feeds)  # the arguments that give the symbols their values
        self._count = len(feeds)

    def cut(
        self, outputs: Sequence[Node], names: Sequence[str]
    ) -> tuple[tuple[Piece, ...], tuple[int, ...]]:
        trace, readings = self._trace, self._trace.readings
        ends = [reading.node for reading in readings]
        live = set(topological([*ends, *outputs]))
        checks = {k: x for k, x in enumerate(trace.checks) if x.subject in live}
        failed = tuple(check.is_failed for check in checks.values())
        whole = _laid_out(Graph((), (*ends, *outputs), (), failed, trace.origins), trace.orders)
        whole = whole.with_all_origins()
        pairs = zip(checks.items(), whole.checks, strict=True)
        checks = {k: replace(check, is_failed=node) for (k, check), node in pairs}
        roots = [[x] for x in whole.outputs[: len(ends)]] + [list(whole.outputs[len(ends) :])]
        bounds = [0, *(reading.checks for reading in readings), len(trace.checks)]
        own = [
            [checks[k] for k in range(*span) if k in checks] for span in itertools.pairwise(bounds)
        ]
        passed = self._passed(
            [[*x, *(c.is_failed for c in y)] for x, y in zip(roots, own, strict=True)]
        )
        guards, pieces, checked = list(trace.sizes.guards), [], 0
        for k, reading in enumerate([*readings, None]):
            first, until = self._count, reading.guards if reading else len(guards)
            piece = self._piece([*roots[k], *passed[k]], own[k], guards[checked:until], whole)
            self._slots.update((x, first + n) for n, x in enumerate([*roots[k], *passed[k]]) if n)
            self._count, checked = first + len(piece.graph.outputs), until
            for symbol in reading.symbols if reading else ():
                self._always.append(parameter((0, symbol), DType.uint8))
                self._slots[self._always[-1]] = self._count
                self._count += 1
            pieces.append(replace(piece, probe=reading.probe if reading else None))
        last = pieces[-1].signature
        results = tuple(replace(x, name=n) for x, n in zip(last.results, names, strict=True))
        pieces[-1] = replace(pieces[-1], signature=replace(last, results=results))
        return tuple(pieces), tuple(range(first, first + len(names)))

    def _passed(self, roots: Sequence[Sequence[Node]]) -> list[list[Node]]:
        """What each stage leaves for later ones. Views, and what depends on no feed, are redone."""
        stage_of: dict[Node, int] = {}
        results = defaultdict(list)
        for node in topological([root for own in roots for root in own]):
            if isinstance(node, Result):
                results[node.operands[0]].append(node)
        passed: list[dict[Node, None]] = [{} for _ in roots]
        for k, own in enumerate(roots):
            varying: set[Node] = set()
            for node in topological(own, stop=stage_of):
                if node in stage_of:
                    passed[stage_of[node]][node] = None
                is_fed = node in stage_of or node in self._names or isinstance(node, Compound)
                if is_fed or not varying.isdisjoint(node.operands):
                    varying.add(node)
                varying.update(results.get(node, ()))
            for node in varying:
                if not isinstance(node, View | Input | Compound):
                    stage_of.setdefault(node, k)
        return [list(nodes) for nodes in passed]

    def _piece(
        self, outputs: list[Node], checks: list[Check], guards: list[Size], whole: Graph
    ) -> Piece:
        failed = [check.is_failed for check in checks]
        nodes = topological([*outputs, *failed], stop=self._slots)
        arguments = list(dict.fromkeys([*self._always, *(x for x in nodes if x in self._slots)]))
        weights = [x for x in nodes if isinstance(x, Input) and x in self._trace.weights]
        inputs = [x if isinstance(x, Input) else parameter(x.shape, x.dtype) for x in arguments]
        new: dict[Node, Node] = dict(zip(arguments, inputs, strict=True))
        graph = Graph(
            (*inputs, *weights),
            tuple(substituted(outputs, new)),
            checks=tuple(substituted(failed, new)),
            origins={new[x]: whole.origins[x] for x in nodes if x in whole.origins},
        )
        signature = Signature(
            "model",
            tuple(_port(self._names.get(x, f"input{k}"), x) for k, x in enumerate(graph.inputs)),
            tuple(_port(f"output{k}", x) for k, x in enumerate(graph.outputs)),
            requirements=tuple(Requirement(x, f"the model needs {x} >= 0") for x in guards),
            failures=tuple(check.failure for check in checks),
        )
        slots = tuple(self._slots[x] for x in arguments)
        return Piece(graph, signature, slots, tuple(self._trace.weights[x] for x in weights), None)


def _laid_out(graph: Graph, orders: Mapping[Node, Order]) -> Graph:
    return without_round_trips(map_bodies(carry_layouts(graph, orders), lambda x: _laid_out(x, {})))


def _port(name: str, x: Node) -> Port:
    return Port(name, x.dtype.numpy, x.shape)
