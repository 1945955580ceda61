"""Matrix products and Einstein sums."""

from __future__ import annotations

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx.rules.registry import MICROSOFT, Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, cast
from fusewright.operators.arithmetic import widen
from fusewright.operators.einsum import einsum, read_equation
from fusewright.operators.products import matmul
from fusewright.operators.shapes import move_axis

_MOST_OPERANDS = 32  # the order of an Einstein sum takes cubic time to choose


def product(site: Site, a: Node, b: Node) -> Node:
    """For halves the result is float32."""
    sizes = site.sizes
    if not a.rank or not b.rank:
        raise GraphError("a scalar has no matrix product")
    depth = min(a.shape[-1], b.shape[-min(b.rank, 2)], key=lambda size: not isinstance(size, int))
    batch = sizes.common(a.shape[:-2], b.shape[:-2])
    a = sizes.conform(a, [*[None] * (a.rank - 1), depth])
    b = sizes.conform(b, [*[None] * (b.rank - 2), depth, None][: b.rank])
    a, b = (sizes.toward(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return matmul(a, b)


def _turned(x: Node, is_turned: int) -> Node:
    return move_axis(x, -1, -2) if is_turned and x.rank > 1 else x


def _scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else (x if x.dtype.is_float else cast(x, DType.float64)) * factor


@rule("MatMul")
def multiply(site: Site, a: Node, b: Node) -> Node:
    return cast(product(site, a, b), a.dtype)


@rule("Gemm", since=7)
def multiply_and_add(site: Site, a: Node, b: Node, c: Node | None = None, **flags: float) -> Node:
    if b.rank != 2:
        raise GraphError("its second input must be a matrix")
    y = _flagged_product(site, a, b, flags)
    if c is not None and flags.get("beta", 1):
        addend = _scaled(widen(site.sizes.toward(c, y.shape)), flags.get("beta", 1))
        common = max(y.dtype, addend.dtype, key=lambda dtype: dtype.is_float)
        y = cast(y, common) + cast(addend, common)
    return cast(y, a.dtype)


@rule(f"{MICROSOFT}FusedMatMul")
def multiply_turned(site: Site, a: Node, b: Node, **flags: float) -> Node:
    if flags.get("transBatchA") or flags.get("transBatchB"):
        raise UnsupportedError("it transposes its batches")
    return cast(_flagged_product(site, a, b, flags), a.dtype)


def _flagged_product(site: Site, a: Node, b: Node, flags: dict[str, float]) -> Node:
    a, b = _turned(a, int(flags.get("transA", 0))), _turned(b, int(flags.get("transB", 0)))
    return _scaled(product(site, a, b), flags.get("alpha", 1))


@rule("Einsum")
def einstein_sum(site: Site, *operands: Node, equation: str) -> Node:
    if len(operands) > _MOST_OPERANDS:
        raise UnsupportedError(f"it has more than {_MOST_OPERANDS} operands")
    labels, kept = read_equation(equation, [x.rank for x in operands])
    sizes: dict[object, Size] = {}
    for x, own in zip(operands, labels, strict=True):
        for label, size in zip(own, x.shape, strict=True):
            (sizes[label],) = site.sizes.common((sizes.get(label, 1),), (size,))
    terms = [
        (widen(site.sizes.toward(x, tuple(sizes[label] for label in own))), own)
        for x, own in zip(operands, labels, strict=True)
    ]
    return cast(einsum(terms, kept), operands[0].dtype)
