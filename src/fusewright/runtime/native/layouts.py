"""Checks that this CPython and this NumPy lay out their objects as `python` assumes."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import PYFUNCTYPE, c_double, c_int64, c_uint, c_void_p, py_object

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.runtime.native import python

_NUMPY_ABIS = (0x01000009, 0x02000000)  # within one, the table of functions only grows


@functools.cache
def require_known_layouts() -> None:
    if sys.implementation.name != "cpython" or not _objects_match():
        raise UnsupportedError(f"fusewright does not know the objects of Python {sys.version}")
    if not _arrays_match():
        raise UnsupportedError(f"fusewright does not know the arrays of NumPy {np.__version__}")


def _word(address: int) -> int:
    return c_int64.from_address(address).value


def _objects_match() -> bool:
    class Slotted:
        __slots__ = ("first",)
        first: object

    text, number, slotted = b"12345678", 1.5, Slotted()
    slotted.first = text
    pair, listed = (text, number), [text, number]
    return (
        _word(id(pair) + python.HEAD - 8) == id(tuple)
        and _word(id(pair) + python.HEAD) == _word(id(listed) + python.HEAD) == 2
        and _word(id(pair) + python.TUPLE_ITEMS) == id(text)
        and _word(_word(id(listed) + python.LIST_ITEMS)) == id(text)
        and ctypes.string_at(id(text) + python.BYTES_DATA, len(text)) == text
        and c_double.from_address(id(number) + python.HEAD).value == number
        and _word(id(slotted) + python.HEAD) == id(text)
    )


def _arrays_match() -> bool:
    """No pointer is followed until the plain fields around it have been found in their places."""
    functions = ctypes.cast(python.numpy_functions(), ctypes.POINTER(c_void_p))
    if PYFUNCTYPE(c_uint)(functions[python.ABI_VERSION])() not in _NUMPY_ABIS:
        return False
    owner, scalar = np.zeros((3, 5), np.int16), np.float64(1.5)
    array = python.Array.from_address(id(owner))
    flags = python.C_CONTIGUOUS | python.OWNS_DATA | python.ALIGNED | python.WRITEABLE
    return (
        np.ndarray.__basicsize__ >= ctypes.sizeof(array)
        and (array.data, array.rank, array.base) == (owner.ctypes.data, 2, None)
        and (array.dtype, array.flags) == (id(owner.dtype), flags)
        and array.handler == id(PYFUNCTYPE(py_object)(functions[python.CURRENT_HANDLER])())
        and (_word(array.shape), _word(array.shape + 8)) == owner.shape
        and c_double.from_address(id(scalar) + python.HEAD).value == scalar
    )
