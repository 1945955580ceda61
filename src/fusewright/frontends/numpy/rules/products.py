"""Matrix products and `einsum`."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.lazy import Lazy
from fusewright.frontends.numpy.rules import common
from fusewright.frontends.numpy.rules.common import axes_of, element_type, require, rule
from fusewright.frontends.numpy.trace import Trace
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import cast
from fusewright.operators import einsum as sums


def _product(
    trace: Trace,
    operands: Sequence[Lazy],
    labels: Sequence[Sequence[Hashable]],
    kept: Sequence[Hashable],
    stretches: Sequence[Hashable] = (),
) -> Lazy:
    """The sum of the operands' product over the labels not kept. Some labels may broadcast."""
    sizes = trace.sizes
    dtype = element_type(np.result_type(*(x.dtype for x in operands)))
    working = DType.int32 if dtype is DType.bool else dtype.widened
    nodes = [cast(cast(trace.read(x), dtype), working) for x in operands]
    extents: dict[Hashable, Size] = {}
    for x, names in zip(nodes, labels, strict=True):
        for name, size in zip(names, x.shape, strict=True):
            if name not in extents or (name in stretches and sizes.value(extents[name]) == 1):
                extents[name] = size
    terms = []
    for x, names in zip(nodes, labels, strict=True):
        shape = [
            1
            if name in stretches and size != extents[name] and sizes.value(size) == 1
            else extents[name]
            for name, size in zip(names, x.shape, strict=True)
        ]
        require(len(set(names)) == len(names) or 1 not in shape, "a diagonal that broadcasts")
        terms.append((sizes.conform(x, shape), names))
    return trace.new(cast(sums.einsum(terms, kept), dtype), scalar=True)


@rule(np.matmul, operator.matmul, takes_empty=True)
def multiply_matrices(trace: Trace, a: Any, b: Any, /, out: Any = None) -> Any:
    a, b = trace.lazy(a), trace.lazy(b)
    require(a.ndim and b.ndim, "a scalar operand")
    left = [*range(2 - a.ndim, 0), "row", "inner"][-a.ndim :]
    right = [*range(2 - b.ndim, 0), "inner", "column"][: b.ndim]
    batch = list(range(2 - max(a.ndim, b.ndim), 0))
    kept = [*batch, *(name for name in ("row", "column") if name in left + right)]
    product = _product(trace, [a, b], [left, right], kept, batch)
    if order := common.order_from(trace, np.matmul, [a, b]):
        product = common.fresh(trace, trace.read(product), order)
    return common.delivered(trace, product, out)


@rule(operator.imatmul)
def multiply_in_place(trace: Trace, a: Lazy, b: Any) -> Any:
    require(a.ndim > 1 and np.ndim(b) > 1, "a vector")
    return multiply_matrices(trace, a, b, out=a)


@rule(np.tensordot)
def multiply_tensors(trace: Trace, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = trace.lazy(a), trace.lazy(b)
    if not np.iterable(axes):
        axes = list(range(-axes, 0)), list(range(axes))
    summed = dict(zip(axes_of(axes[1], b.ndim), axes_of(axes[0], a.ndim), strict=True))
    left, right = list(range(a.ndim)), [summed.get(k, a.ndim + k) for k in range(b.ndim)]
    kept = [name for name in left + right if name not in summed.values()]
    result = _product(trace, [a, b], [left, right], kept)
    return result if kept else trace.holding(trace.read(result))


def _over_one_axis(trace: Trace, a: Any, b: Any, axis_of_b: int) -> Any:
    a, b = trace.lazy(a), trace.lazy(b)
    require(a.ndim and b.ndim, "a scalar operand")
    result = multiply_tensors(trace, a, b, (-1, max(axis_of_b, -b.ndim)))
    return result if result.ndim else trace.scalar(trace.read(result), result.dtype.type)


@rule(np.dot, "dot", takes_empty=True)
def dot(trace: Trace, a: Any, b: Any, out: Any = None) -> Any:
    require(out is None or trace.place(trace.lazy(out)).is_dense, "this `out`")
    return common.delivered(trace, _over_one_axis(trace, a, b, -2), out)


@rule(np.inner)
def inner(trace: Trace, a: Any, b: Any, /) -> Any:
    return _over_one_axis(trace, a, b, -1)


def vector_dots(trace: Trace, a: Any, b: Any, /) -> Any:
    a, b = trace.lazy(a), trace.lazy(b)
    left, right = ([*range(1 - x.ndim, 0), "inner"] for x in (a, b))
    batch = list(range(1 - max(a.ndim, b.ndim), 0))
    return _product(trace, [a, b], [left, right], batch, batch)


if hasattr(np, "vecdot"):
    rule(np.vecdot)(vector_dots)


@rule(np.vdot)
def flat_dot(trace: Trace, a: Any, b: Any, /) -> Any:
    return inner(trace, trace.lazy(a).flatten(), trace.lazy(b).flatten())


@rule(np.outer, takes_empty=True)
def outer(trace: Trace, a: Any, b: Any) -> Any:
    return trace.lazy(a).flatten()[:, None] * trace.lazy(b).flatten()[None]


@rule(np.cross)
def cross(trace: Trace, a: Any, b: Any) -> Any:
    a, b = trace.lazy(a), trace.lazy(b)
    lengths = [x._shape[-1] for x in (a, b)]
    require(all(trace.sizes.equal(n, 3) for n in lengths), "this length of vector")
    turns = ((1, 2), (2, 0), (0, 1))
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in turns], -1)


@rule(np.einsum)
def einsum(
    trace: Trace,
    subscripts: Any,
    *arrays: Any,
    out: Any = None,
    dtype: Any = None,
    optimize: Any = False,
) -> Any:
    require(isinstance(subscripts, str), "subscripts as lists")
    operands = [trace.lazy(x) for x in arrays]
    labels, kept = sums.read_equation(subscripts, [x.ndim for x in operands])
    counts = {name: None for names in labels for name in names}
    require(all(name in kept for name in counts if isinstance(name, int)), "this output")
    if len(operands) == 1 and len(kept) == len(counts):  # NumPy returns a view
        require(kept and len(kept) == len(labels[0]), "a diagonal view")
        require(out is None and dtype is None, "this option")
        return operands[0].transpose([labels[0].index(name) for name in kept])
    if dtype is not None:
        require(optimize is False, "`dtype` with `optimize`")
        operands = [x.astype(dtype, casting="safe") for x in operands]
    product = trace.read(_product(trace, operands, labels, kept, list(counts)))
    models = [layout.model(*trace.place(x).layout) for x in operands]
    like = np.asarray(np.einsum(subscripts, *models, optimize=bool(optimize)))
    order = layout.memory_order(like.shape, like.strides)
    return common.delivered(trace, common.fresh(trace, product, order, scalar=True), out)
