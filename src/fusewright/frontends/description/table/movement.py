"""Operators that only move elements."""

from __future__ import annotations

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.description.formulas import check_formulas
from fusewright.frontends.description.layouts import Layout, from_fractal, to_fractal
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.frontends.description.schema import Integer
from fusewright.graph.index import Size, exact_quotient, maximum, total, volume
from fusewright.graph.nodes import Node, cast
from fusewright.graph.views import (
    concatenate,
    narrow,
    normal_axis,
    pad,
    reshape,
    transpose,
    window,
)
from fusewright.operators import shapes


def _stated_shape(op: Operation) -> list[Size | None]:
    """The declared shape, with what the `shape` attribute adds to its unknown dimensions."""
    declared = op.declared_shape()
    stated = op.integers("shape", []) if None in declared else []
    if len(stated) != len(declared):
        return declared
    return [
        n if size is None and n >= 0 else size for size, n in zip(declared, stated, strict=True)
    ]


def filled_shape(op: Operation, like: Node | None = None) -> list[Size]:
    """The stated shape. An unknown dimension is that of `like`, counted from the end."""
    shape, stated = [], _stated_shape(op)
    for axis, size in enumerate(stated, -len(stated)):
        if size is not None:
            shape.append(size)
        elif like is not None and like.rank >= -axis:
            shape.append(like.shape[axis])
        else:
            raise GraphError(f"no input tells dimension {axis + len(stated)} of {op.result.label}")
    return shape


def crop(op: Operation, x: Node, shape: list[Size]) -> Node:
    """The leading corner of x."""
    if len(shape) != x.rank:
        raise GraphError(f"shape {list(x.shape)} cannot be cut to {shape}")
    for size, kept in zip(x.shape, shape, strict=True):
        for slack in (kept, size - kept):
            op.sizes.require(slack, f"shape {list(x.shape)} cannot be cut to {shape}")
    return window(x, [0] * x.rank, shape, [1] * x.rank)


def _open_size(elements: Size, known: Size) -> Size:
    """The dimension that a reshape leaves open, beside others that hold `known` elements."""
    exact = exact_quotient(elements, known) if known != 0 else 0
    return elements // maximum(known, 1) if exact is None else exact


@operator("Reshape EquivFormat", "x [shape]", "the same elements in the declared shape")
def reshape_as_declared(op: Operation, x: Node) -> Node:
    stated = _stated_shape(op)
    if stated.count(None) > 1:
        raise GraphError(f"the inputs leave more than one dimension of {op.result.label} open")
    known = volume(size for size in stated if size is not None)
    shape = [_open_size(x.size, known) if size is None else size for size in stated]
    if volume(shape) != x.size:
        message = f"shape {list(x.shape)} cannot be reshaped to {list(op.result.shape)}"
        x = op.sizes.conform(reshape(x, [x.size]), [volume(shape)], message)
    return reshape(x, shape)


@operator("ExpandDims", "x [axis]", "inserts a dimension of 1 at each `axis`")
def expand_dims(op: Operation, x: Node) -> Node:
    for axis in op.integers("axis"):
        x = shapes.expand_dims(x, axis)
    return x


@operator("Transpose", "x [perm]", "dimension i of the result is dimension `perm[i]` of x")
def permute(op: Operation, x: Node) -> Node:
    return transpose(x, op.integers("perm"))


@operator("BroadcastTo", "x [shape]", "broadcasts to the declared shape")
def broadcast(op: Operation, x: Node) -> Node:
    return op.sizes.stretch(reshape(x, ()) if x.size == 1 else x, filled_shape(op, x))


@operator("Tile", "x [multiples]", "repeats x, like `numpy.tile`")
def tile(op: Operation, x: Node) -> Node:
    return shapes.tile(x, op.integers("multiples"))


@operator("Concat", "x...", "joins the operands along `axis`")
def concat(op: Operation, *parts: Node) -> Node:
    axis = normal_axis(op.integer("axis", 0), parts[0].rank)
    check_formulas(total(size for part in parts for size in part.shape[axis : axis + 1]))
    fitted = []
    for part in parts:
        shape = (*parts[0].shape[:axis], *part.shape[axis : axis + 1], *parts[0].shape[axis + 1 :])
        message = f"{parts[0]} and {part} cannot be joined along axis {axis}"
        fitted.append(cast(op.sizes.conform(part, shape, message), op.dtype))
    return concatenate(fitted, axis)


@operator("Split", "x", "cuts x along `axis` into equal parts, one for each output")
def split(op: Operation, x: Node) -> list[Node]:
    axis, count = normal_axis(op.integer("axis", 0), x.rank), len(op.step.output_desc)
    size = x.shape[axis] // count
    op.sizes.equate(size * count, x.shape[axis], f"{x} does not split into {count} equal parts")
    return [narrow(x, axis, k * size, size) for k in range(count)]


