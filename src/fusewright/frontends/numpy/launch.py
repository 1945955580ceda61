"""A region's finished graph, and the lines of a plan that call its kernel."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.compiler import compile_graph
from fusewright.compiler.frozen import compile_frozen
from fusewright.compiler.repository import tilings
from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.inputs import Feed
from fusewright.frontends.numpy.rollback import CheckFailed, Rollback
from fusewright.frontends.numpy.trace import Trace
from fusewright.graph.control import (
    Block,
    is_body_check,
    nested_in,
    versions,
    with_sizes,
)
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Constant, Graph, Input, Node, Result, parameter, topological
from fusewright.graph.primitives import Array
from fusewright.graph.printing import format_graph
from fusewright.graph.signature import Failure, Port, Signature
from fusewright.graph.views import without_reshape
from fusewright.targets.options import Options

_LOADED_KERNELS = 256
_loaded: OrderedDict[str, Any] = OrderedDict()  # each use is one call, and so needs no lock


class Launch:
    """The kernel gives `outputs`, and then what is to be copied into memory with gaps."""

    def __init__(self, trace: Trace, outputs: Sequence[Node]) -> None:
        self._trace, root = trace, trace.root
        written = [storage for storage in trace.inputs.borrowed if storage.is_written]
        self._copied = [storage for storage in written if storage.port is None]
        self._updated = [storage for storage in written if storage.port is not None]
        # Marks that are one constant say that all of an array is written.
        marks = (without_reshape(root.read(storage.marks)) for storage in self._copied)
        self._marked = [
            x for x, own in zip(self._copied, marks, strict=True) if not isinstance(own, Constant)
        ]
        returned = [*self._copied, *(storage.marks for storage in self._marked)]
        values = [root.read(storage) for storage in (*returned, *self._updated)]
        block = root.close([*outputs, *values], trace.origins)
        count = len(outputs) + len(returned)
        ports: list[Any] = [storage.port for storage in self._updated]
        updates = tuple(zip(ports, block.results[count:], strict=True))
        checks = _after_loops(block.checks, updates)
        graph = Graph((), tuple(block.results[:count]), updates, checks)
        # The kernel also takes, and so checks, the arrays of which only the shape matters.
        used = set(graph.nodes())
        feeds = {x: feed for x, feed in trace.inputs.feeds.items() if x in used or feed.storage}
        carried = {size for x in feeds for size in x.shape}
        for symbol, value in trace.sizes.values.items():
            if symbol not in carried:  # an array without elements brings the kernel this size
                source = trace.wrapper.call(np.empty, f"({trace.sizes.spell(symbol)}, 0)", "bool")
                feeds[parameter((symbol, 0), DType.bool)] = Feed(np.empty((value, 0), bool), source)
        self.graph = Graph(tuple(feeds), graph.outputs, graph.updates, graph.checks, trace.origins)
        self.feeds = list(feeds.values())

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

    @property
    def frozen(self) -> list[int]:
        written = self.signature.written
        return [k for k, x in enumerate(self.feeds) if x.is_frozen and k not in written]

    def _compile(self) -> tuple[Any, tuple[Array, ...]]:
        """The kernel, and what it takes after the feeds: the work done once on frozen inputs."""
        signature = self.signature
        if frozen := self.frozen:
            prepare, kernel = compile_frozen(self.graph, signature, Options(), frozen)
            return kernel, prepare(*(self.feeds[k].value for k in frozen))
        key = f"{format_graph(self.graph)}{tilings(Options())}"
        kernel = _loaded.pop(key, None) or compile_graph(self.graph, signature, Options())
        _loaded[key] = kernel
        if len(_loaded) > _LOADED_KERNELS:
            _loaded.popitem(last=False)
        return kernel, ()

    def lines(self, names: Sequence[str], failure: str, strict: bool) -> list[str]:
        """Compiles the kernel, and gives the effects that put its outputs in `names`.

        If a check fails, they leave all memory as it was, and return `failure`.
        """
        wrapper = self._trace.wrapper
        kernel, prepared = self._compile()
        self._guard_symbols()
        self._guard_copies()
        inputs = [*map(self._spell, self.feeds), *map(wrapper.constant, prepared)]
        lines = [f"results = {wrapper.call(kernel.attempt, *inputs)}"]
        if self.graph.checks and self._updated and nested_in(self.graph):
            written = f"[{', '.join(storage.source for storage in self._updated)}]"
            call = wrapper.call(Rollback(kernel.attempt, strict), written, *inputs)
            lines = [f"results = {call}", f"if results is False: return {failure}"]
        elif self.graph.checks:
            lines = [
                f"try: {lines[0]}",
                f"except {wrapper.constant(CheckFailed)}: results = False",
                f"if results is False: return {failure}",
            ]
        values = {storage: f"new{k}" for k, storage in enumerate(self._copied)}
        marks = {storage: f"marks{k}" for k, storage in enumerate(self._marked)}
        targets = ", ".join([*names, *values.values(), *marks.values()])
        copies = (
            wrapper.call(np.copyto, x.memory_source, value, f"where={marks.get(x, True)}")
            for x, value in values.items()
        )
        return [*lines, "if results is None: break", f"[{targets}] = results", *copies]

    def _spell(self, feed: Feed) -> str:
        wrapper = self._trace.wrapper
        if feed.source is None:
            return wrapper.constant(feed.value)
        # Arrays that lie in a message from the network may not be aligned.
        needs_aligning = (
            feed.storage and not feed.storage.is_written and not feed.value.flags.aligned
        )
        if feed.storage and (feed.is_copy or needs_aligning):  # a copy would hide an overlap
            for written in self._updated:
                self._require_apart(written.source, feed.storage.source)
        return wrapper.assign(
            wrapper.call(layout.aligned, feed.source) if needs_aligning else feed.source
        )

    def _guard_symbols(self) -> None:
        """The kernel reads a symbol from an array, and the guards may have read it elsewhere."""
        sizes, found = self._trace.sizes, dict[Any, list[str]]()
        for node, feed in zip(self.graph.inputs, self.feeds, strict=True):
            for axis, size in enumerate(node.shape):
                if feed.storage is not None and size in sizes.sources:
                    is_span = feed.storage.port is None
                    own = f"{feed.storage.source}.shape[{feed.storage.order[axis]}]"
                    found.setdefault(size, []).append(f"{feed.source}.size" if is_span else own)
        for symbol, places in found.items():
            if sizes.sources[symbol] not in places:
                self._trace.wrapper.require(f"{places[0]} == {sizes.sources[symbol]}")

    def _guard_copies(self) -> None:
        """The kernel sees to the arrays that it writes itself."""
        for storage in self._copied:
            self._trace.wrapper.require(f"{storage.source}.flags.writeable")
            for other in self._trace.inputs.borrowed:
                if other is not storage:
                    self._require_apart(storage.source, other.source)

    def _require_apart(self, a: str, b: str) -> None:
        self._trace.wrapper.require(f"not {self._trace.wrapper.call(np.may_share_memory, a, b)}")


def _after_loops(checks: Sequence[Node], updates: Sequence[tuple[Input, Node]]) -> tuple[Node, ...]:
    """Makes a body's check of each that reads what a loop has written to an argument.

    The loop then works in place. Otherwise all of the argument would be copied out and back, over
    what other threads have written meanwhile.
    """
    loops = {x.source for _, value in updates for x in versions(value) if isinstance(x, Result)}

    def placed(check: Node) -> Node:
        if not loops or is_body_check(check) or loops.isdisjoint(topological([check])):
            return check
        return with_sizes({}, Block([], [check]), [check])[0]

    return tuple(map(placed, checks))
