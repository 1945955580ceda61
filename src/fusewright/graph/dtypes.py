"""Element types. A complex tensor is a float tensor with a last axis of 2 (see `signature`)."""

from __future__ import annotations

import enum
from typing import Any

import ml_dtypes
import numpy as np

from fusewright.errors import UnsupportedError

Number = bool | int | float


class DType(enum.Enum):
    """`kind` is b (bool), i (signed), u (unsigned) or f (float)."""

    bool = ("b", np.bool_)
    int8 = ("i", np.int8)
    int16 = ("i", np.int16)
    int32 = ("i", np.int32)
    int64 = ("i", np.int64)
    uint8 = ("u", np.uint8)
    uint16 = ("u", np.uint16)
    uint32 = ("u", np.uint32)
    uint64 = ("u", np.uint64)
    float16 = ("f", np.float16)
    bfloat16 = ("f", ml_dtypes.bfloat16)
    float32 = ("f", np.float32)
    float64 = ("f", np.float64)

    def __init__(self, kind: str, scalar: Any) -> None:
        self.kind = kind
        self.numpy: np.dtype[Any] = np.dtype(scalar)
        self.itemsize: int = self.numpy.itemsize
        self.bits: int = 8 * self.itemsize
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        self.is_half = self.is_float and self.itemsize == 2

    __hash__ = object.__hash__  # Enum's own hashes the name, in Python

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType:
        if dtype not in _BY_NUMPY:
            raise UnsupportedError(f"the data type {dtype} is not supported")
        return _BY_NUMPY[dtype]

    @property
    def widened(self) -> DType:
        """The type that arithmetic on this one is carried out in."""
        return DType.float32 if self.is_half else self

    @property
    def limits(self) -> tuple[Number, Number]:
        """The least and the greatest value."""
        if self.is_integer:
            least = -(1 << self.bits - 1) if self.kind == "i" else 0
            return least, least + (1 << self.bits) - 1
        return (-np.inf, np.inf) if self.is_float else (False, True)

    def convert(self, number: Number) -> Number:
        """The value of this type that stands for `number`: floats round, integers wrap."""
        if self.is_float:
            with np.errstate(over="ignore"):
                return float(self.numpy.type(float(number)))
        if self.is_integer:
            least = int(self.limits[0])
            return (int(number) - least) % (1 << self.bits) + least
        return bool(number)


_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}
