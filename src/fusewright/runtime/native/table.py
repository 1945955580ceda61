"""A kernel's signature, in the form that the native entry reads."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_void_p, py_object
from typing import Any

import numpy as np

from fusewright.graph.index import Size, estimate
from fusewright.graph.signature import Echo, Port
from fusewright.llvm.builder import I64, Reg, Variable
from fusewright.runtime.binary import Binary
from fusewright.runtime.native.python import ALIGNED, C_CONTIGUOUS, WRITEABLE
from fusewright.runtime.native.records import APART, apart

# No less work is shared among threads.
_WORTH_SHARING_NS = 500
# Letting go of the GIL and taking it again costs about 1% of this.
_WORTH_THE_GIL_NS = 5000
# Waking a thread has cost its waker 16 to 25 us in a virtual machine.
WORTH_WAKING_NS = 40_000
# A loop of `y = kernel(x)` alternates between two results, and `x` may do the same. A power of 2.
RESIDENT_FRAMES = 4


class Slot(ctypes.Structure):
    """An input or a result."""

    _fields_ = (
        ("dtype", py_object),
        ("shape", POINTER(c_int64)),  # coded sizes
        ("rank", c_int32),
        ("flags", c_int32),  # that its array must have
        ("itemsize", c_int64),
        ("echo", c_int64),  # the input that this result is, or -1
        ("scalar", c_void_p),  # the types of scalar that may stand for the array
        ("builtin_scalar", c_void_p),
    )


class Binding(ctypes.Structure):
    """Where a call finds the value of a symbol."""

    _fields_ = (("input", c_int64), ("axis", c_int64), ("least", c_int64))


class Resident(ctypes.Structure):
    """The frames of a kernel's recent calls. They go on past `frames`, and padding follows."""

    _fields_ = (*apart([("taken", c_int64), ("misses", c_int64)]), ("frames", c_int64))


class Table(ctypes.Structure):
    _fields_ = (
        ("run", c_void_p),
        ("measure", c_void_p),
        ("inputs", c_int64),
        ("results", c_int64),
        ("buffers", c_int64),  # apart from scratch
        ("slots", POINTER(Slot)),
        ("symbols", c_int64),
        ("bindings", POINTER(Binding)),
        ("words", c_int64),  # in a frame
        ("resident", POINTER(Resident)),
        ("conditions", c_int64),
        ("nonnegative", POINTER(c_int64)),  # a coded size for each condition
        ("scratch", c_int64),  # coded
        ("stack", c_int64),
        ("polls", c_int64),  # whether the code calls `abi.POLL`
        ("shares_from", c_int64),  # the bytes of arrays from which a call may use threads,
        ("releases_from", c_int64),  # releases the GIL,
        ("wakes_from", c_int64),  # and wakes the pool for itself alone
    )


def decode(coded: Reg, sizes: Reg) -> Reg:
    """A size is coded as twice its value, or as twice its place among `sizes` plus one."""
    size = Variable(coded >> 1)
    with coded.fn.when((coded & 1).ne(0), likely=False):
        size.value = sizes.offset(I64, size.value).load(I64)
    return size.value


def tabulate(binary: Binary, run: int, measure: int | None, polls: bool) -> Table:
    """The table keeps alive all that it points to."""
    signature = binary.signature
    places = {size: k for k, size in enumerate((*binary.symbols, *binary.measured))}
    written = set(signature.written)
    ports = binary.ports
    typical = sum(port.dtype.itemsize * math.prod(map(estimate, port.shape)) for port in ports)

    def bytes_after(nanoseconds: int) -> int:
        """Work is taken to grow with the arrays."""
        return min(max(typical, 1) * nanoseconds // max(binary.work, 1), 1 << 62)

    def code(size: Size) -> int:
        return 2 * size if isinstance(size, int) else 2 * places[size] + 1

    def slot(port: Port | Echo, is_written: bool) -> Slot:
        if isinstance(port, Echo):
            return Slot(echo=port.input)
        shape = _array(c_int64, [code(size) for size in port.shape])
        flags = C_CONTIGUOUS | ALIGNED | WRITEABLE * is_written
        made = Slot(port.dtype, shape, len(port.shape), flags, port.dtype.itemsize, -1)
        if not port.shape and not is_written:
            made.scalar = id(port.dtype.type)
            made.builtin_scalar = id(float) if port.dtype == np.float64 else None
        return made

    slots = [slot(port, k in written) for k, port in enumerate(signature.inputs)]
    slots += [slot(result, True) for result in signature.results]
    bindings = [Binding(*source, symbol.least) for symbol, source in binary.sources.items()]
    conditions = {code(size) for port in ports for size in port.shape if size in places}
    conditions |= {code(requirement.size) for requirement in signature.requirements}
    words = len(ports) + 1 + len(binary.symbols) + len(binary.measured)
    resident = (c_int64 * (RESIDENT_FRAMES * words + 2 * APART // 8))()
    return Table(
        run=run,
        measure=measure,
        inputs=len(signature.inputs),
        results=len(signature.results),
        buffers=len(ports),
        slots=_array(Slot, slots),
        symbols=len(bindings),
        bindings=_array(Binding, bindings),
        words=words,
        resident=ctypes.cast(resident, POINTER(Resident)),
        conditions=len(conditions),
        nonnegative=_array(c_int64, list(conditions)),
        scratch=code(binary.scratch),
        stack=binary.stack,
        polls=polls,
        shares_from=bytes_after(_WORTH_SHARING_NS),
        releases_from=0 if polls else bytes_after(_WORTH_THE_GIL_NS),
        wakes_from=bytes_after(WORTH_WAKING_NS),
    )


def _array(kind: Any, items: Sequence[object]) -> Any:
    return (kind * len(items))(*items)
