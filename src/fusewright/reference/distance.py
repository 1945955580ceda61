"""How far a whole program's results lie from those of the library that it was written for.

Intervals grow too wide through a deep model to tell anything, so these are judged by distance.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.graph.control import nested_in
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Elementwise, Graph
from fusewright.graph.primitives import Array

_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}
# Rounding to 8 bits turns a difference in a float's last place into a whole step.
_QUANTISED_TOLERANCE = 0.2


def tolerance_of(graph: Graph, arrays: Sequence[Array] = ()) -> float:
    """What rounding may explain, given the narrowest type in the graph or the arrays."""
    graphs = [graph, *(body for node in nested_in(graph) for body in node.bodies)]
    nodes = [node for part in graphs for node in part.nodes()]
    for node in nodes:
        is_byte = node.dtype in (DType.int8, DType.uint8)
        if is_byte and isinstance(node, Elementwise) and node.operands[0].dtype.is_float:
            return _QUANTISED_TOLERANCE
    names = {*(node.dtype.name for node in nodes), *(array.real.dtype.name for array in arrays)}
    return max((_TOLERANCES.get(name, 0.0) for name in names), default=0.0)


def distance(found: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest error of any array, as a share of that array's largest finite magnitude.

    It is infinite if shapes, NaNs or infinities differ. For integers it is the share that differ.
    """
    if [np.shape(x) for x in found] != [np.shape(x) for x in expected]:
        return np.inf
    return max(map(_distance, found, expected), default=0.0)


def _distance(found: Array, expected: Array) -> float:
    if found.dtype.kind in "biu":
        return float(np.count_nonzero(found != expected) / max(1, found.size))
    wide = np.complex128 if found.dtype.kind == "c" else np.float64
    found, expected = np.asarray(found, wide), np.asarray(expected, wide)
    is_finite = np.isfinite(found) & np.isfinite(expected)
    if not np.array_equal(found[~is_finite], expected[~is_finite], equal_nan=True):
        return np.inf
    error = np.abs(found[is_finite] - expected[is_finite]).max(initial=0)
    with np.errstate(divide="ignore"):
        return float(error and error / np.abs(expected[is_finite]).max())
