"""A C function as a callee. Its prototype is that of MindSpore's "aot" operators:

int f(int nparam, void **params, int *ndims, int64_t **shapes, const char **dtypes,
      void *stream, void *extra)
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fusewright.errors import FusewrightError
from fusewright.graph.dtypes import DType
from fusewright.graph.evaluation import index_value
from fusewright.graph.index import Index, Shape, Size, total, volume
from fusewright.graph.primitives import Array

_ELEMENTS_PER_NS = 4
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * 6)


@functools.cache
def find_function(library: str, symbol: str) -> Any:
    try:
        return _PROTOTYPE((symbol, ctypes.CDLL(library)))
    except (OSError, AttributeError, ValueError) as error:
        raise FusewrightError(f"cannot load the function {symbol!r}: {error}") from None


@dataclass(frozen=True)
class ExternalCall:
    """The call's buffers are its `operands`, the results that are not carried, and then, if it
    `reports`, an int32 for the function's status, which is -1 if it could not be loaded.
    For a GPU it does not report, since the host sees the status.

    `parameters` lists the buffers that the function gets, in order, with their shapes and types.
    `extra` holds the bytes of each attribute, or None for one that is left out.
    """

    name: str
    library: str
    symbol: str
    parameters: tuple[tuple[int, Shape, DType], ...]
    extra: tuple[bytes | None, ...]
    operands: int
    carried: int
    reports: bool

    points: ClassVar[int] = 1

    @property
    def work(self) -> Size:
        return total(volume(shape) for _, shape, _ in self.parameters) // _ELEMENTS_PER_NS

    @property
    def failure(self) -> str:
        return f"the external function {self.symbol!r} of {self.name} failed, or cannot be loaded"

    def invoke(self, buffers: Sequence[int], sizes: Mapping[Any, int], stream: int = 0) -> int:
        """Calls the function on the buffers' addresses, and gives its status."""
        shapes = [np.array(_sized(shape, sizes), np.int64) for _, shape, _ in self.parameters]
        texts = [np.array(dtype.name.encode() + b"\0") for _, _, dtype in self.parameters]
        extra = [np.frombuffer(value or b"", np.uint8).copy() for value in self.extra]

        def table(arrays: Sequence[Array]) -> Array:
            return np.array([array.ctypes.data if array.size else 0 for array in arrays], np.uintp)

        pointers = np.array([buffers[k] for k, _, _ in self.parameters], np.uintp)
        ranks = np.array(list(map(len, shapes)), np.intc)
        tables: list[Array] = [pointers, ranks, table(shapes), table(texts), table(extra)]
        *arguments, attributes = (x.ctypes.data if x.size else None for x in tables)
        function = find_function(self.library, self.symbol)
        return int(function(len(self.parameters), *arguments, stream, attributes))

    def interpret(self, operands: list[Array], sizes: Mapping[Index, int]) -> list[Array]:
        arrays = [np.array(array, order="C") for array in operands]
        for k, shape, dtype in self.parameters:
            if k >= self.operands:
                arrays.append(np.empty(_sized(shape, sizes), dtype.numpy))
        status = self.invoke([array.ctypes.data for array in arrays], sizes)
        return [*arrays[self.operands - self.carried :], np.array(status, np.int32)]


def _sized(shape: Shape, sizes: Mapping[Any, int]) -> list[int]:
    return [int(index_value(size, sizes)) for size in shape]
