"""Complex arrays and scalars, each held as a pair of real ones. `rules.complexes` works on them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from fusewright.frontends.numpy.graph_breaks import GraphBreak
from fusewright.frontends.numpy.lazy import Arraylike, Lazy
from fusewright.frontends.numpy.scalars import compute, current, is_host_number
from fusewright.frontends.numpy.storage import Storage
from fusewright.frontends.numpy.trace import Trace
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape
from fusewright.graph.nodes import cast
from fusewright.graph.primitives import Array

DTYPES = (np.dtype(np.complex64), np.dtype(np.complex128))


class Complex(Arraylike):
    """The parts of a new array have a storage each, and are interleaved when it leaves the region.

    Those of an array from outside are views of its memory. `_base` then has that array's source,
    and how many of a part's steps lead to the part.
    """

    def __init__(
        self, real: Lazy, imaginary: Lazy, kind: type | None, base: tuple[str, int] | None = None
    ) -> None:
        self._trace, self._real, self._imaginary = real._trace, real, imaginary
        self._kind, self._base = kind, base

    @property
    def _is_borrowed(self) -> bool:
        return self._base is not None

    @property
    def _shape(self) -> Shape:
        return self._real._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self._real.dtype, np.complex64)

    @property
    def ndim(self) -> int:
        return self._real.ndim

    def _storages(self) -> list[Storage]:
        return [*self._real._storages(), *self._imaginary._storages()]


def is_complex(x: Any) -> bool:
    return type(x) is Complex or (
        is_host_number(x) and isinstance(current(x), complex | np.complex64)
    )


def given(trace: Trace, array: Array, source: str, site: Hashable, is_frozen: bool) -> Complex:
    wrapper, part = trace.wrapper, array.real.dtype
    wrapper.require(f"{source}.dtype == {wrapper.constant(array.dtype)}")
    name = wrapper.assign(f"{source}[..., None].view({wrapper.constant(part)})")
    floats = trace.given(array[..., None].view(part), name, site, is_frozen)
    z = Complex(floats[..., 0], floats[..., 1], None, (source, 1))
    z._source = source
    return z


def paired(trace: Trace, real: Any, imaginary: Any, kind: type | None) -> Complex:
    """For parts that are new, and laid out alike."""
    if kind is not None:
        own = float if kind is complex else real.dtype.type
        real, imaginary = (trace.scalar(trace.read(x), own) for x in (real, imaginary))
    if real._selection is None:
        pair = trace.place(real).storage, trace.place(imaginary).storage
        pair[0].pair = pair[1].pair = pair
    return Complex(real, imaginary, kind)


def parts(trace: Trace, x: Any) -> tuple[Any, Any]:
    """Those of a real operand are itself and 0."""
    if type(x) is Complex:
        return x._real, x._imaginary
    return (compute(np.real, x), compute(np.imag, x)) if is_complex(x) else (x, 0.0)


def python_number(trace: Trace, real: Any, imaginary: Any = 0.0) -> Complex:
    """`complex(real, imaginary)`."""
    if is_complex(imaginary) or (
        is_complex(real) and not (type(imaginary) is float and imaginary == 0)
    ):
        raise GraphBreak("complex is not compiled for complex parts")
    both = parts(trace, real) if is_complex(real) else (real, imaginary)
    real, imaginary = (trace.holding(cast(trace.read(x), DType.float64)) for x in both)
    return paired(trace, real, imaginary, complex)
