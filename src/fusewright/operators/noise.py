"""Random numbers as a hash of each element's position, so that threads need share no state."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.graph.callees.draws import Draw
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, volume
from fusewright.graph.nodes import Node, apply, call, cast, constant, iota
from fusewright.graph.views import reshape

# Odd numbers with no pattern in their bits: the fractions of three square roots.
_MULTIPLIERS = [math.isqrt(prime << 128) % 2**64 | 1 for prime in (3, 7, 11)]
_DIGITS = {DType.bfloat16: 8, DType.float16: 11, DType.float32: 24, DType.float64: 53}


def _mixed(bits: Node) -> Node:
    """A bijection of uint64. A product carries low bits up, and a shift brings high ones down."""
    for multiplier in _MULTIPLIERS:
        bits = bits * multiplier
        bits = bits ^ apply("shr", bits, 32)
    return bits


def _random_bits(shape: Sequence[Size], key: Node) -> Node:
    places = reshape(iota([volume(shape)], 0, DType.uint64), shape)
    return _mixed(places + cast(key, DType.uint64))


def uniform(shape: Sequence[Size], key: Node, dtype: DType) -> Node:
    """Floats in [0, 1), evenly spaced at the type's precision. `key` is a random 64-bit integer."""
    digits = _DIGITS[dtype]
    whole = apply("shr", _random_bits(shape, key), 64 - digits)
    signed = cast(whole, DType.int32 if digits < 32 else DType.int64)
    return cast(cast(signed, dtype.widened) * 2.0**-digits, dtype)


def normal(shape: Sequence[Size], key: Node) -> Node:
    """float32 noise, by the Box-Muller transform."""
    bits = _random_bits(shape, key)

    def share(part: Node) -> Node:
        return (cast(cast(part, DType.uint32), DType.float32) + 0.5) * 2.0**-32

    radius = apply("sqrt", apply("log", share(apply("shr", bits, 32))) * -2)
    return radius * apply("cos", share(bits) * math.tau)


def derived_key(key: Node, number: Node) -> Node:
    """Another key for each number. Keys that lie close would give the same noise, shifted."""
    return _mixed(cast(key, DType.uint64) + cast(number, DType.uint64))


def fresh_key(seeds: Sequence[int], stream: int = 0) -> Node:
    """A new key on each call of the kernel. Unless all seeds are 0, they and the stream fix it."""
    (count,) = call(Draw(repeatable=any(seeds)), [], [((), DType.uint64)])
    key = constant(stream + 1, DType.uint64)
    for seed in seeds:
        key = _mixed(key) + seed
    return _mixed(_mixed(key) + count)


def standard_normal(shape: Sequence[Size], seeds: Sequence[int], stream: int = 0) -> Node:
    return normal(shape, fresh_key(seeds, stream))
