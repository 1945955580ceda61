"""Judges compiled code's results by what the interpreter allows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Atom, Shape, Symbol, evaluate
from fusewright.graph.nodes import Graph, Node
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Echo, Port, Signature
from fusewright.reference.bounds import bounds_of

_POISON = 0xA5  # fills the outputs beforehand, so that an element that is not written shows


class Reference:
    """What a graph may give for some inputs. It is worked out once, and checks any kernel."""

    def __init__(self, graph: Graph, signature: Signature, inputs: Sequence[Array]) -> None:
        self._graph, self._signature = graph, signature
        self._inputs = [np.array(array, order="C") for array in inputs]
        self._sizes = signature.sizes(inputs)
        arguments = list(map(self._as_node, self._inputs, graph.inputs))
        self._bounds = bounds_of(graph, arguments, self._sizes)

    def mismatch(self, kernel: Callable[..., Sequence[Array]]) -> str | None:
        """Calls the kernel on a copy of the inputs. Says what it got wrong, if anything."""
        inputs = [array.copy() for array in self._inputs]
        slots = self._signature.results
        out = [inputs[s.input] if isinstance(s, Echo) else self._poisoned(s) for s in slots]
        kernel(*inputs, out=out)
        return self.fault(inputs, out)

    def fault(self, inputs: Sequence[Array], out: Sequence[Array]) -> str | None:
        """What is wrong, if anything, with the inputs and the results that a call has left."""
        slots = self._signature.results
        results = [(s, array) for s, array in zip(slots, out, strict=True) if isinstance(s, Port)]
        changed = [self._graph.inputs.index(target) for target, _ in self._graph.updates]
        results += [(self._signature.inputs[k], inputs[k]) for k in changed]
        nodes = [*self._graph.outputs, *(value for _, value in self._graph.updates)]
        bounds = [*self._bounds.outputs, *self._bounds.updates]
        for (port, array), node, interval in zip(results, nodes, bounds, strict=True):
            if fault := outside(self._as_node(array, node), interval, node.dtype):
                return f"{port.name!r}: {fault}"
        for k, port in enumerate(self._signature.inputs):
            if k not in changed and inputs[k].tobytes() != self._inputs[k].tobytes():
                return f"the input {port.name!r} was changed"
        return None

    def _as_node(self, array: Array, node: Node) -> Array:
        return np.ravel(array).view(node.dtype.numpy).reshape(sizes_of(node.shape, self._sizes))

    def _poisoned(self, port: Port) -> Array:
        array = np.empty(sizes_of(port.shape, self._sizes), port.dtype)
        array.reshape(-1).view(np.uint8).fill(1 if port.dtype == bool else _POISON)
        return array


def outside(found: Array, interval: Array, dtype: DType) -> str | None:
    """Says which elements lie outside an interval from `bounds_of`, if any do."""
    with np.errstate(all="ignore"):
        low, high = interval.astype(dtype.numpy).astype(dtype.widened.numpy)
    found = found.astype(dtype.widened.numpy, copy=False)
    allows_nan = np.isnan(low) | np.isnan(high) | ((low == -np.inf) & (high == np.inf))
    wrong = ~((low <= found) & (found <= high) | np.isnan(found) & allows_nan)
    if not wrong.any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    wanted = f"between {low[at]} and {high[at]}" if low[at] < high[at] else low[at]
    place = [int(k) for k in at]
    return f"{wrong.sum()} of {wrong.size} elements are wrong; {place} is {found[at]}, not {wanted}"


def sizes_of(shape: Shape, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
    values: dict[Atom, int] = dict(sizes.items())
    return tuple(evaluate(size, values) for size in shape)
