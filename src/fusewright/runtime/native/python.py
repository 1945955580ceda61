"""What generated code knows of the objects of CPython and NumPy (see also `layouts`)."""

from __future__ import annotations

import ctypes
import sys
from ctypes import PYFUNCTYPE, c_char, c_char_p, c_int32, c_uint8, c_void_p, py_object
from typing import Any

import numpy as np

from fusewright.llvm.builder import I8, I64, PTR, VOID, Function, Reg
from fusewright.runtime.native.records import Record

HEAD = object.__basicsize__  # its last word is the type
TUPLE_ITEMS, LIST_ITEMS, BYTES_DATA = tuple.__basicsize__, HEAD + 8, bytes.__basicsize__ - 1

C_CONTIGUOUS, OWNS_DATA, ALIGNED, WRITEABLE = 0x1, 0x4, 0x100, 0x400
# Places in NumPy's table of functions.
ABI_VERSION, NEW_FROM_DESCR, EQUIVALENT_TYPES, CURRENT_HANDLER = 0, 94, 182, 305


class Array(ctypes.Structure):
    _fields_ = (
        ("head", c_char * HEAD),
        ("data", c_void_p),
        ("rank", c_int32),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("base", c_void_p),
        ("dtype", c_void_p),
        ("flags", c_int32),
        ("weak_references", c_void_p),
        ("buffer_info", c_void_p),
        ("handler", c_void_p),
    )


class Handler(ctypes.Structure):
    """NumPy's PyDataMem_Handler, through which an array frees and resizes its data."""

    _fields_ = (
        ("name", c_char * 127),
        ("version", c_uint8),
        ("context", c_void_p),
        ("functions", c_void_p * 4),
    )


class Objects(ctypes.Structure):
    """The objects that generated code refers to. They are filled in when it is loaded."""

    _fields_ = (
        ("none", py_object),
        ("tuple", py_object),
        ("list", py_object),
        ("ndarray", py_object),
        ("out", py_object),  # the interned keyword
        ("handler", py_object),  # a capsule of a `Handler`
        ("numpy_functions", c_void_p),
        ("trace_domain", c_int32),  # NumPy's, in tracemalloc
        ("call_carefully", py_object),  # the names of two methods of a kernel
        ("raise_failure", py_object),
    )


def numpy_core() -> Any:
    """NumPy's C module, whose name differs between versions."""
    return sys.modules[np.empty.__self__.__name__]  # type: ignore[attr-defined]


def numpy_functions() -> int:
    """The address of NumPy's table of functions."""
    prototype = PYFUNCTYPE(c_void_p, py_object, c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(numpy_core()._ARRAY_API, None))


def type_of(value: Reg) -> Reg:
    return value.offset(I8, HEAD - 8).load(PTR)


def body(value: Reg) -> Reg:
    """Where a scalar has its value, a sequence its length and an instance its first slot."""
    return value.offset(I8, HEAD)


def length(sequence: Reg) -> Reg:
    return body(sequence).load(I64)


def tuple_items(value: Reg) -> Reg:
    return value.offset(I8, TUPLE_ITEMS)


def list_items(value: Reg) -> Reg:
    return value.offset(I8, LIST_ITEMS).load(PTR)


def bytes_data(value: Reg) -> Reg:
    return value.offset(I8, BYTES_DATA)


def retain(value: Reg) -> Reg:
    value.fn.call("Py_IncRef", VOID, [value])
    return value


def release(value: Reg) -> None:
    """`value` may be null."""
    value.fn.call("Py_DecRef", VOID, [value])


def known(fn: Function, name: str) -> Reg:
    return Record.single(Objects, fn)[name]


def numpy_function(fn: Function, place: int) -> Reg:
    return known(fn, "numpy_functions").offset(PTR, place).load(PTR)


def call_method(owner: Reg, name: str, argument: Reg) -> Reg:
    fn, arguments = owner.fn, owner.fn.alloca(16)
    arguments.store(owner)
    arguments.offset(PTR, 1).store(argument)
    call = [known(fn, name), arguments, fn.const(I64, 2), fn.const(PTR, 0)]
    return fn.call("PyObject_VectorcallMethod", PTR, call)
