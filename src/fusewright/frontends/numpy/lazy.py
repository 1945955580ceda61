"""What a traced function gets in place of an array or of a NumPy scalar."""

from __future__ import annotations

import copy
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.frontends.numpy.bytecode import is_subscripting
from fusewright.frontends.numpy.scalars import ARITHMETIC, COMPARISONS, TracedArray
from fusewright.frontends.numpy.selection import Selection
from fusewright.frontends.numpy.storage import Place
from fusewright.graph.primitives import Array

if TYPE_CHECKING:
    from fusewright.frontends.numpy.trace import Trace


class Lazy(TracedArray):
    """It has real memory in `_array`, a `_place` in the pending graph, both, or a `_selection`.

    Its own fields start with an underscore, since the other names are ndarray's. `_is_exposed`
    says that code which the trace does not see may read or write the memory at any time.
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "_is_exposed",
        "_is_scalar",
        "_place",
        "_selection",
        "_trace",
    )
    __array_priority__ = 0.0

    _trace: Trace
    _array: Array | None
    _place: Place | None
    _selection: Selection | None
    _is_scalar: bool
    _is_exposed: bool

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            self._trace.dispatch(setattr, (self, name, value), {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self._is_scalar else np.ndarray

    @property
    def _model(self) -> Any:
        if self._selection is not None:
            self._trace.flush_for(None)
        return self._array if self._place is None else self._place.window

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._selection is not None:
            return self._selection.values.node.dtype.numpy
        dtype: np.dtype[Any] = self._model.dtype if self._place is None else self._model.dtype.numpy
        return dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self._model.shape
        return shape if self._place is None else tuple(map(self._place.sizes.pin, shape))

    @property
    def ndim(self) -> int:
        return self._selection.whole_axes + 1 if self._selection else len(self._model.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        length: int = self._model.shape[0]
        return length if self._place is None else self._place.sizes.pin(length)

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self._trace.dispatch(operator.getitem, (self, key), {})

    def __getattr__(self, name: str) -> Any:
        attribute = None if name.startswith("_") else getattr(self.__class__, name, None)
        if attribute is None:
            raise AttributeError(f"'numpy.{self.__class__.__name__}' has no attribute {name!r}")
        member, trace = Member(name, callable(attribute)), self._trace
        if member.is_method:
            return lambda *args, **kwargs: trace.dispatch(member, (self, *args), kwargs)
        return trace.dispatch(member, (self,), {})

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._trace.dispatch(function, inputs, kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return self._trace.dispatch(function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self._trace.release(self, is_expected=is_subscripting(sys._getframe(1)))
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self)[() if self._is_scalar else ...].__reduce_ex__(protocol)


class Member(str):
    """A method or an attribute of ndarray, as a function of the array."""

    is_method: bool

    def __new__(cls, name: str, is_method: bool = True) -> Member:
        self = super().__new__(cls, name)
        self.is_method, self.__name__ = is_method, name  # type: ignore[attr-defined]
        return self

    def __call__(self, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = getattr(array, self)
        return found(*args, **kwargs) if self.is_method else found


def is_lazy(x: object) -> bool:
    return type(x) is Lazy


def for_program(x: Any) -> Any:
    """`x`, unless it is an empty mask: NumPy takes a stand-in for one as a list of integers."""
    if not is_lazy(x) or x._selection or x.ndim < 2 or x.dtype != bool or 0 not in x._model.shape:
        return x
    return np.zeros(x.shape, bool) if x._array is None else x._array


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: self._trace.dispatch(function, (self, *rest), {})


def _reflect(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self._trace.dispatch(function, (other, self), {})


def _define_operators() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Lazy, f"__{name}__", method)

    binary = [*ARITHMETIC, "matmul"]
    others = ["neg", "pos", "abs", "invert", "setitem", "contains", "index"]
    for name in (*binary, *(f"i{name}" for name in binary), *COMPARISONS, *others):
        define(name, _forward(getattr(operator, f"__{name}__")))
    for name in binary:
        define(f"r{name}", _reflect(getattr(operator, f"__{name}__")))
    function: Any
    conversions = bool, int, float, complex, str, repr, format
    for function in (*conversions, hash, round, divmod, copy.copy, math.trunc):
        define(function.__name__, _forward(function))
    define("rdivmod", _reflect(divmod))
    define("deepcopy", lambda self, _: copy.copy(self))


_define_operators()
