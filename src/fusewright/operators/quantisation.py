"""Quantised tensors: integers that stand for `(integer - zero_point) * scale`.

There are no quantised products here. Give `matmul` or `convolution` the results of `centred` for
an exact int32 product, or those of `dequantise` for a real one. Either multiplies in 8 bits where
both sides allow it (see `integer_products`), and otherwise widens each weight as it is used.
Scales and zero points broadcast against the integers: `along_axis` shapes them.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape, Size, ceil_div, coordinates
from fusewright.graph.nodes import (
    Elementwise,
    Graph,
    Node,
    Operand,
    apply,
    cast,
    constant,
    iota,
    view,
    where,
    with_operands,
)
from fusewright.graph.reductions import reduce
from fusewright.graph.views import narrow, normal_axis, reshape, transpose
from fusewright.operators.arithmetic import equal, widen
from fusewright.operators.integer_products import Dequantised, is_a
from fusewright.operators.products import matmul
from fusewright.operators.shapes import expand_dims, merge_axes


@dataclass(frozen=True, eq=False, repr=False)
class Saturated(Elementwise):
    """A cast of floats that are whole numbers, and that the integer type can hold."""


def along_axis(values: Node, shape: Shape, axis: int, block: int = 0) -> Node:
    """Scales or zero points, ready to broadcast against a tensor of `shape`.

    There is one for the whole tensor, or one for each position along `axis`. With a `block`, they
    have the tensor's rank, and each serves that many positions along the axis.
    """
    if values.size == 1:
        return reshape(values, ())
    axis = normal_axis(axis, len(shape))
    expected = (*shape[:axis], ceil_div(shape[axis], block), *shape[axis + 1 :]) if block else None
    if values.shape != (expected or (shape[axis],)):
        raise GraphError(f"{values} does not fit axis {axis} of the shape {list(shape)}")
    if not block:
        return reshape(values, (shape[axis], *[1] * (len(shape) - axis - 1)))
    at = list(coordinates(shape))
    at[axis] //= block
    return view(values, shape, at)


def saturate(
    x: Node, zero_point: Node | None, dtype: DType, limits: tuple[Operand, Operand] | None = None
) -> Node:
    """Rounds x, ties to even, adds the zero point, and clips to `limits` or to those of `dtype`.

    NaN becomes the least value.
    """
    whole = apply("round", widen(x))
    if dtype.bits > 16:  # float32 cannot hold the limits
        whole = cast(whole, DType.float64)
    if zero_point is not None:
        whole += cast(zero_point, whole.dtype)
    least, greatest = limits or dtype.limits
    whole = where(whole > least, whole, least)  # each selection is one instruction on x86
    clipped = where(whole < greatest, whole, greatest)
    return Saturated(clipped.shape, dtype, (clipped,), "cast")


def without_round_trips(graph: Graph) -> Graph:
    """Where integers are only dequantised again, they stay floats: no bit of the result changes."""
    nodes = graph.nodes()
    readers = Counter(itertools.chain(graph.roots, *(set(node.operands) for node in nodes)))
    new: dict[Node, Node] = {}
    for node in nodes:
        made = new[node] = with_operands(node, (new[x] for x in node.operands))
        if isinstance(node, Dequantised) and (found := _round_trip(node.operands[0], readers)):
            whole, zero_point = (cast(new[x], node.dtype) for x in found)
            new[node] = (whole + (0 - zero_point)) * made.operands[1]
    return graph.remapped(new)


def _round_trip(x: Node, readers: Mapping[Node, int]) -> tuple[Node, Node] | None:
    """The floats behind `cast(centred(saturate(...), zero_point))`, and the zero point."""
    path = [x]
    for primitive in ("cast", "sub", "cast"):
        if not is_a(path[-1], primitive):
            return None
        path.append(path[-1].operands[0])
    integers = path[-1]
    is_alone = all(readers[node] == 1 for node in path)
    if isinstance(integers, Saturated) and integers.dtype.bits <= 16 and is_alone:
        return integers.operands[0], path[1].operands[1]
    return None


def quantise(
    x: Node,
    scale: Node,
    zero_point: Node | None,
    dtype: DType,
    limits: tuple[Operand, Operand] | None = None,
) -> Node:
    """ONNX's QuantizeLinear. Integers of 4 bits are an 8-bit `dtype` with narrower `limits`."""
    return saturate(x / cast(scale, x.dtype), zero_point, dtype, limits)


