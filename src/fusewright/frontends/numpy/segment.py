"""The work that a trace has put off, and the kernels that catch up with it.

That is one kernel, unless a long loop or a branch on data makes the segment pause. The kernel of a
pause only fills new arrays, so nothing shows until the last one runs: a replay can still give up.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.history import History
from fusewright.frontends.numpy.launch import Feed, Launch
from fusewright.frontends.numpy.scalars import Varying
from fusewright.frontends.numpy.script import is_same_value
from fusewright.frontends.numpy.sizes import Sizes
from fusewright.frontends.numpy.storage import Borrowed, Storage
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Index, Shape, coordinates, total
from fusewright.graph.nodes import Constant, Graph, Input, Node, parameter, topological, view
from fusewright.graph.primitives import Array
from fusewright.graph.printing import format_graph
from fusewright.reference.interpreter import interpret

# A replay keeps the arrays that a function makes for itself, and a loop may make many.
_MOST_COPIED_BYTES = 256 << 20
_DEEPEST_COMPARISON = 8


class NothingToCompile(UnsupportedError):
    """An empty array, or a view at a computed index. NumPy makes it, and that is no fallback."""


class Segment:
    def __init__(self, history: History) -> None:
        self.sizes = Sizes(history)
        self.borrowed: list[Borrowed] = []
        self.checks: list[Node] = []
        self.origins: dict[Node, str] = {}
        self.pauses: list[Launch] = []
        self._pauses_run = 0
        self._symbols_at_pause: int | None = None
        self._copies: dict[Hashable, Input] = {}
        self._copied_bytes = 0
        self._numbers: dict[tuple[str, type], Input] = {}
        self._feeds: dict[Input, Feed] = {}
        self._uses: Counter[Hashable] = Counter()

    @property
    def branches(self) -> int:
        return sum(launch.condition is not None for launch in self.pauses)

    @property
    def repeats(self) -> bool:
        """False for a loop that needs new sizes or arrays as it goes, as for `x[step]`."""
        is_steady = self._symbols_at_pause in (None, len(self.sizes.values))
        return is_steady and self._copied_bytes <= _MOST_COPIED_BYTES

    def site(self, instruction: Hashable) -> Hashable:
        """A name for the next number that an instruction uses, as the next call will name it."""
        self._uses[instruction] += 1
        return instruction, self._uses[instruction]

    def feed(self, feed: Feed, shape: Shape = ()) -> Input:
        node = parameter(shape, DType.of(np.result_type(feed.value)))
        self._feeds[node] = feed
        return node

    def varying(self, number: Varying, converted: Any) -> Input:
        """It is one input of each type, however often it is used."""
        source, carrier = key = number.source, type(converted)
        if key not in self._numbers:
            if carrier is not type(number.value):
                source = number.script.call(carrier, source)
            self._numbers[key] = self.feed(Feed(converted, source=source))
        return self._numbers[key]

    def are_equal(self, a: Node, b: Node, depth: int = _DEEPEST_COMPARISON) -> bool:
        """Whether they are one short formula of the same nodes, as when `~mask` is repeated."""
        if a is b:
            return True
        if isinstance(a, Input) and isinstance(b, Input):
            x, y = self._feeds[a], self._feeds[b]
            are_numbers = x.is_constant and y.is_constant and not a.rank and not b.rank
            return are_numbers and is_same_value(x.value, y.value)
        pairs = zip(a.operands, b.operands, strict=False)
        is_alike = depth > 0 and _label(a) == _label(b)
        return is_alike and all(self.are_equal(*pair, depth - 1) for pair in pairs)

    def contents(self, storage: Borrowed, is_fixed: bool, is_frozen: bool) -> Input:
        """What memory holds now that other code may write. Unless it `is_fixed`, that is a copy."""
        memory, shape = storage.memory, storage.anchor.shape
        key = memory.__array_interface__["data"][0], memory.strides, memory.dtype, shape
        node, bits = self._copies.get(key), f"u{memory.itemsize}"
        if node is None or not np.array_equal(
            self._feeds[node].value.view(bits), memory.view(bits)
        ):
            value = np.asarray(memory, order="C") if is_fixed else memory.copy()
            node = self._copies[key] = self.feed(Feed(value, is_frozen=is_frozen), shape)
            self._copied_bytes += value.nbytes
        return node

    def borrow(self, array: Array, site: Hashable) -> Borrowed:
        """A storage over the array's own memory, whatever its strides."""
        dtype = readable_type(array)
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

    def pause(self, storages: Sequence[Storage], condition: Node | None) -> Launch:
        """Ends a kernel. What the storages hold is an input of the next, and all else is gone."""
        changed = [s for s in storages if s.array is None]
        changed += [s for s in self.borrowed if s.is_written]
        saved = {s: Storage(s.node) for s in changed if not isinstance(s.node, Input)}
        answer = None if condition is None else Storage(condition)
        filled = [*saved.values(), *([answer] if answer else [])]
        graph = Graph((), tuple(s.node for s in filled), (), tuple(self.checks), self.origins)
        launch = self._launch(graph, [s for s in self.borrowed if s.source], filled, [])

        held = {s.node for s in changed}
        spent = {x: feed.made for x, feed in self._feeds.items() if feed.made and x not in held}
        for node in spent:
            del self._feeds[node]
        for storage, twin in saved.items():
            storage.node = node = parameter(twin.node.shape, twin.node.dtype)
            storage.saved = twin if storage.array is None else None
            self._feeds[node] = Feed(None, made=twin)
        self.checks, self._uses, self._symbols_at_pause = [], Counter(), len(self.sizes.values)
        self.pauses.append(replace(launch, spent=tuple(spent.values()), condition=answer))
        return self.pauses[-1]

    def take_waiting(self) -> list[Launch]:
        """The pauses that have not been run."""
        waiting, self._pauses_run = self.pauses[self._pauses_run :], len(self.pauses)
        return waiting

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


def _label(node: Node) -> Any:
    """All but its operands. A constant is text, since 0.0 == -0.0."""
    value = repr(node.value) if isinstance(node, Constant) else None
    return type(node), vars(node) | {"operands": len(node.operands), "value": value}


def readable_type(array: Array) -> DType:
    """Refuses an array that no kernel can read as it lies."""
    dtype = DType.of(array.dtype)
    if not array.size:
        raise NothingToCompile
    if any(step % array.itemsize for step in array.strides):
        raise UnsupportedError("the array's strides are no whole elements")
    return dtype
