"""Seeded random inputs for a graph."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fusewright.errors import FusewrightError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Elementwise, Gather, Graph, Scatter
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port, Signature
from fusewright.reference.comparison import sizes_of

DEFAULT_SIZE = 67  # of a dimension that is only known at launch: odd, so that tails are run

_WANTS_POSITIVE = {"sqrt", "log", "log2", "log10", "pow"}


def choose_sizes(signature: Signature, size: int = DEFAULT_SIZE) -> dict[Symbol, int]:
    """A value near `size` for each symbol, such that the signature's requirements hold."""
    symbols = [n for port in signature.inputs for n in port.shape if isinstance(n, Symbol)]
    sizes = {symbol: max(size, symbol.least) for symbol in symbols}

    def shortfalls(changed: dict[Symbol, int]) -> list[int]:
        slacks = sizes_of(tuple(r.size for r in signature.requirements), sizes | changed)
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
    extent = max(1, min(sizes_of(tuple(indexed), sizes), default=10))
    arrays = []
    for node, port in zip(graph.inputs, signature.inputs, strict=True):
        shape, dtype = sizes_of(node.shape, sizes), node.dtype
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


def _as_port(array: Array, port: Port, sizes: Mapping[Symbol, int]) -> Array:
    return array.reshape(-1).view(port.dtype).reshape(sizes_of(port.shape, sizes))
