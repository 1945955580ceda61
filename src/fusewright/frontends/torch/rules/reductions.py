"""Reductions and scans. Dimensions of 1 are kept: the recorded shape says whether they go."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.rules.registry import BadIndexError, Site, as_node, rule
from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import at_most
from fusewright.graph.nodes import Node, apply, cast, size_value
from fusewright.graph.reductions import reduce, scan
from fusewright.graph.views import reshape
from fusewright.operators import statistics
from fusewright.operators.arithmetic import equal, not_equal, widen
from fusewright.operators.normalisation import moments
from fusewright.operators.shapes import with_rank

Dims = int | Sequence[int] | None


def axes_of(x: Node, dims: Dims) -> list[int]:
    """No dimensions stand for all of them, and a scalar has none."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [dim % x.rank for dim in listed] if x.rank else []


def _reduce(reducer: str, site: Site, x: Node, dims: Dims = None, *_: Any, **__: Any) -> Node:
    if site.dtype is DType.bool:
        reducer = {"add": "max", "mul": "min"}.get(reducer, reducer)
    return reduce(reducer, site.operand(x), axes_of(x, dims), keepdims=True)


def _extreme(reducer: str, site: Site, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    _refuse_none(site, x, axes_of(x, dims))
    return _reduce(reducer, site, x, dims)


def _refuse_none(site: Site, x: Node, axes: Sequence[int]) -> None:
    for size in (x.shape[axis] for axis in axes if not at_most(1, x.shape[axis])):
        site.refuse(equal(size_value(size), 0), BadIndexError, "an empty dimension has no extreme")


def _test(reducer: str, site: Site, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    axes = [] if dims == [] else axes_of(x, dims)
    return reduce(reducer, cast(x, DType.bool), axes, keepdims=True)


def _place(
    reducer: str, site: Site, x: Node, dim: int | None = None, keepdim: bool = False
) -> Node:
    row = reshape(x, [x.size]) if dim is None or not x.rank else x
    _refuse_none(site, row, [dim or 0])
    return statistics.arg_extreme(reducer, row, dim or 0, keepdims=True)


def _value_and_place(reducer: str, site: Site, x: Node, dim: int, *_: bool) -> tuple[Node, Node]:
    return reduce(reducer, x, axes_of(x, dim), keepdims=True), _place(reducer, site, x, dim)


def _running(reducer: str, site: Site, x: Node, dim: int, dtype: Any = None) -> Node:
    """Like eager on a CPU, it carries float32 in float64."""
    x = with_rank(as_node(x, site.dtype), 1)
    return scan(reducer, cast(x, DType.float64) if x.dtype is DType.float32 else x, dim)


rule("sum")(functools.partial(_reduce, "add"))
rule("prod")(functools.partial(_reduce, "mul"))
rule("any")(functools.partial(_test, "max"))
rule("all")(functools.partial(_test, "min"))
rule("cumsum")(functools.partial(_running, "add"))
rule("cumprod")(functools.partial(_running, "mul"))
for _reducer in ("max", "min"):
    rule(_reducer, f"a{_reducer}")(functools.partial(_extreme, _reducer))
    rule(f"arg{_reducer}")(functools.partial(_place, _reducer))
    rule(f"{_reducer}.dim")(functools.partial(_value_and_place, _reducer))


@rule("mean")
def mean(site: Site, x: Node, dims: Dims = None, *_: Any, **__: Any) -> Node:
    return statistics.mean(site.operand(x), axes_of(x, dims), keepdims=True)


@rule("var.correction", "var_mean.correction", "prims::var")
def variance(
    site: Site, x: Node, dims: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> tuple[Node, Node]:
    if not isinstance(correction, Number | None):
        raise UnsupportedError("its correction varies")
    # As in eager, float32's squares are taken in float64, where they neither overflow nor vanish.
    x = cast(x, DType.float64) if x.dtype is DType.float32 else widen(x)
    centre, spread = moments(x, axes_of(x, dims), 1 if correction is None else correction)
    return spread, centre


@rule("std.correction", "std_mean.correction")
def deviation(site: Site, *args: Any, **kwargs: Any) -> tuple[Node, Node]:
    spread, centre = variance(site, *args, **kwargs)
    return apply("sqrt", spread), centre


@rule("linalg_vector_norm")
def norm(site: Site, x: Node, order: Number = 2, dims: Dims = None, *_: Any, **__: Any) -> Node:
    if not isinstance(order, Number) or x.size == 0:
        raise UnsupportedError("its order varies, or it has no elements")
    x, axes = site.operand(x), axes_of(x, dims)
    if order == 0:
        return reduce("add", cast(not_equal(x, 0), x.dtype), axes, keepdims=True)
    if math.isinf(order) or all(x.shape[axis] == 1 for axis in axes):
        return reduce("max" if order > 0 else "min", apply("abs", x), axes, keepdims=True)
    powers = x * x if order == 2 else apply("pow", apply("abs", x), order)
    return apply("pow", reduce("add", powers, axes, keepdims=True), 1 / order)
