"""Rewrites of products that save a CPU a pass over a matrix, or a part of the arithmetic."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace

from fusewright.graph.index import Axis, Size, axes_of, bind, coordinates, estimate, substitute
from fusewright.graph.nodes import Contract, Graph, Node, Placement, View, topological
from fusewright.graph.reductions import reduce
from fusewright.graph.simplify import simplify
from fusewright.graph.views import mosaic, narrow, transpose

# In elements. A smaller matrix is still in the cache, and shorter rows leave lanes empty.
_SMALLEST_MATRIX, _SHORTEST_ROW = 1 << 15, 32
# A smaller or shallower product gains less than its mirrored blocks cost to copy.
_SMALLEST_SYMMETRIC, _SHALLOWEST_SYMMETRIC = 256, 192
_BLOCK_ROWS, _ROW_MULTIPLE = 4, 16


def rewrite_products(graph: Graph) -> Graph:
    """Takes a simplified graph, and gives one."""
    products = [node for node in graph.nodes() if isinstance(node, Contract)]
    sharing = _sharing_a_matrix(products)
    if not sharing and not any(map(_symmetric_axes, products)):
        return graph

    def rewritten(old: Node, node: Node) -> Node:
        if not isinstance(node, Contract):
            return node
        if old in sharing:  # plain reductions fuse with one another
            return reduce("add", node.operands[0] * node.operands[1], node.axes, keepdims=True)
        axes = _symmetric_axes(node)
        return _lower_blocks_mirrored(node, *axes) if axes else node

    return simplify(graph.mapped(rewritten))


def _sharing_a_matrix(products: list[Contract]) -> set[Node]:
    """The products with vectors that can read one matrix together, as in `(a @ x) @ a`."""
    users: dict[Node, list[Contract]] = defaultdict(list)
    for product in products:
        if matrix := _matrix_of(product):
            users[matrix].append(product)
    found: set[Node] = set()
    for matrix, alike in users.items():
        for first, second in itertools.pairwise(alike):
            # A row's total can be used in the same pass. A column's is whole only after it.
            is_chain = _sums_rows(first, matrix) and not _sums_rows(second, matrix)
            if is_chain or first not in topological(second.operands):
                found |= {first, second}
    return found


def _matrix_of(product: Contract) -> Node | None:
    """The large matrix of floats that the product multiplies, all of it, with a vector."""
    points = product.operands[0].size
    is_plain = len(product.axes) == 1 and sum(n != 1 for n in product.shape) == 1
    if not is_plain or not product.dtype.is_float or estimate(points) < _SMALLEST_MATRIX:
        return None
    whole = [x for x in map(_source, product.operands) if x.size == points]
    is_stored = len(whole) == 1 and whole[0].rank == 2 and not whole[0].operands
    return whole[0] if is_stored and estimate(whole[0].shape[1]) >= _SHORTEST_ROW else None


def _source(node: Node) -> Node:
    return node.operands[0] if isinstance(node, View) else node


def _sums_rows(product: Contract, matrix: Node) -> bool:
    factor = next(x for x in product.operands if _source(x) is matrix)
    at = coordinates(factor.shape)
    return (factor.position if isinstance(factor, View) else at)[1] == at[product.axes[0]]


def _symmetric_axes(product: Contract) -> tuple[int, int] | None:
    """Two axes of the result that can be swapped, as in `x.T @ x`."""
    a, b = product.operands
    if not (isinstance(a, View) and isinstance(b, View) and a.operands == b.operands):
        return None
    if estimate(a.size) < _SHALLOWEST_SYMMETRIC * estimate(product.size):
        return None
    at, used = coordinates(a.shape), set[Axis]().union(*map(axes_of, a.position))
    long = [k for k, n in enumerate(product.shape) if estimate(n) >= _SMALLEST_SYMMETRIC]
    for i, j in itertools.combinations(long, 2):
        swapped = bind([at[i], at[j]], [at[j], at[i]])
        is_matrix_product = a.shape[i] == a.shape[j] and (at[i] in used) != (at[j] in used)
        if is_matrix_product and b.position == tuple(substitute(x, swapped) for x in a.position):
            return i, j
    return None


def _lower_blocks_mirrored(product: Contract, i: int, j: int) -> Node:
    """Computes each block of rows only as far as the diagonal."""
    size, rank = product.shape[i], product.rank
    height = size // (_BLOCK_ROWS * _ROW_MULTIPLE) * _ROW_MULTIPLE
    edges = [*(k * height for k in range(_BLOCK_ROWS)), size]
    swap = [{i: j, j: i}.get(axis, axis) for axis in range(rank)]

    def placed(axis: int, start: Size) -> Placement:
        return Placement(tuple(start if k == axis else 0 for k in range(rank)), (1,) * rank)

    pieces: list[tuple[Node, Placement]] = []
    for top, bottom in itertools.pairwise(edges):
        factors = [narrow(narrow(x, i, top, bottom - top), j, 0, bottom) for x in product.operands]
        shape = tuple(1 if k in product.axes else n for k, n in enumerate(factors[0].shape))
        rows = replace(product, shape=shape, operands=tuple(factors))
        pieces.append((rows, placed(i, top)))
        pieces.append((transpose(narrow(rows, j, 0, top), swap), placed(j, top)))
    return mosaic(product.shape, pieces, product.dtype)
