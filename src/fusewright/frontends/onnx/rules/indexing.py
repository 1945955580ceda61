"""Operators whose positions come from data. An index out of range raises."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import GraphError
from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Axis,
    Index,
    Shape,
    Size,
    at_most,
    axes_of,
    coordinates,
    stride,
    volume,
    within,
)
from fusewright.graph.nodes import (
    Constant,
    Iota,
    Node,
    View,
    broadcast_to,
    cast,
    constant,
    iota,
    size_value,
    where,
)
from fusewright.graph.reductions import reduce, scatter
from fusewright.graph.simplify import view_of_piece
from fusewright.graph.views import narrow, normal_axis, overwrite, reshape, take
from fusewright.operators.arithmetic import floor_divide, floor_mod, widen
from fusewright.operators.indexing import (
    as_positions,
    in_range,
    offsets_along,
    one_hot,
    take_along,
)
from fusewright.operators.losses import Likelihood
from fusewright.operators.shapes import merge_axes, move_axis, select, split_axis


def _plain(x: Node) -> Node:
    """Looks through a concatenation, for a view that lies in one of its parts."""
    while isinstance(x, View) and (inner := view_of_piece(x)) is not None:
        x = inner
    return x


def _formula(site: Site, indices: Node) -> Index | None:
    """The indices in terms of their coordinates, if no data bears on them."""
    source = indices.operands[0] if isinstance(indices, View) else indices
    if isinstance(indices, Iota):
        return indices.index
    if isinstance(indices, Constant):
        return int(indices.value)
    found = site.trace.known(indices if indices.size == 1 or source.size != 1 else source)
    return found.item() if found is not None and found.size == 1 else None


def checked(site: Site, indices: Node, size: Size) -> Node:
    """Positions along an axis, where a negative index counts from the end."""
    indices = _plain(as_positions(indices))
    if isinstance(formula := _formula(site, indices), int):
        message = f"the index {formula} is out of range for {site.sizes.show(size)}"
        site.sizes.require(max(formula + 1, -formula) * (indices.size != 0), size, message)
        return broadcast_to(size_value(formula + size * (formula < 0)), indices.shape)
    if formula is not None and within(formula, size):
        return Iota(indices.shape, DType.int64, (), formula)
    extent = site.trace.extents.get(indices.operands[0] if isinstance(indices, View) else indices)
    if extent is not None and at_most(extent, size):
        return indices
    positions = where(indices < 0, indices + size_value(size), indices)
    detail = f" for a dimension of size {size}" if isinstance(size, int) else ""
    site.trace.refuse(~in_range(positions, size), positions, f"an index is out of range{detail}")
    return positions


@rule("Gather", narrow="moved")
def gather(site: Site, x: Node, indices: Node, *, axis: int = 0) -> Node:
    positions = checked(site, indices, x.shape[normal_axis(axis, x.rank)])
    if positions.size == 1 and isinstance(positions, Iota | Constant):
        place = positions.index if isinstance(positions, Iota) else int(positions.value)
        return split_axis(narrow(x, axis, place, 1), axis, indices.shape)
    return take(x, positions, axis)


def _along(site: Site, x: Node, indices: Node, axis: int) -> Node:
    axis = normal_axis(axis, x.rank)
    for k, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if k != axis:
            site.sizes.require(count, size, "its indices reach beyond the data")
    return checked(site, indices, x.shape[axis])


@rule("GatherElements")
def gather_elements(site: Site, x: Node, indices: Node, *, axis: int = 0) -> Node:
    return take_along(x, _along(site, x, indices, axis), axis)


def _columns(site: Site, indices: Node, shape: Shape) -> list[Node]:
    """The checked position along each axis that the last one of `indices` addresses."""
    depth = site.sizes.fixed(indices.shape[-1])
    if depth > len(shape):
        raise GraphError(f"{depth} indices cannot address {len(shape)} dimensions")
    return [checked(site, select(indices, -1, k), shape[k]) for k in range(depth)]


def _rows(x: Node, columns: Sequence[Node], shape: Shape) -> tuple[Node, Node]:
    """x with the addressed axes as one, and the positions along that."""
    offsets = constant(0, DType.int64, shape)
    for column, size in zip(columns, x.shape, strict=False):
        offsets = offsets * size_value(size) + column
    return reshape(x, [volume(x.shape[: len(columns)]), *x.shape[len(columns) :]]), offsets


@rule("GatherND")
def gather_slices(site: Site, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    batch = x.shape[: normal_axis(batch_dims, x.rank)]
    indices = site.sizes.conform(indices, [*batch, *[None] * max(indices.rank - len(batch), 1)])
    columns = [iota(indices.shape[:-1], k) for k in range(len(batch))]
    columns += _columns(site, indices, x.shape[len(batch) :])
    return take(*_rows(x, columns, indices.shape[:-1]), 0)


def _combined(reduction: str, base: Node, positions: Node, updates: Node) -> Node:
    if reduction == "mean":
        ones = constant(1, base.dtype.widened, base.shape)
        counts = scatter("add", ones, positions, constant(1, ones.dtype), 0)
        sums = scatter("add", widen(base), positions, widen(updates), 0)
        return cast(
            sums / counts if sums.dtype.is_float else floor_divide(sums, counts), base.dtype
        )
    reducer = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}[reduction]
    if reducer and base.dtype is DType.bool:
        reducer = {"add": "max", "mul": "min"}.get(reducer, reducer)
    return scatter(reducer, base, positions, updates, 0)


@rule("ScatterElements", "Scatter")
def scatter_elements(
    site: Site, x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    offsets = offsets_along(x.shape, _along(site, x, indices, axis), axis)
    updates = site.sizes.conform(updates, indices.shape)
    return reshape(_combined(reduction, reshape(x, [x.size]), offsets, updates), x.shape)


@rule("ScatterND")
def scatter_slices(
    site: Site, x: Node, indices: Node, updates: Node, *, reduction: str = "none"
) -> Node:
    columns, points = _columns(site, indices, x.shape), indices.shape[:-1]
    rest = x.shape[len(columns) :]
    updates = site.sizes.conform(updates, [*points, *rest])
    if reduction == "none" and (box := _box(columns, points)):
        starts, counts, steps = zip(*box, *((0, size, 1) for size in rest), strict=True)
        return overwrite(x, reshape(updates, counts), starts, steps)
    return reshape(_combined(reduction, *_rows(x, columns, points), updates), x.shape)


def _box(columns: Sequence[Node], points: Shape) -> list[tuple[Size, Size, int]] | None:
    """The start, count and step along each axis, if the indices only spell out a slice.

    Exporters write every assignment to a slice in this way.
    """
    box: list[tuple[Size, Size, int]] = []
    remaining = [axis for axis in coordinates(points) if isinstance(axis, Axis)]
    for column in columns:
        if not isinstance(column, Iota | Constant):
            return None
        index = column.index if isinstance(column, Iota) else int(column.value)
        if not axes_of(index):
            box.append((index, 1, 1))
            continue
        if not remaining or axes_of(index) != {axis := remaining.pop(0)}:
            return None
        if not isinstance(step := stride(index, axis), int):
            return None
        box.append((index - axis * step, axis.extent, step))
    return None if remaining else box


@rule("TensorScatter")
def update_cache(
    site: Site,
    cache: Node,
    update: Node,
    starts: Node | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Node:
    axis = normal_axis(axis, cache.rank)
    update = site.sizes.conform(
        update, [None if k == axis else n for k, n in enumerate(cache.shape)]
    )
    rows, update = move_axis(cache, axis, 1), move_axis(update, axis, 1)
    (batch, length), at = rows.shape[:2], iota(update.shape[:2], 1)
    if starts:
        at += reshape(as_positions(site.sizes.conform(starts, [batch])), [batch, 1])
    at = floor_mod(at, size_value(length)) if mode == "circular" else checked(site, at, length)
    offsets = at + iota([batch, 1], 0) * size_value(length)
    written = scatter(None, merge_axes(rows, 0), offsets, update, 0)
    return move_axis(reshape(written, rows.shape), 1, axis)


@rule("ReverseSequence")
def reverse_prefixes(
    site: Site, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0
) -> Node:
    batch_axis, time_axis = site.axes([batch_axis, time_axis], 2)
    lengths = as_positions(site.sizes.conform(lengths, [x.shape[batch_axis]]))
    ends, at = (
        reshape(lengths, [*lengths.shape, *[1] * (x.rank - 1 - batch_axis)]),
        iota(x.shape, time_axis),
    )
    places = where(at < ends, ends - 1 - at, at)
    is_bad = ~in_range(lengths, x.shape[time_axis] + 1)
    site.trace.refuse(is_bad, places, "a length is out of range")
    return take_along(x, places, time_axis)


@rule("OneHot")
def marked(site: Site, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    (count,) = site.lengths(cast(depth, DType.int64))
    off, on = (select(site.sizes.conform(values, [2]), 0, k) for k in (0, 1))
    indices = cast(indices, DType.int64)
    return one_hot(where(indices < 0, indices + size_value(count), indices), count, axis, on, off)


@rule("NegativeLogLikelihoodLoss")
def likelihood_loss(
    site: Site,
    x: Node,
    target: Node,
    weight: Node | None = None,
    *,
    ignore_index: int = -(2**63),
    reduction: str = "mean",
) -> Node:
    target = site.sizes.conform(target, [x.shape[0], *x.shape[2:]])
    weight = weight and site.sizes.conform(weight, [x.shape[1]])
    targets = Likelihood(x, target, weight, ignore_index)
    losses = targets.losses()
    site.trace.refuse(~in_range(targets.classes, x.shape[1]), losses, "a class is out of range")
    loss, whole = (reduce("add", y, range(y.rank)) for y in (losses, targets.weights))
    return cast({"none": losses, "sum": loss, "mean": loss / whole}[reduction], x.dtype)
