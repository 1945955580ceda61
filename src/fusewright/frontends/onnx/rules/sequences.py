"""Sequences and optional values inside a graph. They exist only while it is translated."""

from __future__ import annotations

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.rules.movement import join, pieces
from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.frontends.onnx.values import Value
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, constant, size_value
from fusewright.graph.views import normal_axis
from fusewright.operators.shapes import expand_dims, select

Tensors = tuple[Node, ...]


def _position(site: Site, position: Node, length: int, is_gap: bool = False) -> int:
    (place,) = site.fixed(position)
    if not -length <= place < length + is_gap:
        raise GraphError(f"the position {place} is outside a sequence of {length}")
    return place + length if place < 0 else place


@rule("SequenceEmpty", "SequenceConstruct")
def construct(site: Site, *items: Node, dtype: int = 1) -> Tensors:
    return items


@rule("SequenceLength")
def length_of(site: Site, items: Tensors) -> Node:
    return size_value(len(items))


@rule("SequenceAt")
def item_at(site: Site, items: Tensors, position: Node) -> Node:
    return items[_position(site, position, len(items))]


@rule("SequenceInsert")
def insert(site: Site, items: Tensors, item: Node, position: Node | None = None) -> Tensors:
    place = _position(site, position, len(items), is_gap=True) if position else len(items)
    return *items[:place], item, *items[place:]


@rule("SequenceErase")
def erase(site: Site, items: Tensors, position: Node | None = None) -> Tensors:
    place = _position(site, position or size_value(-1), len(items))
    return items[:place] + items[place + 1 :]


@rule("SplitToSequence")
def split(
    site: Site, x: Node, lengths: Node | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    if lengths and lengths.rank:
        return tuple(pieces(site, x, axis, site.lengths(lengths)))
    (each,), length = site.lengths(lengths or [1]), x.shape[normal_axis(axis, x.rank)]
    site.sizes.require(1, each, "its pieces would be empty")
    count = site.sizes.fixed((length + each - 1) // each)
    if count > limits.PIECES:
        raise UnsupportedError(f"it makes more than {limits.PIECES} tensors")
    parts = pieces(site, x, axis, [*[each] * (count - 1), length - each * (count - 1)][:count])
    return tuple(y if lengths or keepdims else select(y, axis, 0) for y in parts)


@rule("ConcatFromSequence")
def joined(site: Site, items: Tensors, *, axis: int, new_axis: int = 0) -> Node:
    return join(site, *(expand_dims(x, axis) if new_axis else x for x in items), axis=axis)


@rule("Optional", narrow="taken")
def optional(site: Site, x: Value = None, **kind: object) -> Value:
    return x


@rule("OptionalHasElement", narrow="taken")
def has_element(site: Site, x: Value = None) -> Node:
    return constant(x is not None, DType.bool)


@rule("OptionalGetElement", narrow="taken")
def element(site: Site, x: Value = None) -> Value:
    if x is None:
        raise GraphError("it is empty")
    return x
