"""Matrix products and attention."""

from __future__ import annotations

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.rules.elementwise import scaled
from fusewright.frontends.torch.rules.registry import Site, Value, as_node, is_number, rule
from fusewright.graph.nodes import Node, size_value
from fusewright.operators.arithmetic import rsqrt
from fusewright.operators.attention import Attention
from fusewright.operators.products import matmul


@rule("mm", "bmm", "mv", "dot", has_library=True)
def product(site: Site, a: Node, b: Node, *_: object) -> Node:
    return matmul(a, site.aligned(b, [*a.shape[:-2], a.shape[-1], *[1] * min(b.rank - 1, 1)]))


@rule("addmm", "addmv", "baddbmm", has_library=True)
def add_product(
    site: Site, x: Node, a: Node, b: Node, *_: object, beta: Value = 1, alpha: Value = 1
) -> Node:
    if is_number(alpha, 0):
        raise UnsupportedError("with alpha=0, eager passes NaN on only for some types and sizes")
    result = scaled(site, product(site, a, b), alpha)
    return result if is_number(beta, 0) else result + scaled(site, site.operand(x), beta)


def _attention(
    site: Site,
    query: Node,
    key: Node,
    dropout: float,
    is_causal: bool,
    mask: Node | None,
    scale: float | None,
) -> Attention:
    if dropout:
        raise UnsupportedError("it has dropout")
    dtype = query.dtype.widened
    factor = rsqrt(size_value(query.shape[-1], dtype)) if scale is None else as_node(scale, dtype)
    key = site.aligned(key, [query.shape[0], 1, 1, query.shape[-1]])
    bias = mask and site.aligned(as_node(mask, dtype), [*query.shape[:-1], key.shape[-2]])
    return Attention(query, key, factor, bias, is_causal)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attend(
    site: Site,
    query: Node,
    key: Node,
    value: Node,
    dropout: float = 0.0,
    is_causal: bool = False,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> tuple[Node, Node]:
    attention = _attention(site, query, key, dropout, is_causal, attn_mask, scale)
    return attention.mix(site.aligned(value, [*attention.key.shape[:-1], 1]))


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradients(
    site: Site,
    gradient: Node,
    query: Node,
    key: Node,
    value: Node,
    mixed: Node,
    log_total: Node,
    dropout: float,
    is_causal: bool,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> tuple[Node, Node, Node]:
    attention = _attention(site, query, key, dropout, is_causal, attn_mask, scale)
    value = site.aligned(value, [*attention.key.shape[:-1], 1])
    return attention.gradients(gradient, value, mixed, log_total)


_GPU_ATTENTION = [
    f"_scaled_dot_product_{kind}_attention{direction}"
    for kind in ("flash", "efficient", "cudnn")
    for direction in ("", "_backward")
]


@rule(*_GPU_ATTENTION, has_library=True)
def gpu_attention(site: Site, *_: object, **__: object) -> Node:
    raise UnsupportedError("it exists only for GPUs")
