"""What one translation gathers: weights, checks, and the values that it had to read from data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.errors import ArgumentError, GraphError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.files import ModelFiles, Stored, Weight
from fusewright.frontends.onnx.folding import Folder, is_small
from fusewright.frontends.onnx.plan import Probe
from fusewright.frontends.onnx.sizes import NeedsFeeds, Sizes, VariesInBody
from fusewright.graph.control import Nested
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, Symbol
from fusewright.graph.layout import Order
from fusewright.graph.nodes import (
    Elementwise,
    Gather,
    Input,
    Mosaic,
    Node,
    Result,
    View,
    constant,
    parameter,
    topological,
)
from fusewright.graph.primitives import Array
from fusewright.graph.reductions import reduce
from fusewright.graph.signature import Failure
from fusewright.reference.interpreter import Interpreter

_TYPICAL_COUNT = 256  # of a size that comes from data


@dataclass(frozen=True)
class Check:
    """It counts only if the `subject` that it protects is used."""

    failure: Failure
    is_failed: Node
    subject: Node


@dataclass(frozen=True)
class Reading:
    """A node whose value the rest of the translation relies on. The program is cut there, and
    the guards and checks that came before it, which are counted here, belong to that part."""

    node: Node
    probe: Probe
    symbols: tuple[Symbol, ...]
    guards: int
    checks: int


class Trace:
    """`observed` has what earlier programs found at their probes, for the same feeds."""

    def __init__(self, files: ModelFiles, is_guessing: bool, observed: Mapping[str, Array]) -> None:
        self.sizes = Sizes(is_guessing)
        self.feeds: dict[Node, Array] = {}
        self.weights: dict[Input, Weight] = {}
        self.checks: list[Check] = []
        self.readings: list[Reading] = []
        self.origins: dict[Node, str] = {}
        self.extents: dict[Node, Size] = {}  # of indices that are known to lie in `range(extent)`
        self.unrounded: dict[Node, Node] = {}  # the float32 totals behind reductions of halves
        self.orders: dict[Node, Order] = {}  # in which the results of products are wanted
        self.shared: dict[object, Any] = {}  # what rules compute once for equal operands
        self.place = ""  # the path of the ONNX node that is being translated
        self.depth = 0  # of the compiled loops and branches around it
        self._files, self._observed = files, observed
        self._folder = Folder(self.sizes, self.literal)
        self._probed: dict[Node, Array] = {}
        self._examples: dict[Node, Any] = {}
        self._probes_at: Counter[str] = Counter()

    def weight(self, weight: Weight, may_inline: bool = True) -> Node:
        """One value in every element is a constant of the code, and anything else an input."""
        dtype = DType.of(weight.dtype)
        if may_inline and not isinstance(weight, Stored):
            bits = weight.reshape(-1).view(f"u{weight.itemsize}")
            if (bits == bits[:1]).all():
                return constant(weight.item(0) if bits.size else 0, dtype, weight.shape)
        made = parameter(weight.shape, dtype)
        self.weights[made] = weight
        return made

    def literal(self, node: Node) -> Array | None:
        weight = self.weights.get(node) if isinstance(node, Input) else None
        return None if weight is None else self._files.read(weight)

    def refuse(self, is_bad: Node, subject: Node, message: str) -> None:
        """Makes the call raise if any element of `is_bad` is true."""
        failure = Failure(ArgumentError, f"{self.place}: {message}")
        subject = subject.operands[0] if isinstance(subject, View) else subject
        self.checks.append(Check(failure, reduce("max", is_bad, range(is_bad.rank)), subject))

    @contextmanager
    def body(self) -> Iterator[list[Check]]:
        """For the inside of a compiled loop or branch. The list gets its checks."""
        outer, own = self.checks, list[Check]()
        self.checks, self.depth = own, self.depth + 1
        try:
            yield own
        finally:
            self.checks, self.depth = outer, self.depth - 1

    def known(self, x: Node) -> Array | None:
        """Its elements, as numbers and sizes, if no data bears on them."""
        return self._folder.fold(x)

    def fixed(self, x: Node) -> Array | None:
        """Its elements, however many, if it is computed from weights alone."""
        for node in topological([x]):
            is_fed = isinstance(node, Input) and node not in self.weights
            if is_fed or not isinstance(node.size, int):
                return None
        return self._evaluated(x, {})

    def numbers(self, x: Node) -> Array:
        """Its elements. If they come from data, each other value is compiled anew."""
        found = self.known(x)
        if found is None:
            if x not in self._probed:
                self._probed[x] = self._probe(x, is_size=False)
            found = self._probed[x]
        if found.dtype == object:
            fixed = [self.sizes.fixed(size) for size in found.flat]
            return np.array(fixed, x.dtype.numpy).reshape(found.shape)
        return found

    def integers(self, x: Node) -> list[Size]:
        """Its elements in a row. Those that come from data become new symbols."""
        if not x.dtype.is_integer:
            raise GraphError(f"sizes and positions must be integers, not {x.dtype}")
        if not is_small(x):
            x = self.sizes.conform(x, [self.sizes.fixed(size) for size in x.shape])
        found = self._with_symbols(x)
        assert found is not None
        return list(found.reshape(-1).tolist())

    def count(self, x: Node) -> Size:
        """The same for a scalar that is never negative, which needs no feeds to be translated."""
        if (found := self.known(x)) is None:
            if x not in self._probed:
                self._probed[x] = self._probe(x, is_size=True, is_count=True)
            found = self._probed[x]
        size: Size = found.item()
        return size

    def _with_symbols(self, x: Node) -> Array | None:
        """Data is read as early as it is an integer, so that `i` and `i + 1` share a symbol."""
        found = self.known(x)
        if found is not None or x in self._probed:
            return self._probed[x] if found is None else found
        if self._is_formula(x):
            operands = [y for y in map(self._with_symbols, x.operands) if y is not None]
            found = self._folder.compute(x, operands) if len(operands) == len(x.operands) else None
        if found is None and x.dtype.is_integer:
            found = self._probe(x, is_size=True)
        if found is not None:
            self._probed[x] = found
        return found

    def _is_formula(self, x: Node) -> bool:
        """Whether it moves or combines a few integers, without loss."""
        return isinstance(x, View | Mosaic | Gather | Elementwise) and all(
            is_small(y)
            and (y.size == 1 or y.rank == 1 or not isinstance(x, View | Gather))
            and (y.dtype is DType.int64 or (y.dtype is DType.bool and self._is_formula(y)))
            for y in x.operands
        )

    def _probe(self, x: Node, is_size: bool, is_count: bool = False) -> Array:
        if self.depth:
            raise VariesInBody
        if self.sizes.is_guessing and not is_count:
            raise NeedsFeeds
        if not is_small(x):
            x = self.sizes.conform(x, [self.sizes.fixed(size) for size in x.shape])
            if not is_small(x):
                raise GraphError(f"{x} is too long for a list of sizes or settings")
        self._probes_at[self.place] += 1
        key = f"{self.place} #{self._probes_at[self.place]}"
        if self.sizes.is_guessing:
            example = np.full([1] * x.rank, _TYPICAL_COUNT)
        elif (example := self._observed.get(key, np.empty(0))).shape != x.shape:
            example = self._evaluated(x, self._examples)
        # A negative number mostly has a meaning of its own, and a huge one stands for "the end".
        is_free = [is_size and 0 <= n <= limits.ELEMENTS for n in example.flat]
        result, symbols = example.astype(object) if any(is_free) else example, []
        for k in np.flatnonzero(is_free):
            symbols.append(self.sizes.symbol(0, _TYPICAL_COUNT, int(example.flat[k])))
            result.flat[k] = symbols[-1]
        probe = Probe(key, example.astype(x.dtype.numpy).reshape(-1), np.array(is_free, bool))
        counts = len(self.sizes.guards), len(self.checks)
        self.readings.append(Reading(x, probe, tuple(symbols), *counts))
        return result

    def _evaluated(self, root: Node, values: dict[Node, Any]) -> Array:
        """Its value for the feeds, from the interpreter. `values` gains those on the way."""
        sizes = {x: size for x, size in self.sizes.examples.items() if isinstance(x, Symbol)}
        interpreter = Interpreter(sizes, wide=False)
        for node in topological([root], stop=values):
            if node in values:
                continue
            operands = [values[x] for x in node.operands]
            with np.errstate(all="ignore"):
                if isinstance(node, Input):
                    values[node] = self.feeds[node] if node in self.feeds else self.literal(node)
                elif isinstance(node, Nested):
                    values[node] = interpreter.nested(node, operands)
                elif isinstance(node, Result):
                    values[node] = operands[0][node.number]
                else:
                    values[node] = interpreter.evaluate(node, operands)
        return np.array(values[root])
