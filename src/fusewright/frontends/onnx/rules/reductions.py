"""Reductions and scans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, cast, constant, size_value, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import flip, normal_axis, reshape
from fusewright.operators import statistics
from fusewright.operators.arithmetic import isfinite, widen
from fusewright.operators.indexing import one_hot
from fusewright.operators.shapes import merge_axes

Reduction = Callable[[Node, Sequence[int]], Node]  # it keeps dimensions of 1


def _plain(reducer: str) -> Reduction:
    return lambda x, axes: reduce(reducer, x, axes, keepdims=True)


_sum = _plain("add")


def _real(x: Node) -> Node:
    return x if x.dtype.is_float else cast(x, DType.float64)


def _log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    greatest = reduce("max", _real(x), axes, keepdims=True)
    shift = where(isfinite(greatest), greatest, 0)
    return apply("log", _sum(apply("exp", _real(x) - shift), axes)) + shift


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": _sum,
    "Prod": _plain("mul"),
    "Max": _plain("max"),
    "Min": _plain("min"),
    "Mean": lambda x, axes: statistics.mean(x, axes, keepdims=True),
    "SumSquare": lambda x, axes: _sum(x * x, axes),
    "L1": lambda x, axes: _sum(apply("abs", x), axes),
    "L2": lambda x, axes: apply("sqrt", _real(_sum(x * x, axes))),
    "LogSum": lambda x, axes: apply("log", _real(_sum(x, axes))),
    "LogSumExp": _log_sum_exp,
}


def _reduce(
    reduction: Reduction,
    site: Site,
    x: Node,
    axes: Node | Sequence[int] = (),
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    chosen = sorted({normal_axis(axis, x.rank) for axis in site.fixed(axes)})
    chosen = chosen or ([] if noop_with_empty_axes else list(range(x.rank)))
    y = reduction(widen(x), chosen)
    y = y if keepdims else reshape(y, [n for k, n in enumerate(y.shape) if k not in chosen])
    rounded = cast(y, x.dtype)
    if x.dtype.is_half:
        site.trace.unrounded[rounded] = y
    return rounded


def _place(
    reducer: str,
    site: Site,
    x: Node,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Node:
    length = x.shape[normal_axis(axis, x.rank)]
    site.sizes.require(1, length, "an empty axis has no extreme")
    if not select_last_index:
        return statistics.arg_extreme(reducer, x, axis, bool(keepdims))
    return size_value(length - 1) - statistics.arg_extreme(
        reducer, flip(x, axis), axis, bool(keepdims)
    )


def _running(
    reducer: str, site: Site, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0
) -> Node:
    (along,) = site.fixed(axis)
    return statistics.running(reducer, x, along, bool(exclusive), bool(reverse))


for _name, _reduction in _REDUCTIONS.items():
    rule(f"Reduce{_name}")(functools.partial(_reduce, _reduction))
rule("ArgMax")(functools.partial(_place, "max"))
rule("ArgMin")(functools.partial(_place, "min"))
rule("CumSum")(functools.partial(_running, "add"))
rule("CumProd")(functools.partial(_running, "mul"))


@rule("Hardmax")
def hardmax(site: Site, x: Node, *, axis: int | None = None) -> Node:
    axes = softmax_axes(site, x, axis)
    rows = merge_axes(x, axes[0], len(axes))
    first = statistics.arg_extreme("max", rows, axes[0])
    return reshape(one_hot(first, rows.shape[axes[0]], axes[0], constant(1, x.dtype), 0), x.shape)


def softmax_axes(site: Site, x: Node, axis: int | None) -> range:
    """Before opset 13, the axis is the first of all that count."""
    is_single = site.opset >= 13
    first = normal_axis((-1 if is_single else 1) if axis is None else axis, x.rank)
    return range(first, first + 1 if is_single else x.rank)
