"""The kinds of FX node that compute no tensor."""

from __future__ import annotations

import operator

import torch
from torch import fx

aten = torch.ops.aten


def size_by_formula() -> int:
    """The target of a node that has only its example, from whose formula the driver computes it."""
    raise NotImplementedError


_SIZE_QUERIES = {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, size_by_formula}


def is_size_query(node: fx.Node) -> bool:
    return node.target in _SIZE_QUERIES


def is_view(node: fx.Node) -> bool:
    """Whether it is a view, a list of views, or one out of such a list."""
    whole = node.args[0] if node.target is operator.getitem else node
    return makes_views(whole.target)


def makes_views(target: object) -> bool:
    """`_unsafe_view` does, though its schema hides that from autograd."""
    is_declared = isinstance(target, torch._ops.OpOverload) and target.is_view
    return is_declared or target is aten._unsafe_view.default


def is_as_strided(node: fx.Node) -> bool:
    """Whether it counts from the start of a storage, and so may reach outside its argument."""
    return node.op.startswith("call") and "as_strided" in str(node.target)


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.args[0]
    return node
