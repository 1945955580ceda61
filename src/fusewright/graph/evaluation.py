"""The value of an index expression, for integers or arrays of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fusewright.graph.index import Axis, Binary, Index, Symbol, terms_of

_BINARY: dict[str, Any] = {
    "div": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
}


def index_value(index: Index, values: Mapping[Index, Any]) -> Any:
    """Evaluates without `substitute`, so that a fault in the algebra cannot hide itself."""
    if isinstance(index, int):
        return index
    if isinstance(index, Symbol | Axis):
        return values[index]
    if isinstance(index, Binary):
        left, right = (index_value(side, values) for side in (index.left, index.right))
        return _BINARY[index.name](left, right)
    return sum(
        math.prod(index_value(atom, values) for atom in product) * factor
        for product, factor in terms_of(index).items()
    )
