"""Index expressions as LLVM IR."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.backends.llvm.builder import I64, Function, Reg, Type
from fusewright.graph.index import Atom, Binary, Index, at_most, terms_of


def emit_index(fn: Function, index: Index, bound: Mapping[Atom, Reg], type: Type = I64) -> Reg:
    """`bound` holds the symbols and axes, each of `type` or a scalar to be spread over it."""
    result = fn.const(type, 0)
    for product, factor in terms_of(index).items():
        term = fn.const(type, 1)
        for atom in product:
            term = term * _emit_atom(fn, atom, bound, type)
        result = result + term * factor
    return result


def _emit_atom(fn: Function, atom: Atom, bound: Mapping[Atom, Reg], type: Type) -> Reg:
    if not isinstance(atom, Binary):
        return bound[atom].splat(type.lanes)
    left, right = (emit_index(fn, side, bound, type) for side in (atom.left, atom.right))
    if atom.name in ("min", "max"):
        return left.intrinsic("s" + atom.name, right)
    if not at_most(1, atom.right):  # a size of 0 must not trap
        right = right.intrinsic("smax", 1)
    if at_most(0, atom.left):
        return left.binary("udiv" if atom.name == "div" else "urem", right)
    # For a negative x, floor(x / d) = ~(~x / d).
    sign = left >> type.bits - 1
    quotient = (left ^ sign).binary("udiv", right) ^ sign
    return quotient if atom.name == "div" else left - quotient * right
