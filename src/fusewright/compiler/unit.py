"""A compilation unit: a whole program, from any front end, that needs nothing outside its graph.

The commands, export, `describe` and the tuner all work on this, and know no front end.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fusewright.compiler.frozen import FrozenCompilation, compile_frozen
from fusewright.compiler.targets import compilation_of, compile_graph
from fusewright.errors import ArgumentError, FusewrightError, UnsupportedError
from fusewright.graph.control import substituted
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, estimate
from fusewright.graph.nodes import Graph, Node, constant, parameter
from fusewright.graph.primitives import Array
from fusewright.graph.printing import printable
from fusewright.graph.signature import Port, Requirement, Signature
from fusewright.graph.views import concatenate, reshape
from fusewright.reference.comparison import sizes_of
from fusewright.reference.distance import distance, tolerance_of
from fusewright.reference.samples import DEFAULT_SIZE, random_inputs
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation
from fusewright.targets.platform import Platform

LARGEST_INLINED = 64  # elements; an inlined array becomes code, a piece for each


class Original(NamedTuple):
    """The program as it runs without us. `run` takes the inputs, and gives the results."""

    name: str
    run: Callable[..., Sequence[Array]]


class Verdict(NamedTuple):
    original: str
    distance: float
    allowed: float

    @property
    def is_close(self) -> bool:
        return self.distance <= self.allowed

    def __str__(self) -> str:
        allowed = f"where {self.allowed:g} is allowed"
        return f"differs from {self.original} by {self.distance:.1e}, {allowed}"


class ArrayFunction(NamedTuple):
    """A Python function or model that takes and gives arrays. `start` gives its compiled form."""

    example: tuple[Array, ...]
    original: Original
    start: Callable[[], Callable[..., Sequence[Array]]]


class SampleSizes(NamedTuple):
    """The run-time sizes of random inputs: some by name, and the others near `others`."""

    others: int | None = None
    named: tuple[tuple[str, int], ...] = ()

    @property
    def rest(self) -> int:
        return DEFAULT_SIZE if self.others is None else self.others


TYPICAL_SIZES = SampleSizes()


@dataclass(frozen=True)
class Loaded:
    """A kernel, and the arrays that it takes after the caller's."""

    kernel: Any
    weights: tuple[Array, ...] = ()

    def __call__(self, *inputs: Array, out: Sequence[Array] | None = None) -> Sequence[Array]:
        results: Sequence[Array] = self.kernel(*inputs, *self.weights, out=out)
        return results


