"""Writes each node of a graph as operators."""

from __future__ import annotations

import math
from typing import Any

from fusewright.errors import UnsupportedError
from fusewright.frontends.description.writer import expansions
from fusewright.frontends.description.writer.builder import Builder, Tensor, integers
from fusewright.frontends.description.writer.views import write_index, write_view
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, volume
from fusewright.graph.nodes import (
    Constant,
    Contract,
    Elementwise,
    Gather,
    Iota,
    Mosaic,
    Node,
    Reduce,
    Scan,
    Scatter,
    View,
    broadcast_shapes,
    cast,
    size_value,
    topological,
)
from fusewright.graph.reductions import reduce, scan
from fusewright.operators.arithmetic import clip
from fusewright.operators.indexing import flat_scatter

_SAME_NAME = (
    "add sub mul pow neg abs exp expm1 log sqrt erf tanh sin cos asin atan asinh acosh atan2"
)
_NUMERIC = {name: name.capitalize() for name in f"{_SAME_NAME} floor round select cast".split()} | {
    "div": "RealDiv",
    "rem": "Mod",
    "max": "Maximum",
    "min": "Minimum",
    "acos": "ACos",
    "eq": "Equal",
    "ne": "NotEqual",
    "lt": "Less",
    "le": "LessEqual",
}
_LOGICAL = _NUMERIC | {
    **dict.fromkeys(("and", "min"), "LogicalAnd"),
    **dict.fromkeys(("or", "max"), "LogicalOr"),
    "not": "LogicalNot",
    "xor": "NotEqual",
}
_REDUCERS = {"add": "Sum", "mul": "Prod", "max": "Max", "min": "Min"}


