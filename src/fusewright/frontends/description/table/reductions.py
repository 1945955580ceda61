"""Reductions and scans."""

from __future__ import annotations

from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.frontends.description.schema import capacity
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, cast
from fusewright.graph.reductions import reduce
from fusewright.graph.views import normal_axis
from fusewright.operators.shapes import with_rank
from fusewright.operators.statistics import arg_extreme, running


def _skips(op: Operation) -> bool:
    """MindSpore rewrites the empty list of `skip_mode` to all axes, so only the shapes tell."""
    before, after = ([n for n in t.shape if n != 1] for t in (op.tensors[0], op.result))
    return before == after and op.flag("skip_mode")


def _reduction(names: str, what: str, reducer: str, dtype: DType | None = None) -> None:
    @operator(names, "x [axis]", f"{what} over `axis`, or over all axes if that is empty")
    def build(op: Operation, x: Node) -> Node:
        if _skips(op):
            return x
        x = with_rank(cast(x, dtype or max(x.dtype, op.dtype, key=capacity)), 1)
        return reduce(reducer, x, op.integers("axis", []) or range(x.rank), op.flag("keep_dims"))


_reduction("ReduceSum", "the sum", "add")
_reduction("ReduceProd ReducePrd", "the product", "mul")
_reduction("ReduceMax", "the maximum", "max")
_reduction("ReduceMin", "the minimum", "min")
_reduction("ReduceAny", "whether any is true", "max", DType.bool)
_reduction("ReduceAll", "whether all are true", "min", DType.bool)


def _position(names: str, reducer: str) -> None:
    @operator(names, "x [axis]", f"the position of the first {reducer}imum along `axis`")
    def build(op: Operation, x: Node) -> Node:
        axis = normal_axis(op.integer("axis", -1), x.rank)
        op.sizes.require(x.shape[axis] - 1, f"an empty axis has no {reducer}imum")
        return arg_extreme(reducer, x, axis)


_position("Argmax ArgMax", "max")
_position("Argmin", "min")


@operator("ElemAny", "x", "1 if any element is greater than 0, else 0")
def any_positive(op: Operation, x: Node) -> Node:
    return reduce("max", x if x.dtype is DType.bool else x > 0, range(x.rank))


@operator("ElemAll", "x", "0 if any element is 0, else 1")
def all_nonzero(op: Operation, x: Node) -> Node:
    return reduce("min", cast(x, DType.bool), range(x.rank))


def _scan(name: str, what: str, reducer: str) -> None:
    @operator(name, "x [axis]", f"the running {what} along `axis`; `exclusive`, `reverse`")
    def build(op: Operation, x: Node) -> Node:
        flags = op.flag("exclusive"), op.flag("reverse")
        return running(reducer, cast(x, op.dtype), op.integer("axis", 0), *flags)


_scan("CumSum", "sum", "add")
_scan("CumProd", "product", "mul")
