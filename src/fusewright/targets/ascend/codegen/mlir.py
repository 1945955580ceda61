"""Writes the body of an MLIR function: scopes, constants, loops and index arithmetic."""

from __future__ import annotations

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import (
    Atom,
    Axis,
    Binary,
    Index,
    Size,
    at_most,
    maximum,
    terms_of,
    unflatten,
    volume,
)

_FIRST_AXIS = 1 << 20  # a number that no kernel's axes have


@dataclass(frozen=True)
class Named:
    """An SSA value and its type."""

    name: str
    type: str

    def __str__(self) -> str:
        return f"{self.name} : {self.type}"


@dataclass(frozen=True)
class Memref:
    """A dense array in one of a core's own memories."""

    name: str
    dtype: DType
    shape: Sequence[int]
    space: str | None

    @property
    def whole(self) -> Named:
        return Named(self.name, memref_type(self.dtype, self.shape, self.space))


def element_type(dtype: DType) -> str:
    if dtype is DType.bool:
        return "i1"
    return "bf16" if dtype is DType.bfloat16 else f"{dtype.kind}{dtype.bits}"


def memref_type(
    dtype: DType,
    shape: Sequence[Index],
    space: str | None,
    strides: Sequence[Index] = (),
    offset: Index | None = None,
) -> str:
    """Dense, unless `strides` are given; an `offset` of None is then a dynamic one.

    `space` is gm (global memory) or ub (the unified buffer). None leaves it to the vendor's passes.
    """
    start = "?" if offset is None else _static(offset)
    layout = f", strided<[{', '.join(map(_static, strides))}], offset: {start}>" if strides else ""
    place = f", #hivm.address_space<{space}>" if space else ""
    return f"memref<{_elements(dtype, shape)}{layout}{place}>"


def tensor_type(dtype: DType, shape: Sequence[Index]) -> str:
    return f"tensor<{_elements(dtype, shape)}>"


def _elements(dtype: DType, shape: Sequence[Index]) -> str:
    return "x".join([*map(_static, shape), element_type(dtype)])


def _static(index: Index) -> str:
    return str(index) if isinstance(index, int) else "?"


def listed(values: Sequence[Named]) -> str:
    return f"{', '.join(x.name for x in values)} : {', '.join(x.type for x in values)}"


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self._axes = itertools.count(_FIRST_AXIS)
        # Axes and pure operations, for each region that is open.
        self._scopes: ChainMap[Hashable, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes.maps) + text)

    def name(self) -> str:
        return f"%{next(self._numbers)}"

    def value(self, operation: str) -> str:
        name = self.name()
        self.line(f"{name} = {operation}")
        return name

    def pure(self, operation: str) -> str:
        if operation not in self._scopes:
            self._scopes[operation] = self.value(operation)
        return self._scopes[operation]

    def bind(self, atom: Atom, name: str) -> None:
        self._scopes[atom] = name

    def axis(self, extent: Size) -> Axis:
        """One that is in use nowhere else."""
        return Axis(next(self._axes), extent)

    @contextmanager
    def region(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(opening)
        self._scopes = self._scopes.new_child()
        yield
        self._scopes = self._scopes.parents
        self.line(closing)

    @contextmanager
    def loop(
        self, axis: Axis, start: Index = 0, stop: Index | None = None, step: int = 1
    ) -> Iterator[Axis]:
        first, end, by = map(self.index, (start, axis.extent if stop is None else stop, step))
        name = self.name()
        with self.region(f"scf.for {name} = {first} to {end} step {by} {{"):
            self.bind(axis, name)
            yield axis

    @contextmanager
    def carrying(self, axis: Axis, first: Named) -> Iterator[tuple[Named, Named]]:
        """A loop whose body yields a value for the next round. Gives the value that a round starts
        with, and the one that the loop ends with."""
        start, end, step = map(self.index, (0, axis.extent, 1))
        name, held, last = self.name(), self.name(), self.name()
        head = f"scf.for {name} = {start} to {end} step {step} iter_args({held} = {first.name})"
        with self.region(f"{last} = {head} -> {first.type} {{"):
            self.bind(axis, name)
            yield Named(held, first.type), Named(last, first.type)

    @contextmanager
    def tiles(self, counts: Sequence[Size], first: Index, step: int) -> Iterator[list[Index]]:
        """Loops over a core's share of a grid of tiles. Gives a tile's number along each side, as
        an axis whose range the index algebra knows."""
        with self.loop(self.axis(maximum(2, volume(counts))), first, volume(counts), step) as tile:
            numbers: list[Index] = []
            for count, at in zip(counts, unflatten(tile, counts), strict=True):
                numbers.append(number := 0 if count == 1 else self.axis(count))
                if isinstance(number, Axis):
                    self.bind(number, self.index(at))
            yield numbers

    def operation(self, name: str, inputs: Sequence[Named], output: Named, rest: str = "") -> None:
        self.line(f"hivm.hir.{name} ins({listed(inputs)}) outs({output}) {rest}".rstrip())

    def allocate(self, dtype: DType, shape: Sequence[int], space: str | None) -> Memref:
        name = self.value(f"memref.alloc() : {memref_type(dtype, shape, space)}")
        return Memref(name, dtype, shape, space)

    def part(self, array: Memref, sizes: Sequence[Index], dim: int = 0, start: Index = 0) -> Named:
        """The corner of an array, moved by `start` along `dim`."""
        whole, shape = array.whole, list(array.shape)
        if shape == list(sizes):
            return whole
        strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
        kind = memref_type(array.dtype, sizes, array.space, strides, start * strides[dim])
        starts = [start if k == dim else 0 for k in range(len(shape))]
        window = f"{self.mixed(starts)} {self.mixed(sizes)} {[1] * len(shape)}"
        view = f"memref.subview {whole.name}{window} : {whole.type} to {kind}"
        return Named(self.value(view), kind)

    def recast(
        self, array: Named, start: str, sizes: Sequence[Index], strides: Sequence[Index], kind: str
    ) -> Named:
        window = f"offset: [{start}], sizes: {self.mixed(sizes)}, strides: {self.mixed(strides)}"
        view = f"memref.reinterpret_cast {array.name} to {window} : {array.type} to {kind}"
        return Named(self.value(view), kind)

    def in_memory(
        self,
        array: Named,
        dtype: DType,
        start: Index,
        sizes: Sequence[Index],
        strides: Sequence[Index],
    ) -> Named:
        """A strided window of an array in global memory."""
        kind = memref_type(dtype, sizes, "gm", strides)
        return self.recast(array, self.index(start), sizes, strides, kind)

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
        if not at_most(1, atom.right):  # a size of 0 must not trap
            right = self.arithmetic("maxsi", right, self.index(1))
        quotient = self.arithmetic("divsi" if at_most(0, atom.left) else "floordivsi", left, right)
        if atom.name == "div":
            return quotient
        return self.arithmetic("subi", left, self.arithmetic("muli", quotient, right))


def _bits(dtype: DType, number: Number) -> str:
    """MLIR has no other way to spell an infinity or a NaN."""
    return f"0x{int(np.array(number, dtype.numpy).view(f'u{dtype.itemsize}')):0{dtype.bits // 4}X}"
