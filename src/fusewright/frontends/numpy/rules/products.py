"""Matrix products and `einsum`."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.lazy import Lazy
from fusewright.frontends.numpy.rules import common
from fusewright.frontends.numpy.rules.common import axes_of, element_type, require, rule
from fusewright.frontends.numpy.trace import Trace
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, coordinates, volume
from fusewright.graph.nodes import Node, cast, view
from fusewright.graph.reductions import reduce
from fusewright.operators.products import labelled_product

Term = tuple[Node, list[Hashable]]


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
    terms: list[Term] = []
    for x, names in zip(nodes, labels, strict=True):
        shape = [
            1
            if name in stretches and size != extents[name] and sizes.value(size) == 1
            else extents[name]
            for name, size in zip(names, x.shape, strict=True)
        ]
        require(len(set(names)) == len(names) or 1 not in shape, "a diagonal that broadcasts")
        is_long = [size == extents[name] for name, size in zip(names, shape, strict=True)]
        own = [name if long else object() for name, long in zip(names, is_long, strict=True)]
        terms.append(
            _arranged(
                (sizes.conform(x, shape), own), [n for n in dict.fromkeys(own) if n in extents]
            )
        )
    while len(terms) > 1:
        terms = _with_cheapest_pair_multiplied(trace, terms, kept, extents)
    x, names = _arranged(terms[0], list(dict.fromkeys([*kept, *terms[0][1]])))
    total = reduce("add", x, range(len(kept), len(names))) if len(names) > len(kept) else x
    return trace.new(cast(total, dtype), scalar=True)


def _arranged(term: Term, order: list[Hashable]) -> Term:
    """A label that occurs twice gives a diagonal, and one left out has a single element."""
    x, names = term
    shape = [x.shape[names.index(name)] for name in order]
    at = dict(zip(order, coordinates(shape), strict=True))
    return view(x, shape, [at.get(name, 0) for name in names]), order


def _with_cheapest_pair_multiplied(
    trace: Trace, terms: list[Term], kept: Sequence[Hashable], extents: dict[Hashable, Size]
) -> list[Term]:
    def work(pair: tuple[int, int]) -> int:
        names = {name for k in pair for name in terms[k][1]}
        return trace.sizes.value(volume(extents[name] for name in names))

    i, j = min(((i, j) for j in range(len(terms)) for i in range(j)), key=work)
    rest = [term for k, term in enumerate(terms) if k not in (i, j)]
    needed = dict.fromkeys([*kept, *(name for _, names in rest for name in names)])
    names = [name for name in needed if name in terms[i][1] or name in terms[j][1]]
    return [*rest, (labelled_product(*terms[i], *terms[j], names), names)]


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
    lengths = [common.shape_of(trace, x)[-1] for x in (a, b)]
    require(all(trace.sizes.equal(n, 3) for n in lengths), "this length of vector")
    turns = ((1, 2), (2, 0), (0, 1))
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in turns], -1)


def _labels(text: str, rank: int) -> list[Hashable]:
    """The dimensions under an ellipsis are numbered from the last."""
    before, dots, after = text.partition("...")
    hidden = rank - len(before + after)
    require((before + after).isalpha() or not before + after, "this subscript")
    require(hidden >= 0 if dots else not hidden, "this number of subscripts")
    return [*before, *range(-hidden, 0), *after]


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
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    labels = [_labels(text, x.ndim) for text, x in zip(inputs.split(","), operands, strict=True)]
    counts = Counter(name for names in labels for name in names)
    hidden = sum(isinstance(name, int) for name in counts)
    if not arrow:
        output = "..." + "".join(sorted(n for n in counts if isinstance(n, str) and counts[n] == 1))
    kept = _labels(output, len(output.replace("...", "")) + hidden)
    require(len(set(kept)) == len(kept) and counts.keys() >= set(kept), "this output")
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
