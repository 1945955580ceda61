"""Writes the body of an MLIR function: scopes, constants, loops and index arithmetic."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import Atom, Axis, Binary, Index, at_most, terms_of


@dataclass(frozen=True)
class Named:
    """An SSA value and its type."""

    name: str
    type: str

    def __str__(self) -> str:
        return f"{self.name} : {self.type}"


def element_type(dtype: DType) -> str:
    if dtype is DType.bool:
        return "i1"
    return "bf16" if dtype is DType.bfloat16 else f"{dtype.kind}{dtype.bits}"


def memref_type(
    dtype: DType,
    shape: Sequence[Index],
    space: str,
    strides: Sequence[Index] = (),
    offset: int | None = None,
) -> str:
    """Dense, unless `strides` are given; an `offset` of None is then a dynamic one.

    `space` is gm (global memory) or ub (the unified buffer).
    """
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
    start = "?" if offset is None else offset
    layout = f", strided<{list(strides)}, offset: {start}>" if strides else ""
    return f"memref<{sizes}{element_type(dtype)}{layout}, #hivm.address_space<{space}>>"


def listed(values: Sequence[Named]) -> str:
    return f"{', '.join(x.name for x in values)} : {', '.join(x.type for x in values)}"


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()
        # Axes and pure operations, for each region that is open.
        self._scopes: ChainMap[Hashable, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes.maps) + text)

    def value(self, operation: str) -> str:
        name = f"%{next(self._numbers)}"
        self.line(f"{name} = {operation}")
        return name

    def pure(self, operation: str) -> str:
        if operation not in self._scopes:
            self._scopes[operation] = self.value(operation)
        return self._scopes[operation]

    def bind(self, axis: Axis, name: str) -> None:
        self._scopes[axis] = name

    @contextmanager
    def loop(self, axis: Axis, start: Index, stop: Index, step: int = 1) -> Iterator[None]:
        first, end, by = (self.index(index) for index in (start, stop, step))
        name = f"%{next(self._numbers)}"
        self.line(f"scf.for {name} = {first} to {end} step {by} {{")
        self._scopes = self._scopes.new_child({axis: name})
        yield
        self._scopes = self._scopes.parents
        self.line("}")

    def constant(self, dtype: DType, number: Number) -> Named:
        literal = str(int(number)) if dtype.is_integer else _bits(dtype, number)
        kind = element_type(dtype)
        return Named(self.pure(f"arith.constant {literal} : {kind}"), kind)

    def arithmetic(self, operation: str, left: str, right: str) -> str:
        return self.pure(f"arith.{operation} {left}, {right} : index")

    def index(self, index: Index) -> str:
        if isinstance(index, int):
            return self.pure(f"arith.constant {index} : index")
        terms = []
        for product, factor in terms_of(index).items():
            factors = [self._atom(atom) for atom in product]
            factors += [self.index(factor)] if factor != 1 or not product else []
            terms.append(functools.reduce(functools.partial(self.arithmetic, "muli"), factors))
        return functools.reduce(functools.partial(self.arithmetic, "addi"), terms)

    def mixed(self, indices: Sequence[Index]) -> str:
        """A list in which constants stand as they are."""
        return f"[{', '.join(str(i) if isinstance(i, int) else self.index(i) for i in indices)}]"

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Binary):
            return self._scopes[atom]
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.name in ("min", "max"):
            return self.arithmetic(f"{atom.name}si", left, right)
        quotient = self.arithmetic("divsi" if at_most(0, atom.left) else "floordivsi", left, right)
        if atom.name == "div":
            return quotient
        return self.arithmetic("subi", left, self.arithmetic("muli", quotient, right))


def _bits(dtype: DType, number: Number) -> str:
    """MLIR has no other way to spell an infinity or a NaN."""
    return f"0x{int(np.array(number, dtype.numpy).view(f'u{dtype.itemsize}')):0{dtype.bits // 4}X}"
