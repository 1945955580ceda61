"""Turns PyTorch's symbolic integers into sizes, and knows where a call finds each symbol."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy import functions

from fusewright.errors import UnsupportedError
from fusewright.graph.index import Size, Symbol, at_most, maximum, minimum, total, volume

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


@dataclass(frozen=True)
class Source:
    """The value of a node or, with a `method`, what that method of the tensor gives for `axis`."""

    node: fx.Node
    method: str | None = None
    axis: int = 0


class Sizes:
    def __init__(self) -> None:
        self.sources: dict[sympy.Symbol, Source] = {}
        self.symbols: dict[sympy.Symbol, Symbol] = {}
        self._known: dict[sympy.Expr, Size] = {}

    def bind(self, node: fx.Node) -> None:
        """Notes the symbols that can be read off a value that PyTorch holds."""
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            self._bind(value, Source(node))
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
            for method in ("size", "stride"):
                for axis, number in enumerate(getattr(value, method)()):
                    if isinstance(number, torch.SymInt):
                        self._bind(number, Source(node, method, axis))

    def _bind(self, number: torch.SymInt, source: Source) -> None:
        symbol = expression(number)
        if not isinstance(symbol, sympy.Symbol) or symbol in self.sources:
            return
        self.sources[symbol] = source
        least, hint = number.node.shape_env.bound_sympy(symbol).lower, number.node.hint
        if least >= 0:
            typical = () if hint is None else (int(hint),)
            self.symbols[symbol] = Symbol(len(self.symbols), int(least), *typical)

    def is_bound(self, number: Any) -> bool:
        """Whether a call can work it out from the sources."""
        return bool(expression(number).free_symbols <= self.sources.keys())

    def size(self, number: int | torch.SymInt | sympy.Expr) -> Size:
        if isinstance(number, int):
            return number
        formula = expression(number)
        if formula not in self._known:
            self._known[formula] = self._convert(formula)
        return self._known[formula]

    def stride(self, number: int | torch.SymInt) -> Size:
        """PyTorch counts an empty dimension as 1 in strides, which then address nothing."""
        if isinstance(number, int):
            return number
        return self.size(
            expression(number).replace(
                lambda part: isinstance(part, functions.Max | sympy.Max) and part.args[0] == 1,
                lambda part: part.func(*part.args[1:]),
            )
        )

    def _convert(self, formula: sympy.Expr) -> Size:
        if isinstance(formula, sympy.Integer):
            return int(formula)
        if formula in self.symbols:
            return self.symbols[formula]
        parts = [self.size(part) for part in formula.args]
        match formula, parts:
            case sympy.Add(), _:
                return total(parts)
            case sympy.Mul(), _:
                return volume(parts)
            case sympy.Pow() | functions.PowByNatural(), [base, int(power)] if power >= 0:
                return volume([base] * power)
            case functions.FloorDiv(), [dividend, divisor] if at_most(1, divisor):
                return dividend // divisor
            case functions.Mod() | functions.PythonMod(), [dividend, divisor] if at_most(
                1, divisor
            ):
                return dividend % divisor
            case functions.Max() | sympy.Max(), _:
                return functools.reduce(maximum, parts)
            case functions.Min() | sympy.Min(), _:
                return functools.reduce(minimum, parts)
        raise UnsupportedError(f"{formula} cannot serve as a size")


def expression(number: Any) -> sympy.Expr:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)
