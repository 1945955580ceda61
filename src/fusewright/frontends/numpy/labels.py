"""pandas' Series and DataFrames, and xarray's DataArrays, in work that goes element by element.

Neither library is imported here: a program that has such an object has done so.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy.graph_breaks import GraphBreak
from fusewright.frontends.numpy.lazy import Arraylike, Lazy, is_lazy
from fusewright.frontends.numpy.scalars import current, is_host_number
from fusewright.frontends.numpy.storage import Storage
from fusewright.frontends.numpy.trace import EXTENSIONS, Trace, name_of
from fusewright.frontends.numpy.trees import leaves
from fusewright.graph.index import Shape

_CLASSES = (("pandas", "Series"), ("pandas", "DataFrame"), ("xarray", "DataArray"))
# The operators that both libraries leave to NumPy, and the kinds of types for which they do.
_OPERATORS: dict[Any, str] = {
    **dict.fromkeys((operator.add, operator.sub, operator.mul, operator.truediv), "iuf"),
    **dict.fromkeys((operator.neg, operator.pos, operator.abs), "iuf"),
    **dict.fromkeys((operator.lt, operator.le, operator.gt, operator.ge), "iuf"),
    **dict.fromkeys((operator.eq, operator.ne), "biuf"),
    **dict.fromkeys((operator.and_, operator.or_, operator.xor, operator.invert), "b"),
    operator.pow: "f",
}
_DIVISIONS = (np.floor_divide, np.remainder)  # pandas has its own results for a zero divisor


class Labelled(Arraylike):
    """`_models` are the real objects whose labels it has, by their sources."""

    _has_attributes_of_its_own = True

    def __init__(
        self, trace: Trace, models: dict[str, Any], site: Hashable, values: Any = None
    ) -> None:
        self._trace, self._models, self._site, self._held = trace, models, site, values
        trace.holders.append(self)
        self._class = type(next(iter(models.values())))

    @property
    def _values(self) -> Lazy:
        if self._held is None:
            ((source, model),) = self._models.items()
            wrapper, values = self._trace.wrapper, values_of(model)
            name = wrapper.assign(wrapper.call(values_of, source))
            wrapper.require_type(name, values)
            if values is None:
                raise GraphBreak(
                    f"a {self._class.__name__} has attributes, or is not of one numeric type"
                )
            self._held = self._trace.given(values, name, self._site)
        return self._held  # type: ignore[no-any-return]

    @property
    def _shape(self) -> Shape:
        return self._values._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._class.__name__ == "DataFrame":
            raise GraphBreak("a DataFrame has no `dtype`")
        return self._values.dtype

    def _storages(self) -> list[Storage]:
        return [] if self._held is None else self._held._storages()

    def _spell(self, values: str) -> str:
        return self._trace.wrapper.call(relabelled, values, *self._models)


def read(trace: Trace, value: Any, source: str, site: Hashable) -> Labelled | None:
    if not any(
        type(value) is getattr(sys.modules.get(module), name, None) for module, name in _CLASSES
    ):
        return None
    x = Labelled(trace, {source: value}, site)
    x._source = source
    return x


def values_of(x: Any) -> Any:
    """The array of an object whose arithmetic is NumPy's, and otherwise None."""
    kind = type(x).__name__
    if x.attrs or (kind != "DataArray" and not x.flags.allows_duplicate_labels):
        return None
    dtype, *others = set(x.dtypes) or [None] if kind == "DataFrame" else [x.dtype]
    if others or not isinstance(dtype, np.dtype) or dtype.kind not in "biuf" or dtype.itemsize > 8:
        return None
    values = x.data if kind == "DataArray" else x.to_numpy()
    return values if type(values) is np.ndarray and values.ndim and dtype.isnative else None


def have_same_labels(a: Any, b: Any) -> bool:
    if type(a).__name__ == "DataArray":
        return bool(a.dims == b.dims and a.coords.identical(b.coords))
    return all(x is y or x.identical(y) for x, y in zip(a.axes, b.axes, strict=True))


def relabelled(values: Any, first: Any, *others: Any) -> Any:
    kind = type(first)
    if kind.__name__ == "DataFrame":
        return kind(values, first.index, first.columns, copy=False)
    is_named = all(x.name is first.name or (x.name == first.name) is True for x in others)
    name = first.name if is_named else None
    if kind.__name__ == "Series":
        return kind(values, first.index, name=name, copy=False)
    return kind(values, first.coords, first.dims, name)


def _apply(trace: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    labelled = [x for x in leaves((tuple(args), kwargs)) if type(x) is Labelled]
    if not labelled:
        return NotImplemented
    first, wrapper = labelled[0], trace.wrapper
    if function is operator.getitem and type(args[1]) is str and first._source:
        return _column(trace, first, args[1])
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    kinds = _OPERATORS.get(function, "f" if is_ufunc and function not in _DIVISIONS else "")
    if is_ufunc and function.nin == 1:
        kinds = "iuf"
    refusal = GraphBreak(f"{name_of(function)} is not compiled for a {first._class.__name__}")
    if not kinds or kwargs or any(x._class is not first._class for x in labelled):
        raise refusal
    operands = [x._values if type(x) is Labelled else x for x in args]
    for x, own in zip(operands, args, strict=True):
        if type(own) is Labelled:
            fits = x.dtype.kind in kinds
        elif is_lazy(x) and not x._is_scalar:
            fits = x.dtype.kind in kinds and x.ndim == first.ndim
        else:  # pandas may take a NumPy scalar for a Python one, which promotes differently
            kind = x._kind if is_lazy(x) else type(current(x)) if is_host_number(x) else None
            is_wide = all(y._values.dtype == np.float64 for y in labelled)
            fits = (
                kind is bool
                if kinds == "b"
                else kind in (int, float) or (is_wide and kind is np.float64)
            )
        if not fits:
            raise refusal
        if is_lazy(x) and not x._is_scalar:
            trace.sizes.conform(trace.read(x), first._shape)
    models = {source: model for x in labelled for source, model in x._models.items()}
    (source, model), *others = models.items()
    for other, value in others:
        are_same = have_same_labels(model, value)
        wrapper.require_same(wrapper.call(have_same_labels, source, other), are_same)
        if not are_same:
            raise GraphBreak("the labels of its operands differ")
    return Labelled(trace, models, None, trace.dispatch(function, operands, {}))


def _column(trace: Trace, table: Labelled, name: str) -> Labelled:
    wrapper, model = trace.wrapper, table._models[str(table._source)]
    if table._class.__name__ != "DataFrame" or name not in model.columns:
        raise GraphBreak(f"indexing a {table._class.__name__} is not compiled")
    source, column = wrapper.assign(f"{table._source}[{wrapper.constant(name)}]"), model[name]
    wrapper.require_type(source, column)
    found = read(trace, column, source, (table._site, name))
    assert found is not None
    return found


EXTENSIONS.insert(0, _apply)