@dataclass(frozen=True, eq=False)
class Unit:
    """`weights` are the values of the graph's last inputs, which no caller passes.

    `example` holds inputs that the user gave. `size_names` are the user's names for symbols.
    Results are compared with the first of the `originals` that can run.
    """

    graph: Graph
    signature: Signature
    weights: tuple[Array, ...] = ()
    example: tuple[Array, ...] | None = None
    originals: tuple[Original, ...] = ()
    size_names: Mapping[Symbol, str] = field(default_factory=dict)
    platform: Platform = field(default_factory=Platform)

    @property
    def frozen(self) -> range:
        """The numbers of the inputs that are weights."""
        return range(len(self.graph.inputs) - len(self.weights), len(self.graph.inputs))

    @property
    def interface(self) -> Signature:
        """The signature without the weights."""
        return replace(self.signature, inputs=self.signature.inputs[: self.frozen.start])

    def whole(self) -> Unit:
        """Raises unless the graph is the whole program."""
        return self

    def compilation(
        self, options: Options, target: str = "cpu", platform: Platform | None = None
    ) -> Compilation:
        """On a CPU, all work on the weights alone is set apart to be done once."""
        self.whole()
        if self.weights and target == "cpu":
            frozen = tuple(self.frozen)
            return FrozenCompilation(self.graph, self.signature, options, platform, frozen)
        return compilation_of(target)(self.graph, self.signature, options, platform)

    def load(self, options: Options, target: str = "cpu") -> Loaded:
        if not self.weights or target != "cpu":
            return Loaded(compile_graph(self.graph, self.signature, options, target), self.weights)
        prepare, kernel = compile_frozen(self.graph, self.signature, options, self.frozen)
        return Loaded(kernel, (*self.weights, *prepare(*self.weights)))

    def stages(self, inputs: Callable[[], Sequence[Array]]) -> Sequence[Unit]:
        """The units that run in turn, which may depend on the inputs."""
        return [self]

    def compare(self, kernel: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> Verdict:
        """A kernel's results and writes with those of an original."""
        ours, theirs = ([array.copy() for array in inputs] for _ in range(2))
        found = [*kernel(*ours), *ours]
        allowed = max(tolerance_of(x.graph, found) for x in self.stages(lambda: inputs))
        *preferred, last = self.originals
        for name, run in preferred:
            with suppress(UnsupportedError):
                return Verdict(name, distance(found, [*run(*theirs), *theirs]), allowed)
        return Verdict(last.name, distance(found, [*last.run(*theirs), *theirs]), allowed)

    def sample(self, seed: int = 0, sizes: SampleSizes = TYPICAL_SIZES) -> list[Array]:
        """Inputs to run it on: the example, or else random ones."""
        if self.example is not None:
            return [array.copy() for array in self.example]
        graph = replace(self.graph, inputs=self.graph.inputs[: self.frozen.start])
        pinned = self.pinned(sizes)
        if sizes.others is None:  # a model's hints tell a batch from a length
            hints = {self._label(x): x.hint for x in self.signature.sources} | dict(sizes.named)
            with suppress(FusewrightError):
                hinted = self.pinned(SampleSizes(named=tuple(hints.items())))
                return random_inputs(graph, hinted, seed)
        return random_inputs(graph, pinned, seed, sizes.rest)

    def _label(self, symbol: Symbol) -> str:
        return self.size_names.get(symbol, str(symbol))

    def pinned(self, sizes: SampleSizes) -> Signature:
        """The interface, requiring the sizes that are given by name."""
        signature = self.interface
        symbols = {self._label(x): x for x in signature.sources}
        pins = []
        for name, value in sizes.named:
            if name not in symbols:
                known = ", ".join(map(printable, symbols)) or "none"
                raise ArgumentError(f"no run-time size is named {name!r}; it has {known}")
            pins += [symbols[name] - value, value - symbols[name]]
        more = (Requirement(pin, "a size was given") for pin in pins)
        return replace(signature, requirements=(*signature.requirements, *more))

    def takes(self, inputs: Sequence[Array]) -> bool:
        """Whether the arrays have types and shapes that a kernel would accept."""
        signature = self.interface
        kinds = [(port.dtype, len(port.shape)) for port in signature.inputs]
        if kinds != [(x.dtype, x.ndim) for x in inputs]:
            return False
        sizes = signature.sizes(inputs)
        margins = [*(x.size for x in signature.requirements), *(x - x.least for x in sizes)]
        shapes = [sizes_of(port.shape, sizes) for port in signature.inputs]
        is_allowed = all(margin >= 0 for margin in sizes_of(tuple(margins), sizes))
        return is_allowed and shapes == [x.shape for x in inputs]

    @property
    def has_small_weights(self) -> bool:
        return all(estimate(self.graph.inputs[k].size) <= LARGEST_INLINED for k in self.frozen)

    def inlined(self) -> Unit:
        """The same program with its weights as constants of the graph."""
        graph, new = self.graph, dict[Node, Node]()
        for k, array in zip(self.frozen, self.weights, strict=True):
            node = graph.inputs[k]
            if estimate(node.size) > LARGEST_INLINED:
                raise UnsupportedError(
                    f"it uses a fixed array of shape {array.shape}; make it an argument"
                )
            numbers = array.ravel().view(node.dtype.numpy).tolist()
            pieces = [constant(number, node.dtype, (1,)) for number in numbers]
            joined = concatenate([constant(0, node.dtype, (0,)), *pieces], 0)
            new[node] = reshape(joined, node.shape)
        substituted(graph.roots, new)
        graph = replace(graph.remapped(new), inputs=graph.inputs[: self.frozen.start])
        return replace(self, graph=graph, signature=self.interface, weights=())


@dataclass(frozen=True, eq=False)
class PiecewiseUnit(Unit):
    """A program that is not one graph, for the reason in `obstacle`, but that its front end runs.

    `start` gives a function from the inputs to the results. The graph has only the inputs.
    """

    obstacle: UnsupportedError = field(kw_only=True)
    start: Callable[[], Callable[..., Sequence[Array]]] = field(kw_only=True)

    @classmethod
    def taking(
        cls, name: str, inputs: Sequence[Port], results: Sequence[str] = (), **fields: Any
    ) -> Self:
        nodes = tuple(parameter(port.shape, DType.of(port.dtype)) for port in inputs)
        unshaped = tuple(Port(label, np.dtype(np.uint8), ()) for label in results)
        return cls(Graph(nodes, ()), Signature(name, tuple(inputs), unshaped), **fields)

    def whole(self) -> Unit:
        raise self.obstacle

    def load(self, options: Options, target: str = "cpu") -> Loaded:
        if (options, target) != (Options(), "cpu"):
            raise UnsupportedError(f"it takes no target and no attributes, as {self.obstacle}")
        run = self.start()
        return Loaded(lambda *inputs, out=None: run(*inputs))
