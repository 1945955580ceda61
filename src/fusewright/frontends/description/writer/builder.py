"""The operators of a description, as they are written down."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import Atom, Binary, Shape, Size, Symbol

Json = dict[str, Any]
_SIZE_FUNCTIONS = {"div": "ScalarDiv", "min": "ScalarMin", "max": "ScalarMax"}


class Tensor(NamedTuple):
    """A literal has a value and no name."""

    name: str
    shape: Shape
    dtype: DType
    value: Any = None


class Step(NamedTuple):
    name: str
    groups: list[list[Tensor]]
    result: Tensor
    attributes: Json

    @property
    def operands(self) -> list[Tensor]:
        return [x for group in self.groups for x in group if x.name]


class Builder:
    def __init__(self) -> None:
        self._makers: dict[str, Step] = {}
        self.formulas: dict[Size, str] = {}  # the name of each size that is known only at launch

    @property
    def steps(self) -> list[Step]:
        return list(self._makers.values())

    def op(
        self,
        name: str,
        operands: Sequence[Tensor],
        shape: Sequence[Size],
        dtype: DType | None = None,
        **attributes: Any,
    ) -> Tensor:
        result = Tensor(f"output_0_{len(self._makers)}", tuple(shape), dtype or operands[0].dtype)
        groups = [list(operands)] if name == "Concat" else [[x] for x in operands]
        self._makers[result.name] = Step(name, groups, result, attributes)
        return result

    def number(self, value: Number, dtype: DType) -> Tensor:
        if math.isfinite(value):
            return Tensor("", (1,), dtype, value)
        # JSON has no infinities and no NaN.
        largest = self.number(float(np.finfo(dtype.widened.numpy).max), dtype.widened)
        sign = self.number(math.copysign(2, value), dtype.widened)
        x = self.op("Mul", [self.broadcast(largest, (1,)), sign], (1,))
        x = self.op("Sub", [x, x], (1,)) if math.isnan(value) else x
        return self.op("Cast", [x], (1,), dtype, dst_type=dtype.name) if dtype.is_half else x

    def copy(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return self.op("Reshape", [x, integers(shape or (1,))], shape)

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        shape = tuple(shape) or (1,)
        maker = self._makers.get(x.name)
        if x.shape != shape and maker is not None and maker.name == "Reshape":
            x = maker.groups[0][0]
        return x if x.shape == shape else self.copy(x, shape)

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        shape = tuple(shape) or (1,)
        return (
            x
            if x.name and x.shape == shape
            else self.op("BroadcastTo", [x, integers(shape)], shape)
        )

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape = [x.shape[axis] for axis in order]
        long = [axis for axis in order if x.shape[axis] != 1]
        if long == sorted(long):
            return self.reshape(x, shape)
        x = self.reshape(x, [size for size in x.shape if size != 1])
        moved = [sorted(long).index(axis) for axis in long]
        x, earlier = self.before_transpose(x)
        moved = [earlier[k] for k in moved]
        if moved != sorted(moved):
            x = self.op("Transpose", [x, integers(moved)], [x.shape[k] for k in moved])
        return self.reshape(x, shape)

    def before_transpose(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """What x is a transpose of, and the order."""
        maker = self._makers.get(x.name)
        if maker is None or maker.name != "Transpose":
            return x, list(range(len(x.shape)))
        return maker.groups[0][0], maker.groups[1][0].value

    def size_name(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return self.formulas.setdefault(size, f"s{len(self.formulas)}")

    def formula(self, size: Size) -> str:
        if isinstance(size, int | Symbol):
            return self.size_name(size)
        if isinstance(size, Binary):
            if size.name == "mod":
                return self.formula(size.left - size.left // size.right * size.right)
            left, right = self.formula(size.left), self.formula(size.right)
            return f"{_SIZE_FUNCTIONS[size.name]}({left}, {right})"
        terms = [self._term(product, factor) for product, factor in size.terms.items()]
        return functools.reduce(lambda a, b: f"ScalarAdd({a}, {b})", terms)

    def _term(self, product: Sequence[Atom], factor: int) -> str:
        factors = [*map(self.formula, product), *[str(factor)] * (factor != 1 or not product)]
        return functools.reduce(lambda a, b: f"ScalarMul({a}, {b})", factors)


def integers(values: Sequence[Size]) -> Tensor:
    """A parameter, such as a list of axes. A size that is known only at launch is -1."""
    listed = [n if isinstance(n, int) else -1 for n in values]
    return Tensor("", (len(listed),), DType.int64, listed)
