"""Rewrites a contraction of narrow operands as one of 32-bit words, for a dot instruction.

A word holds the elements at 2 or 4 neighbouring points of one summed axis. It has the type of the
sum, and only the instruction looks inside. So words are tiled, packed and transposed by the same
code as float32 elements.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, ceil_div, exact_quotient, stride, substitute, volume
from fusewright.kernel.axes import merge_contiguous, swap_in
from fusewright.kernel.ir import Buffer, Const, Kernel, Load, Op, Store, Value, Values
from fusewright.targets.cpu.schedule.contraction.cuts import dense, tidied
from fusewright.targets.cpu.schedule.contraction.instructions import Dot, dot_instructions
from fusewright.targets.cpu.schedule.contraction.operands import Operand
from fusewright.targets.cpu.schedule.contraction.product import Product

_NARROW = DType.bfloat16, DType.int8, DType.uint8, DType.int16
_SIGN_BIT = 0x80


class InWords(NamedTuple):
    """The kernels `before` it are ordinary ones."""

    before: list[Kernel]
    kernel: Kernel
    dot: Dot


def in_words(product: Product) -> InWords | None:
    """None if the processor has no instruction for these operands, or no axis suits."""
    values, inner = Values(), product.kernel.inner
    left, right = (_before_widening(values, x.value) for x in product.operands)
    if left is None or right is None or product.itemsize > 4 or product.kernel.limits:
        return None
    dot = _choose_dot(product, (left.dtype, right.dtype))
    if dot is None or not (left.axes & right.axes).issuperset(inner):
        return None
    axes = [axis for axis in inner if _keeps_windows(product, axis, dot.instruction.depth)]
    if not axes:
        return None
    larger = max(product.operands, key=lambda operand: operand.elements)
    axis = max(axes, key=lambda a: (min(product.extents[a], 16), larger.strides.get(a) == 1))
    return _Rewriter(product, values, dot, axis).rewrite((left, right))


def _before_widening(values: Values, value: Value) -> Value | None:
    """The same numbers in a type that a dot instruction may take, if they come from one."""
    if value.dtype in _NARROW:
        return value
    if isinstance(value, Op) and value.primitive == "cast":
        (source,) = value.operands
        return source if source.dtype in _NARROW and _is_like(source, value) else None
    if isinstance(value, Op) and value.primitive == "select":
        condition, *sides = value.operands
        found = [None if isinstance(x, Const) else _before_widening(values, x) for x in sides]
        for narrow, other in zip(found, reversed(sides), strict=True):
            if (
                narrow
                and isinstance(other, Const)
                and narrow.dtype.convert(other.value) == other.value
            ):
                filler = values.const(narrow.dtype, other.value)
                return values.op("select", condition, *(x or filler for x in found))
    return None


def _is_like(a: Value, b: Value) -> bool:
    return a.dtype.is_float == b.dtype.is_float


def _choose_dot(product: Product, dtypes: tuple[DType, DType]) -> Dot | None:
    """The deepest that fits, and then the one that changes least.

    One operand may be shifted by 128 to change its sign, which takes the sums of the other. Those
    cost nothing if it is constant, and are otherwise taken of the smaller one.
    """

    def summing(operand: Operand) -> int:
        return 0 if operand.is_constant else product.count(operand.value.axes)

    costs: dict[Dot, tuple[int, int]] = {}
    for instruction in dot_instructions(product.processor):
        for dot in (Dot(instruction, False), Dot(instruction, True)):
            pairs = list(zip(dtypes, dot.factors, strict=True))
            shifted = [k for k, pair in enumerate(pairs) if _is_shifted(*pair)]
            fits = all(a.is_float == b.is_float and a.bits <= b.bits for a, b in pairs)
            if fits and len(shifted) < 2:
                extra = sum(1 + summing(product.operands[1 - k]) for k in shifted)
                costs[dot] = -instruction.depth, extra
    return min(costs, key=costs.__getitem__, default=None)


def _is_shifted(given: DType, needed: DType) -> bool:
    return given is not needed and given.bits == needed.bits


def _keeps_windows(product: Product, axis: Axis, depth: int) -> bool:
    """Along a window's taps, words must start at the same elements for every window."""
    windows = (operand.window_at(axis) for operand in product.operands)
    return all(x is None or (x.dilation == 1 and x.step % depth == 0) for x in windows)