class NodeWriter:
    """A node's tensor may have dimensions of 1 that have yet to be broadcast, or be a literal."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.tensors: dict[Node, Tensor] = {}
        self._whole: dict[Node, Tensor] = {}

    def narrow(self, node: Node) -> Tensor:
        if node not in self.tensors:
            for needed in topological([node]):
                if needed not in self.tensors:
                    self.tensors[needed] = self._write(needed)
        return self.tensors[node]

    def whole(self, node: Node) -> Tensor:
        if node not in self._whole:
            self._whole[node] = self.builder.broadcast(self.narrow(node), node.shape)
        return self._whole[node]

    def _write(self, node: Node) -> Tensor:
        builder = self.builder
        match node:
            case Constant():
                return builder.number(node.value, node.dtype)
            case Iota():
                return write_index(builder, node.index, node.rank)
            case Elementwise():
                return self._elementwise(node)
            case View():
                return write_view(builder, self.whole(node.operands[0]), node.shape, node.position)
            case Mosaic():
                return self._mosaic(node)
            case Contract():
                return self._product(node)
            case Reduce() | Scan() if node.dtype is DType.bool:
                numbers = cast(node.operands[0], DType.float32)
                if isinstance(node, Scan):
                    return self.narrow(scan(node.reducer, numbers, node.axis) > 0)
                return self.narrow(reduce(node.reducer, numbers, node.axes, keepdims=True) > 0)
            case Reduce():
                return self._reduce(node)
            case Scan() if node.reducer in ("add", "mul"):
                operands = [self.whole(node.operands[0]), integers([node.axis])]
                name = f"Cum{_REDUCERS[node.reducer]}"
                return builder.op(name, operands, node.shape, exclusive=False, reverse=False)
            case Gather():
                last = size_value(node.operands[0].shape[node.axis] - 1)
                inside = clip(node.operands[1], 0, last)  # a description would read 0 outside
                source, indices = map(self.whole, (node.operands[0], inside))
                shape = (*source.shape[: node.axis], *indices.shape, *source.shape[node.axis + 1 :])
                return builder.reshape(
                    builder.op("Gather", [source, indices, integers([node.axis])], shape),
                    node.shape,
                )
            case Scatter(is_elementwise=True):
                return self.whole(flat_scatter(node))
            case Scatter() if node.reducer == "add" and node.axis == 0:
                base, indices, updates = map(self.whole, node.operands)
                count = volume(indices.shape)
                rows = (
                    builder.reshape(indices, (count, 1)),
                    builder.reshape(updates, (count, *base.shape[1:])),
                )
                return builder.op("TensorScatterAdd", [base, *rows], node.shape)
        raise UnsupportedError(
            f"descriptions have no operator for this {type(node).__name__.lower()}"
        )

    def _elementwise(self, node: Elementwise) -> Tensor:
        primitive, dtype = node.primitive, node.operands[-1].dtype
        names = _LOGICAL if dtype is DType.bool else _NUMERIC
        if primitive in expansions.FLOAT_FORMULAS:
            return self.narrow(expansions.FLOAT_FORMULAS[primitive](*node.operands))
        if primitive not in names:
            raise UnsupportedError(f"descriptions have no operator for {primitive} on {dtype}")
        operands = list(map(self.narrow, node.operands))
        shape = broadcast_shapes(*(x.shape for x in operands))
        if primitive == "select":  # AKG lines a smaller condition up with the first dimension
            operands[0] = self.builder.broadcast(operands[0], shape)
        attributes = {"dst_type": node.dtype.name} if primitive == "cast" else {}
        return self.builder.op(names[primitive], operands, shape, node.dtype, **attributes)

    def _reduce(self, node: Reduce) -> Tensor:
        operands = [self.whole(node.operands[0]), integers(node.axes)]
        flags = {"keep_dims": True} | ({"skip_mode": False} if node.reducer == "add" else {})
        return self.builder.op(
            f"Reduce{_REDUCERS[node.reducer]}", operands, node.shape, None, **flags
        )

    def _mosaic(self, node: Mosaic) -> Tensor:
        first, *others = node.operands
        fills = {repr(x.value) if isinstance(x, Constant) else None for x in others}
        around = expansions.margins(node, first, node.placements[0])
        fill = getattr(others[0], "value", math.nan)
        if around and not node.is_layered and len(fills) == 1 and math.isfinite(fill):
            head, tail = around
            return self.builder.op(
                "PadAkg", [self.whole(first)], node.shape, head=head, tail=tail, pad_val=fill
            )
        cut = [
            k for k, size in enumerate(node.shape) if any(x.shape[k] != size for x in node.operands)
        ]
        if len(cut) > 1 or node.is_layered:
            return self.narrow(expansions.as_selections(node))
        (axis,) = cut
        by_start = {p.starts[axis]: x for x, p in zip(node.operands, node.placements, strict=True)}
        parts: list[Tensor] = []
        while len(parts) < len(by_start):
            parts.append(self.whole(by_start[sum(x.shape[axis] for x in parts)]))
        return self.builder.op("Concat", parts, node.shape, axis=axis)

    def _product(self, node: Contract) -> Tensor:
        builder, full = self.builder, node.operands[0].shape
        a, b = map(self.narrow, node.operands)
        in_a, in_b = ({k for k in range(-len(x.shape), 0) if x.shape[k] != 1} for x in (a, b))
        inner = {k - node.rank for k in node.axes}
        batch, rows, columns = (in_a & in_b) - inner, in_a - in_b, in_b - in_a
        if not (rows and columns and inner <= in_a & in_b):
            return self.narrow(
                reduce("add", node.operands[0] * node.operands[1], node.axes, keepdims=True)
            )

        def grouped(*groups: set[int]) -> tuple[list[int], list[Size]]:
            """All the axes in an order that has these groups last, and the size of each group."""
            listed = [k + node.rank for group in groups for k in sorted(group)]
            order = [k for k in range(node.rank) if k not in listed] + listed
            return order, [volume(full[k] for k in group) for group in groups if group]

        matrices, settings = [], dict[str, Any](dst_type=node.dtype.name)
        for side, x, groups in (("a", a, (batch, rows, inner)), ("b", b, (batch, inner, columns))):
            order, shape = grouped(*groups)
            padded = builder.reshape(x, (*[1] * (node.rank - len(x.shape)), *x.shape))
            matrix = builder.reshape(builder.transpose(padded, order), shape)
            stored, turn = builder.before_transpose(matrix)
            settings[f"transpose_{side}"] = is_turned = turn in ([1, 0], [0, 2, 1])
            matrices.append(stored if is_turned else matrix)
        order, shape = grouped(batch, rows, columns)
        product = builder.op(
            "BatchMatMul" if batch else "MatMul", matrices, shape, None, **settings
        )
        sizes = [full[k] if k - node.rank in batch | rows | columns else 1 for k in order]
        return builder.transpose(
            builder.reshape(product, sizes), sorted(range(node.rank), key=order.__getitem__)
        )
