"""The work that a trace has put off, and the one kernel that catches up with it."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusewright.compiler import compile_graph
from fusewright.compiler.frozen import compile_frozen
from fusewright.errors import UnsupportedError
from fusewright.forks import cached_property
from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.history import History
from fusewright.frontends.numpy.script import Script
from fusewright.frontends.numpy.sizes import Sizes
from fusewright.frontends.numpy.storage import Borrowed, Storage
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Index, Shape, coordinates, total
from fusewright.graph.interpret import interpret
from fusewright.graph.nodes import Graph, Input, Node, parameter, topological, view
from fusewright.graph.primitives import Array
from fusewright.graph.printing import format_graph
from fusewright.graph.signature import Failure, Port, Signature
from fusewright.options import Options

_LOADED_KERNELS = 256
_loaded: OrderedDict[str, Any] = OrderedDict()  # each use is one call, and so needs no lock


class CheckFailed(Exception):
    """NumPy would have raised an error. The kernel has written nothing."""


class NothingToCompile(UnsupportedError):
    """An empty array, or a view at a computed index. NumPy makes it, and that is no fallback."""


class Feed(NamedTuple):
    """What goes into an input: part of a storage, a replay's own expression, or a constant."""

    value: Any
    storage: Borrowed | None = None
    source: str | None = None
    is_frozen: bool = False  # a constant that is worth packing and folding once

    @property
    def is_constant(self) -> bool:
        return self.storage is None and self.source is None


@dataclass(frozen=True)
class Launch:
    """The kernel fills `filled`, then makes the arrays to be copied into `copied`."""

    key: str  # says all that the kernel does
    graph: Graph
    feeds: list[Feed]
    filled: list[Storage]
    copied: list[Borrowed]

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
        results = kernel(*(feed.value for feed in self.feeds), *prepared)
        for storage, result in zip(self.filled, results, strict=False):
            storage.array = result
        for borrowed, result in zip(self.copied, results[len(self.filled) :], strict=True):
            borrowed.memory[...] = result


class Segment:
    def __init__(self, history: History) -> None:
        self.sizes = Sizes(history)
        self.borrowed: list[Borrowed] = []
        self.checks: list[Node] = []
        self.origins: dict[Node, str] = {}
        self.operations = 0
        self.elements = 0  # that those operations make
        self._feeds: dict[Input, Feed] = {}
        self._uses: Counter[Hashable] = Counter()

    def site(self, instruction: Hashable) -> Hashable:
        """A name for the next number that an instruction uses, as the next call will name it."""
        self._uses[instruction] += 1
        return instruction, self._uses[instruction]

    def feed(self, feed: Feed, shape: Shape = ()) -> Input:
        node = parameter(shape, DType.of(np.result_type(feed.value)))
        self._feeds[node] = feed
        return node

    def borrow(self, array: Array, site: Hashable) -> Borrowed:
        """A storage over the array's own memory, whatever its strides."""
        dtype = element_type(array)
        order = layout.memory_order(array.shape, array.strides)
        shape = tuple(self.sizes.dimension(array.shape[axis], (site, axis)) for axis in order)
        storage = Borrowed(parameter(shape, dtype), array, order)
        if storage.port is not None:
            self._feeds[storage.port] = Feed(storage.memory, storage)
        else:
            storage.initial = storage.node = self._with_gaps(storage, site)
        self.borrowed.append(storage)
        return storage

    def _with_gaps(self, storage: Borrowed, site: Hashable) -> Node:
        memory, shape, sizes = storage.memory, storage.anchor.shape, self.sizes
        whole = layout.span(memory)
        length = sizes.dimension(whole.size, (site, "span"))
        offsets: list[Index] = []
        for axis, (i, size) in enumerate(zip(coordinates(shape), shape, strict=True)):
            step = memory.strides[axis] // memory.itemsize
            if sizes.pin(size) > 1:
                distance = sizes.lift(abs(step), (site, "stride", axis), shape)
                offsets.append((i if step > 0 else size - 1 - i) * distance)
        return view(self.feed(Feed(whole, storage), (length,)), shape, [total(offsets)])

    def launch(self, filled: Sequence[Storage], keeps_arguments: bool = False) -> Launch:
        """With `keeps_arguments`, the kernel also takes, and so checks, those it does not read."""
        written = [storage for storage in self.borrowed if storage.is_written]
        copied = [storage for storage in written if storage.port is None]
        outputs = tuple(storage.node for storage in (*filled, *copied))
        updates = tuple((s.port, s.node) for s in written if s.port is not None)
        graph = Graph((), outputs, updates, tuple(self.checks), self.origins)
        kept = self.borrowed if keeps_arguments else written
        return self._launch(graph, [s for s in kept if s.source or s.is_written], filled, copied)

    def is_true(self, condition: Node) -> bool:
        """Works out a bool scalar at once, and leaves all else pending."""
        answer = Storage(condition)
        self._launch(Graph((), (condition,)), [], [answer], []).run()
        return bool(answer.array)

    def without_data(self, node: Node) -> Array | None:
        """The node's value, if it follows from constants alone."""
        inputs = tuple(x for x in topological([node]) if isinstance(x, Input))
        if not all(self._feeds[x].is_constant for x in inputs):
            return None
        self.sizes.pin_all()
        values, sizes = [np.asarray(self._feeds[x].value) for x in inputs], self.sizes.values
        return interpret(Graph(inputs, (node,)), values, sizes).outputs[0]  # type: ignore[arg-type]

    def _launch(
        self, graph: Graph, kept: list[Borrowed], filled: Sequence[Storage], copied: list[Borrowed]
    ) -> Launch:
        used = set(graph.nodes())
        feeds = {x: feed for x, feed in self._feeds.items() if x in used or feed.storage in kept}
        carried = {size for x in feeds for size in x.shape}
        for symbol, value in self.sizes.values.items():
            if symbol not in carried:  # an array without elements brings the kernel this size
                feeds[parameter((symbol, 0), DType.bool)] = Feed(np.empty((value, 0), bool))
        graph = Graph(tuple(feeds), graph.outputs, graph.updates, graph.checks, graph.origins)
        return Launch(format_graph(graph), graph, list(feeds.values()), list(filled), copied)


def _is_misaligned(value: Any) -> bool:
    """As are arrays that lie in a message from the network."""
    return type(value) is np.ndarray and value.flags.c_contiguous and not value.flags.aligned


def _aligned(value: Any) -> Any:
    return value.copy() if _is_misaligned(value) else value


def element_type(array: Array) -> DType:
    """Refuses an array that no kernel can read as it lies."""
    dtype = DType.of(array.dtype)
    if not array.size:
        raise NothingToCompile
    if any(step % array.itemsize for step in array.strides):
        raise UnsupportedError("the array's strides are no whole elements")
    return dtype
