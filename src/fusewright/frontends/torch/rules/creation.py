"""Operators that make a tensor from numbers alone, the random ones included."""

from __future__ import annotations

import functools
from typing import Any

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.rules.registry import BadValueError, Site, Value, as_node, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, cast, constant, iota, where
from fusewright.operators import noise
from fusewright.operators.arithmetic import widen


def _filled(value: int, site: Site, *_: Any, **__: Any) -> Node:
    return constant(value, site.dtype)


_EMPTY = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"
_ZEROS = "new_zeros zero zeros zeros_like _efficientzerotensor"
rule(*_EMPTY.split(), *_ZEROS.split())(functools.partial(_filled, 0))
rule("new_ones", "ones", "ones_like")(functools.partial(_filled, 1))


@rule("fill", "full", "full_like", "new_full")
def full(site: Site, *arguments: Any, **_: Any) -> Node:
    return site.filling(arguments[-1])


@rule("scalar_tensor")
def scalar(site: Site, value: Value, **_: Any) -> Node:
    return as_node(value, site.dtype)


@rule("arange")
def arange(site: Site, *limits: Value, **_: Any) -> Node:
    start = limits[0] if len(limits) > 1 else 0
    return progression(site, site.shape[0], start, limits[2] if len(limits) > 2 else 1)


@rule("prims::iota")
def progression(site: Site, length: Size, start: Value, step: Value, **_: Any) -> Node:
    dtype = DType.float64 if site.dtype.is_float else DType.int64
    return iota(site.shape, 0, dtype) * as_node(step, dtype) + as_node(start, dtype)


def _key(site: Site, generator: object = None) -> Node:
    if generator is not None:
        raise UnsupportedError("it draws from a generator of its own")
    return site.seed()


@rule("rand", "rand_like")
def random(site: Site, *_: Any, generator: object = None, **__: Any) -> Node:
    return noise.uniform(site.shape, _key(site, generator), site.dtype)


@rule("randn", "randn_like")
def random_normal(site: Site, *_: Any, generator: object = None, **__: Any) -> Node:
    if site.dtype is DType.float64:
        raise UnsupportedError("our normal numbers have only float32's precision")
    return noise.normal(site.shape, _key(site, generator))


@rule("bernoulli")
def bernoulli(site: Site, x: Node, p: Node | float | None = None, generator: object = None) -> Node:
    chance = x if p is None else p
    is_double = isinstance(chance, Node) and chance.dtype is DType.float64
    message = "a probability is not in [0, 1]"
    if isinstance(chance, Node):
        site.refuse(~((chance >= 0) & (chance <= 1)), BadValueError, message)
    elif not 0 <= chance <= 1:  # A check in the kernel would make a GPU's caller wait for it.
        raise UnsupportedError(message)
    chance = as_node(chance, DType.float64 if is_double else DType.float32)
    return noise.uniform(site.shape, _key(site, generator), chance.dtype) < chance


@rule("native_dropout")
def dropout(site: Site, x: Node, p: float, train: bool | None) -> tuple[Node, Node]:
    if train is False:
        return x, constant(True, DType.bool)
    is_kept = noise.uniform(x.shape, site.seed(), DType.float32) >= p
    return dropout_gradient(site, x, is_kept, 1 / (1 - p) if p < 1 else 0), is_kept


@rule("native_dropout_backward")
def dropout_gradient(site: Site, x: Node, mask: Node, scale: float) -> Node:
    """A product, as in eager, so that a NaN is not dropped."""
    return widen(x) * where(cast(mask, DType.bool), site.factor(scale), 0)
