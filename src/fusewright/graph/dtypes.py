"""Element types. A complex tensor is a float tensor with a last axis of 2 (see `signature`)."""

from __future__ import annotations

import enum
import importlib
import math
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.system.forks import cached_property

Number = bool | int | float


class DType(enum.Enum):
    """`kind` is b (bool), i (signed), u (unsigned) or f (float)."""

    bool = ("b", 8)
    int8 = ("i", 8)
    int16 = ("i", 16)
    int32 = ("i", 32)
    int64 = ("i", 64)
    uint8 = ("u", 8)
    uint16 = ("u", 16)
    uint32 = ("u", 32)
    uint64 = ("u", 64)
    float16 = ("f", 16)
    bfloat16 = ("f", 16, "ml_dtypes")
    float32 = ("f", 32)
    float64 = ("f", 64)

    def __init__(self, kind: str, bits: int, provider: str = "numpy") -> None:
        self.kind, self.bits, self.itemsize = kind, bits, bits // 8
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        self.is_half = self.is_float and bits == 16
        self._provider = provider

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        importlib.import_module(self._provider)  # on first use: ml_dtypes can take half a second
        return np.dtype(self.name)

    __hash__ = object.__hash__  # Enum's own hashes the name, in Python

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType:
        if dtype not in _BY_NUMPY:
            found = DType.__members__.get(dtype.name)
            if found is None or found.numpy != dtype:
                raise UnsupportedError(f"the data type {dtype} is not supported")
            _BY_NUMPY[dtype] = found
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
        if self is DType.bfloat16:  # by hand, which spares a PyTorch model the import
            fraction, exponent = math.frexp(single := DType.float32.convert(number))
            digits = 8 + min(0, exponent + 125)  # fewer in a subnormal number
            rounded = math.ldexp(round(fraction * 2**digits, 0), exponent - digits)
            return DType.float32.convert(rounded) if math.isfinite(single) else single
        if self.is_float:
            with np.errstate(over="ignore"):
                return float(self.numpy.type(float(number)))
        if self.is_integer:
            least = int(self.limits[0])
            return (int(number) - least) % (1 << self.bits) + least
        return bool(number)


_BY_NUMPY: dict[np.dtype[Any], DType] = {}