class _Rewriter:
    def __init__(self, product: Product, values: Values, dot: Dot, axis: Axis) -> None:
        self.product, self.values, self.dot, self.axis = product, values, dot, axis
        self.depth, self.dtype = dot.instruction.depth, dot.instruction.dtype
        self.numbers: Iterator[int] = itertools.count(
            max(a.number for a in product.kernel.axes) + 1
        )
        self.word = Axis(next(self.numbers), ceil_div(axis.extent, self.depth))
        self.padded = Axis(next(self.numbers), self.word.extent * self.depth)
        self.before: list[Kernel] = []

    def rewrite(self, factors: tuple[Value, Value]) -> InWords:
        kernel, values = self.product.kernel, self.values
        pairs = list(zip(factors, self.dot.factors, strict=True))
        inner = tuple(swap_in(kernel.inner, self.axis, [self.word]))
        total = values.total("add", tuple(self._words(*pair) for pair in pairs), inner)
        for (factor, needed), other in zip(pairs, reversed(factors), strict=True):
            if _is_shifted(factor.dtype, needed):
                shift = _SIGN_BIT if needed is DType.uint8 else -_SIGN_BIT
                total = values.op("sub", total, self._sums(other, shift))
        result: dict[Value, Value] = {
            self.product.total: values.cast(total, self.product.total.dtype)
        }
        stores = tuple(values.copy(kernel.stores, {}, inner, result.get))
        return InWords(self.before, replace(kernel, inner=inner, stores=stores), self.dot)

    def _words(self, factor: Value, needed: DType) -> Value:
        """Read as they lie if they can be, or else from a copy, or put together from rows."""
        values, is_shifted = self.values, _is_shifted(factor.dtype, needed)
        element = self._padded(factor if is_shifted else values.cast(factor, needed))
        kernel = self.product.kernel
        kernel = replace(kernel, inner=tuple(swap_in(kernel.inner, self.axis, [self.padded])))
        words = self._loaded(element)
        operand = Operand(kernel, element, self.product.constants)
        stays_narrow = operand.is_constant and operand.is_widened
        if words is None and operand.strides.get(self.padded) == 1 and not stays_narrow:
            if is_shifted:
                sign = values.const(factor.dtype, factor.dtype.convert(_SIGN_BIT))
                element, is_shifted = values.op("xor", element, sign), False
            copy, buffer, offset = Operand(kernel, element, ()).copied({}, [], 1, self.numbers)
            self.before.append(tidied(copy, self.product.processor, self.numbers))
            element = values.load(buffer, offset)
            words = self._loaded(element)
        words = words or self._composed(element)
        signs = values.const(DType.int32, DType.int32.convert(_SIGN_BIT * 0x01010101))
        return values.op("xor", words, signs) if is_shifted else words

    def _padded(self, factor: Value) -> Value:
        """With zeros to the end of the last word. Shifted ones meet the other operand's zeros."""
        values = self.values
        factor = values.moved(factor, {self.axis: self.padded})
        if self.padded.extent == self.axis.extent:
            return factor
        ends = values.position(self.padded), values.position(self.axis.extent)
        zero = values.const(factor.dtype, factor.dtype.convert(0))
        return values.op("select", values.op("lt", *ends), self._guarded(factor), zero)

    def _guarded(self, factor: Value) -> Value:
        def guarded(value: Value) -> Value | None:
            if not isinstance(value, Load) or self.padded not in value.axes:
                return None
            shift = value.shift and self._guarded(value.shift)
            return self.values.load(value.buffer, value.offset, True, shift)

        return self.values.moved(factor, {}, guarded)

    def _loaded(self, element: Value) -> Value | None:
        if not isinstance(element, Load) or element.guarded or element.shift:
            return None
        start = exact_quotient(substitute(element.offset, {self.padded: 0}), self.depth)
        if start is None or stride(element.offset, self.padded) != 1:
            return None
        return self.values.load(element.buffer, start + self.word, dtype=self.dtype)

    def _composed(self, element: Value) -> Value:
        values, bits = self.values, element.dtype.bits
        parts = []
        for k in range(self.depth):
            part = values.moved(element, {self.padded: self.word * self.depth + k})
            part = values.cast(values.op("bitcast", part, dtype=DType[f"uint{bits}"]), DType.uint32)
            parts.append(values.op("shl", part, values.const(part.dtype, k * bits)) if k else part)
        whole = functools.reduce(functools.partial(values.op, "or"), parts)
        return values.op("bitcast", whole, dtype=self.dtype)

    def _sums(self, factor: Value, weight: int) -> Value:
        """`weight` times the factor's own sums, which an earlier kernel works out."""
        values, kernel = self.values, self.product.kernel
        outer = tuple(axis for axis in kernel.outer if axis in factor.axes)
        buffer = Buffer("sums", DType.int32, volume(axis.extent for axis in outer))
        total = values.total("add", (values.cast(factor, DType.int32),), kernel.inner)
        store = Store(
            buffer, dense(outer), values.op("mul", total, values.const(total.dtype, weight))
        )
        self.before.append(
            merge_contiguous(Kernel(outer, kernel.inner, (store,), {}, kernel.origins))
        )
        return values.load(buffer, dense(outer))
