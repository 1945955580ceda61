"""Index expressions as LLVM IR."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping

from fusewright.graph.index import (
    Atom,
    Binary,
    Expr,
    Index,
    Product,
    Size,
    at_most,
    binaries,
    terms_of,
)
from fusewright.llvm.builder import F64, I64, Function, Reg, Type
from fusewright.system.memos import memoised

# Half of what an int64 holds, which leaves room for rounding a size up to whole tiles.
_LARGEST_SIZE = 2.0**62


def emit_index(fn: Function, index: Index, bound: Mapping[Atom, Reg], type: Type = I64) -> Reg:
    """`bound` holds the symbols and axes, each of `type` or a scalar to be spread over it."""
    if not isinstance(index, Expr):
        return fn.const(type, index)
    if isinstance(index, Atom) and not isinstance(index, Binary):
        return bound[index].splat(type.lanes)
    key = " ".join([index.key, str(type), *[bound[leaf].ref for leaf in index.sorted_leaves]])
    if isinstance(index, Binary):
        return fn.shared(key, lambda: _emit_binary(fn, index, bound, type))
    return fn.shared(key, lambda: _emit_sum(fn, index, bound, type))


def _emit_sum(fn: Function, index: Expr, bound: Mapping[Atom, Reg], type: Type) -> Reg:
    result: Reg | None = None
    for product, factor in terms_of(index).items():
        atoms = [emit_index(fn, atom, bound, type) for atom in product]
        term = functools.reduce(operator.mul, atoms) * factor if atoms else fn.const(type, factor)
        result = term if result is None else result + term
    return result or fn.const(type, 0)


def emit_fits(fn: Function, sizes: Iterable[Size], bound: Mapping[Atom, Reg]) -> Reg:
    """Whether all of these can be worked out in 64 bits.

    The magnitudes of all their terms, nested ones too, are summed in floats, which do not wrap.
    """
    factors: dict[Product, int] = {}
    for size in dict.fromkeys(sizes):
        for part in (size, *(side for x in binaries(size) for side in (x.left, x.right))):
            for product, factor in terms_of(part).items():
                factors[product] = max(abs(factor), factors.get(product, 0))
    factors.pop((), None)  # the end of a slice may be the largest integer
    magnitude = fn.const(F64, 0.0)
    for product, factor in factors.items():
        term = fn.const(F64, float(factor))
        for atom in product:
            term *= emit_index(fn, atom, bound).convert("sitofp", F64)
        magnitude += term.intrinsic("fabs")
    return magnitude < _LARGEST_SIZE


@memoised(1024)  # the sizes of chunks and blocks recur in every index of a kernel
def _is_at_least(index: Index, least: int) -> bool:
    return at_most(least, index)


def _emit_binary(fn: Function, atom: Binary, bound: Mapping[Atom, Reg], type: Type) -> Reg:
    left, right = (emit_index(fn, side, bound, type) for side in (atom.left, atom.right))
    if atom.name in ("min", "max"):
        return left.intrinsic("s" + atom.name, right)
    if not _is_at_least(atom.right, 1):  # a size of 0 must not trap
        right = right.intrinsic("smax", 1)
    if _is_at_least(atom.left, 0):
        return left.binary("udiv" if atom.name == "div" else "urem", right)
    # For a negative x, floor(x / d) = ~(~x / d).
    sign = left >> type.bits - 1
    quotient = (left ^ sign).binary("udiv", right) ^ sign
    return quotient if atom.name == "div" else left - quotient * right