@operator("PadAkg", "x", "puts `head[i]` and `tail[i]` elements of `pad_val` around dimension i")
def pad_ends(op: Operation, x: Node) -> Node:
    return pad(x, op.integers("head"), op.integers("tail"), op.scalar("pad_val", x.dtype))


@operator("Pad", "x", "pads with zeros: `paddings` has a pair of widths for each dimension")
def pad_pairs(op: Operation, x: Node) -> Node:
    pairs = op.setting("paddings", list[tuple[Integer, Integer]])
    return pad(x, [before for before, _ in pairs], [after for _, after in pairs])


@operator("UnPadAkg", "x", "drops `tail[i]` elements from the end of dimension i")
def unpad(op: Operation, x: Node) -> Node:
    tail = op.integers("tail")
    if len(tail) != x.rank:
        raise GraphError(f"tail needs {x.rank} entries, not {len(tail)}")
    return crop(op, x, [size - dropped for size, dropped in zip(x.shape, tail, strict=True)])


def _columns(op: Operation, *names: str) -> list[tuple[int, ...]]:
    """Entry i of each of several lists."""
    lists = [op.integers(name) for name in names]
    if len({len(entries) for entries in lists}) > 1:
        raise GraphError(f"{', '.join(names)} differ in length")
    return list(zip(*lists, strict=True))


@operator("Slice", "x [begin] [size]", "`size[i]` elements from `begin[i]`; -1 takes the rest")
def slice_box(op: Operation, x: Node) -> Node:
    for axis, (begin, size) in enumerate(_columns(op, "begin", "size")):
        x = shapes.slice_axis(x, axis, slice(begin, None))
        x = x if size == -1 else crop(op, x, [*x.shape[:axis], size, *x.shape[axis + 1 :]])
    return x


@operator("StridedSliceV2", "x [begin] [end] [axes] [strides]", "slices the listed axes")
def slice_axes(op: Operation, x: Node) -> Node:
    for axis, begin, end, step in _columns(op, "axes", "begin", "end", "strides"):
        x = shapes.slice_axis(x, axis, slice(begin, end, step))
    return x


@operator("StridedSlice", "x [begin] [end] [strides]", "TensorFlow's slice, with its five masks")
def strided_slice(op: Operation, x: Node) -> Node:
    entries = _columns(op, "begin", "end", "strides")
    no_begin, no_end, ellipses, new_axes, shrunk = (
        {k for k in range(len(entries)) if op.integer(f"{mask}_mask", 0) >> k & 1}
        for mask in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    skipped = x.rank - len(entries) + len(ellipses | new_axes)
    if len(ellipses) > 1 or skipped < 0:
        raise GraphError(f"the slice has too many entries or ellipses for rank {x.rank}")
    axis = 0
    for k, (begin, end, step) in enumerate(entries):
        if k in ellipses:
            axis += skipped
        elif k in new_axes:
            x, axis = shapes.expand_dims(x, axis), axis + 1
        elif k in shrunk:
            size = x.shape[axis]
            op.sizes.require(size - max(begin + 1, -begin), f"position {begin} is out of range")
            x = shapes.select(x, axis, size + begin if begin < 0 else begin)
        else:
            part = slice(None if k in no_begin else begin, None if k in no_end else end, step)
            x, axis = shapes.slice_axis(x, axis, part), axis + 1
    return x


def fractal_as_declared(op: Operation, x: Node) -> Node:
    """Matrices in FRACTAL_NZ, with the declared result's blocks."""
    rows, columns = op.result.shape[-2:] if len(op.result.shape) >= 4 else (16, 16)
    return to_fractal(x, rows, columns)


def without_padding(op: Operation, x: Node) -> Node:
    """Crops whole blocks to the declared shape."""
    shape = filled_shape(op, x)
    return crop(op, x, [*[1] * (x.rank - len(shape)), *shape])


@operator("TransData", "x", "from `src_format` to `dst_format`, one of which is FRACTAL_NZ")
def transform_fractal(op: Operation, x: Node) -> Node:
    source, target = (
        op.setting(name, str) == "FRACTAL_NZ" for name in ("src_format", "dst_format")
    )
    if source == target:
        raise UnsupportedError("exactly one of src_format and dst_format must be FRACTAL_NZ")
    return without_padding(op, from_fractal(x)) if source else fractal_as_declared(op, x)


@operator("LayoutTransform", "x", "from `src_format` to `dst_format`, such as NCHW to NCHW8c")
def transform_layout(op: Operation, x: Node) -> Node:
    source, target = (Layout.parse(op.setting(name, str)) for name in ("src_format", "dst_format"))
    if source.axes != target.axes:
        raise GraphError(f"the layouts {source.letters} and {target.letters} have different axes")
    result = target.pack(source.unpack(x))
    return without_padding(op, result) if source.blocks else result