def range_with_zero(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """The least and the greatest of 0 and the elements along `axes`, which stay as ones."""
    least, greatest = (apply(end, reduce(end, x, axes, True), 0) for end in ("min", "max"))
    return least, greatest


def quantise_by_range(x: Node) -> tuple[Node, Node, Node]:
    """ONNX's DynamicQuantizeLinear: uint8 values, and the scale and zero point that span x."""
    least, greatest = (reshape(end, ()) for end in range_with_zero(x, range(x.rank)))
    scale = where(equal(least, greatest), 1, (greatest - least) / 255)
    zero_point = saturate(-least / scale, None, DType.uint8)
    return quantise(x, scale, zero_point, DType.uint8), scale, zero_point


def centred(integers: Node, zero_point: Node | None) -> Node:
    """`integers - zero_point` in int32."""
    wide = cast(integers, DType.int32)
    return wide if zero_point is None else wide - cast(zero_point, DType.int32)


def dequantise(integers: Node, scale: Node, zero_point: Node | None = None) -> Node:
    """In the scale's type. The zero point may be a float."""
    factor = widen(scale)
    if zero_point is not None and zero_point.dtype.is_float:
        difference = cast(integers, factor.dtype) - cast(zero_point, factor.dtype)
    else:
        difference = cast(centred(integers, zero_point), factor.dtype)
    real = difference * factor
    return cast(Dequantised(real.shape, real.dtype, real.operands, "mul"), scale.dtype)


def unpack(packed: Node, bits: int, count: Size, is_signed: bool = False) -> Node:
    """The first `count` integers in each row of bytes, lowest bits first, as uint8 or int8."""
    if packed.dtype.bits != 8 or bits not in (1, 2, 4, 8):
        raise GraphError(f"{packed} cannot hold integers of {bits} bits")
    octets = expand_dims(cast(packed, DType.int32), -1)
    first_bit = iota((8 // bits,), 0, DType.int32) * bits
    if is_signed:
        fields = cast(
            apply("shr", apply("shl", octets, 32 - bits - first_bit), 32 - bits), DType.int8
        )
    else:
        fields = cast(apply("shr", octets, first_bit) & (1 << bits) - 1, DType.uint8)
    return narrow(merge_axes(fields, -2), -1, 0, count)


def packed_matmul(
    x: Node,
    packed: Node,
    scales: Node,
    zero_points: Node | None = None,
    bits: int = 4,
    precision: DType | None = None,
) -> Node:
    """ONNX's MatMulNBits: x times the transpose of `packed[outputs, blocks, bytes of a block]`.

    Each block has a scale and a zero point, which is by default the middle of the range. Integer
    zero points are packed too, in whole bytes for each output. For halves the result is float32.
    Both factors are rounded to `precision`, if it is given.
    """
    outputs, blocks, octets = packed.shape
    block, depth = octets * 8 // bits, x.shape[-1]
    if not isinstance(block, int) or ceil_div(depth, block) != blocks:
        raise GraphError(f"{packed} does not hold rows of {depth} weights of {bits} bits")
    integers = unpack(merge_axes(packed, 1), bits, depth)

    def for_each_weight(values: Node) -> Node:
        return along_axis(reshape(values, (outputs, blocks)), integers.shape, 1, block)

    if zero_points is None:
        zero_point = constant(1 << bits - 1, DType.int32)
    elif zero_points.dtype.is_float:
        zero_point = for_each_weight(zero_points)
    else:
        rows = reshape(zero_points, (outputs, ceil_div(blocks * bits, 8)))
        zero_point = for_each_weight(unpack(rows, bits, blocks))
    weights = dequantise(integers, widen(for_each_weight(scales)), zero_point)
    if precision:
        x, weights = cast(x, precision), cast(weights, precision)
    return matmul(x, transpose(weights, (1, 0)))
