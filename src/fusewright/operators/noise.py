"""Random numbers as a hash of each element's position, so that threads need share no state."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, volume
from fusewright.graph.nodes import Node, apply, cast, constant, iota
from fusewright.graph.views import reshape

# Odd numbers with no pattern in their bits: the fractions of three square roots.
_MULTIPLIERS = [math.isqrt(prime << 128) % 2**64 | 1 for prime in (3, 7, 11)]


def _mixed(bits: Node) -> Node:
    """A bijection of uint64. A product carries low bits up, and a shift brings high ones down."""
    for multiplier in _MULTIPLIERS:
        bits = bits * multiplier
        bits = bits ^ apply("shr", bits, 32)
    return bits


def standard_normal(shape: Sequence[Size], seed: int, stream: int = 0) -> Node:
    """float32 noise, by the Box-Muller transform. Each seed and stream has its own sequence."""
    key = _mixed(_mixed(constant(seed, DType.uint64)) + stream + 1)
    bits = _mixed(iota([volume(shape)], 0, DType.uint64) + key)

    def uniform(part: Node) -> Node:
        return (cast(cast(part, DType.uint32), DType.float32) + 0.5) * 2.0**-32

    radius = apply("sqrt", apply("log", uniform(apply("shr", bits, 32))) * -2)
    return reshape(radius * apply("cos", uniform(bits) * math.tau), shape)
