"""An array or a scalar that a kernel is going to compute.

It never reaches the user's code. It has NumPy's operators and protocols so that a rule can be
written as a few lines of NumPy.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fusewright.frontends.numpy.graph_breaks import GraphBreak, NotUniform
from fusewright.frontends.numpy.scalars import ARITHMETIC, COMPARISONS, Traced
from fusewright.frontends.numpy.selection import Selection
from fusewright.frontends.numpy.storage import Place, Storage
from fusewright.graph.index import Shape, Size, volume
from fusewright.graph.primitives import Array

if TYPE_CHECKING:
    from fusewright.frontends.numpy.trace import Trace

PYTHON_TYPES = (bool, int, float, complex)
ANY_INT64 = 1 << 63


class Arraylike(Traced):
    """Its own fields start with an underscore, since the other names are ndarray's."""

    _trace: Trace
    _kind: type | None = None  # of a scalar: one of NumPy's types, or one of Python's
    _source: str | None = None  # where a plan finds it, if it is an object that exists already
    _class: type = np.ndarray
    _has_attributes_of_its_own = False

    def _storages(self) -> list[Storage]:
        raise NotImplementedError

    @property
    def _shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    @property
    def _is_scalar(self) -> bool:
        return self._kind is not None

    @property
    def _is_python(self) -> bool:
        return self._kind in PYTHON_TYPES

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self._trace.integer, self._shape))

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Any:
        return self._trace.integer(volume(self._shape))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self._trace.integer(volume(self._shape) * self.itemsize)

    def __len__(self) -> int:
        return self._trace.sizes.pin(self._shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self._trace.dispatch(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self._trace.dispatch(operator.setitem, (self, key, value), {})

    def __getattr__(self, name: str) -> Any:
        owner = self._kind or np.ndarray
        if name.startswith("_") or not hasattr(owner, name):
            raise AttributeError(name)
        if callable(getattr(owner, name)):
            return lambda *args, **kwargs: self._trace.dispatch(name, (self, *args), kwargs)
        return self._trace.dispatch(name, (self,), {})

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._trace.dispatch(function, inputs, kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return self._trace.dispatch(function, args, kwargs)

    def _needs_value(self, *_: Any, **__: Any) -> NoReturn:
        if self._kind is int:
            raise NotUniform("it needs the value of an integer that is computed as it runs")
        raise GraphBreak("it needs a value that depends on data")

    __array__ = __bool__ = __index__ = __int__ = __float__ = _needs_value
    __hash__: Any = None


class Lazy(Arraylike):
    """It has a `_place` or a `_selection`. An array from outside gets its place when first used."""

    _place: Place | None = None
    _selection: Selection | None = None
    _array: Array | None = None
    _is_frozen = False
    _bound = ANY_INT64  # of the absolute value of a Python integer
    _facts: tuple[list[Size], list[Size]] = ([], [])  # what is at least 0 if it is false, or true
    _exact: Lazy | None = None  # the same number in a wider type, from which it was converted

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def _storages(self) -> list[Storage]:
        return [self._place.storage] if self._place else []

    @property
    def _shape(self) -> Shape:
        return self._trace.place(self).window.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        whole = self._selection.values if self._selection else self
        return self._trace.place(whole).window.dtype.numpy

    @property
    def ndim(self) -> int:
        return self._selection.whole_axes + 1 if self._selection else len(self._shape)


def is_lazy(x: object) -> bool:
    return type(x) is Lazy


def _define_operators() -> None:
    def define(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
        def method(self: Arraylike, *rest: Any) -> Any:
            return self._trace.dispatch(
                function, (*rest, self) if is_reflected else (self, *rest), {}
            )

        setattr(Arraylike, f"__{name}__", functools.wraps(function)(method))

    binary = [*ARITHMETIC, "matmul"]
    unary = ["neg", "pos", "abs", "invert"]
    for name in (*binary, *(f"i{name}" for name in binary), *COMPARISONS, *unary):
        define(name, getattr(operator, f"__{name}__"))
    for name in binary:
        define(f"r{name}", getattr(operator, f"__{name}__"), is_reflected=True)


_define_operators()
