"""Makes inputs for a graph, and checks a compiled kernel against the interpreter on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fusewright.errors import FusewrightError
from fusewright.frontends.description import Description
from fusewright.frontends.description.batch import listed_inputs
from fusewright.frontends.description.sizes import check_volume
from fusewright.graph.dtypes import DType
from fusewright.graph.enclose import enclose
from fusewright.graph.index import Atom, Shape, Symbol, evaluate
from fusewright.graph.nodes import Elementwise, Gather, Graph, Node, Scatter
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Echo, Port, Signature

DEFAULT_SIZE = 67  # of a dimension that is only known at launch: odd, so that tails are run

_WANTS_POSITIVE = {"sqrt", "log", "log2", "log10", "pow"}
_POISON = 0xA5  # fills the outputs beforehand, so that an element that is not written shows


def choose_sizes(signature: Signature, size: int = DEFAULT_SIZE) -> dict[Symbol, int]:
    """A value near `size` for each symbol, such that the signature's requirements hold."""
    symbols = [n for port in signature.inputs for n in port.shape if isinstance(n, Symbol)]
    sizes = {symbol: max(size, symbol.least) for symbol in symbols}

    def shortfalls(changed: dict[Symbol, int]) -> list[int]:
        slacks = _sizes_of(tuple(r.size for r in signature.requirements), sizes | changed)
        return [-slack for slack in slacks if slack < 0]

    for symbol in [*reversed(sizes)] * 3:
        if not (missing := shortfalls({})):
            break
        now = sizes[symbol]
        steps = [0, *missing, *(-step for step in missing), *range(1, 256), 1 - now]
        tried = [now + step for step in steps if now + step >= max(symbol.least, 1)]
        sizes[symbol] = min(tried or [now], key=lambda n: sum(shortfalls({symbol: n})))
    if shortfalls({}):
        raise FusewrightError(f"found no sizes near {size} that the kernel takes")
    return sizes


def random_inputs(
    graph: Graph, signature: Signature, seed: int = 0, size: int = DEFAULT_SIZE
) -> list[Array]:
    """Floats have both signs, unless the graph takes roots or logarithms. Indices are in range."""
    rng, sizes, nodes = np.random.default_rng(seed), choose_sizes(signature, size), graph.nodes()
    is_positive = any(isinstance(x, Elementwise) and x.primitive in _WANTS_POSITIVE for x in nodes)
    indexed = [x.operands[0].shape[x.axis] for x in nodes if isinstance(x, Gather | Scatter)]
    extent = max(1, min(_sizes_of(tuple(indexed), sizes), default=10))
    arrays = []
    for node, port in zip(graph.inputs, signature.inputs, strict=True):
        shape, dtype = _sizes_of(node.shape, sizes), node.dtype
        check_volume(shape)
        values: Array
        if dtype is DType.bool:
            values = np.asarray(rng.random(shape) < 0.5)
        elif dtype.is_float:
            values = np.asarray(rng.random(shape, dtype.widened.numpy))
            values = values + 0.25 if is_positive else values * 2 - 1
        else:
            values = rng.integers(0, min(extent, int(dtype.limits[1]) + 1), shape)
        arrays.append(_as_port(np.asarray(values, dtype.numpy), port, sizes))
    return arrays


def description_inputs(
    description: Description, seed: int = 0, size: int = DEFAULT_SIZE
) -> list[Array]:
    """Random inputs that keep the promises which a description's caller makes."""
    graph, signature = description.graph, description.signature
    arrays = random_inputs(graph, signature, seed, size)
    rng, sizes = np.random.default_rng(seed), choose_sizes(signature, size)
    for port, array in zip(signature.inputs, arrays, strict=True):
        if (indices := description.indices.get(port.name)) and array.size:
            last = max(0, _sizes_of((indices.limit,), sizes)[0] - 1)
            values = rng.integers(0, last, array.size, endpoint=True)
            if indices.pointers:
                values = np.sort(values)
                values[[0, -1]] = 0, last
            array[...] = values.reshape(array.shape)
    if description.enable_atomic_add:
        read = set(graph.nodes())
        for position in signature.written:
            if graph.inputs[position] not in read:
                arrays[position][...] = 0
    if listed := description.document.dynamic_input_index:
        first = listed_inputs(listed)[0]
        arrays[-1][...] = len(arrays[first]) // description.document.inputs[first].shape[0]
    return arrays


class Reference:
    """What a graph may give for some inputs. It is worked out once, and checks any kernel."""

    def __init__(self, graph: Graph, signature: Signature, inputs: Sequence[Array]) -> None:
        self._graph, self._signature = graph, signature
        self._inputs = [np.array(array, order="C") for array in inputs]
        self._sizes = {
            size: count
            for port, array in zip(signature.inputs, inputs, strict=True)
            for size, count in zip(port.shape, array.shape, strict=True)
            if isinstance(size, Symbol)
        }
        arguments = list(map(self._as_node, self._inputs, graph.inputs))
        self._bounds = enclose(graph, arguments, self._sizes)

    def mismatch(self, kernel: Callable[..., Sequence[Array]]) -> str | None:
        """Calls the kernel on a copy of the inputs. Says what it got wrong, if anything."""
        inputs = [array.copy() for array in self._inputs]
        slots = self._signature.results
        out = [inputs[s.input] if isinstance(s, Echo) else self._poisoned(s) for s in slots]
        kernel(*inputs, out=out)
        results = [(s, array) for s, array in zip(slots, out, strict=True) if isinstance(s, Port)]
        changed = [self._graph.inputs.index(target) for target, _ in self._graph.updates]
        results += [(self._signature.inputs[k], inputs[k]) for k in changed]
        nodes = [*self._graph.outputs, *(value for _, value in self._graph.updates)]
        bounds = [*self._bounds.outputs, *self._bounds.updates]
        for (port, array), node, interval in zip(results, nodes, bounds, strict=True):
            if fault := _outside(self._as_node(array, node), interval, node.dtype):
                return f"{port.name!r}: {fault}"
        for k, port in enumerate(self._signature.inputs):
            if k not in changed and inputs[k].tobytes() != self._inputs[k].tobytes():
                return f"the input {port.name!r} was changed"
        return None

    def _as_node(self, array: Array, node: Node) -> Array:
        return array.reshape(-1).view(node.dtype.numpy).reshape(_sizes_of(node.shape, self._sizes))

    def _poisoned(self, port: Port) -> Array:
        array = np.empty(_sizes_of(port.shape, self._sizes), port.dtype)
        array.reshape(-1).view(np.uint8).fill(1 if port.dtype == bool else _POISON)
        return array


def _outside(found: Array, interval: Array, dtype: DType) -> str | None:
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


def _sizes_of(shape: Shape, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
    values: dict[Atom, int] = dict(sizes.items())
    return tuple(evaluate(size, values) for size in shape)


def _as_port(array: Array, port: Port, sizes: Mapping[Symbol, int]) -> Array:
    return array.reshape(-1).view(port.dtype).reshape(_sizes_of(port.shape, sizes))
