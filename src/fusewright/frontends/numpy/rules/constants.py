"""NumPy's functions on arguments that hold no array. Most are simply called, once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fusewright.errors import FusewrightError
from fusewright.frontends.numpy import complexes
from fusewright.frontends.numpy.graph_breaks import GraphBreak
from fusewright.frontends.numpy.scalars import (
    BOOL_TYPES,
    NUMBER_TYPES,
    Varying,
    compute,
    current,
    is_host_number,
    pinned,
)
from fusewright.frontends.numpy.trace import Trace, name_of
from fusewright.frontends.numpy.trees import leaves, map_leaves

# Their results follow from their arguments alone, as do those of the functions with rules.
_PURE_NAMES = """
    angle argsort bartlett blackman broadcast_shapes can_cast delete dtype finfo geomspace hamming
    hanning iinfo insert issubdtype ix_ kaiser kron linspace logspace median promote_types
    resize sort tri tril_indices triu_indices unique vander fft.fftfreq fft.rfftfreq fft.fftshift
    linalg.det linalg.inv polynomial.legendre.leggauss
"""
_PURE = {
    name.rpartition(".")[2]: f"numpy.{name}".rpartition(".")[0] for name in _PURE_NAMES.split()
}
# A kernel makes these as it goes, which is quicker than reading them.
_MADE_BY_KERNELS = (
    np.zeros,
    np.ones,
    np.empty,
    np.full,
    np.eye,
    np.identity,
    np.arange,
    np.ndarray,
    np.indices,
)
_GRIDS = (np.mgrid.__getitem__, np.ogrid.__getitem__)


def is_pure(function: Any) -> bool:
    owner = getattr(function, "__self__", function)
    if isinstance(owner, np.ufunc):
        return not all("O" in types for types in owner.types)  # as is one from `frompyfunc`
    home = _PURE.get(getattr(function, "__name__", ""))
    return function in _GRIDS or (home is not None and str(function.__module__).startswith(home))


def without_arrays(trace: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    varying = [x for x in leaves((args, kwargs)) if type(x) is Varying]
    is_on_numbers = isinstance(function, np.ufunc) or function in NUMBER_TYPES
    if is_on_numbers and not kwargs and all(map(is_host_number, args)):
        return compute(function, *args)
    if function in _MADE_BY_KERNELS or (
        varying and function in (np.linspace, np.array, np.asarray)
    ):
        with suppress(FusewrightError, TypeError):
            return trace.dispatch(function, args, kwargs)

    def with_numbers(*numbers: Any) -> Any:
        given: Iterator[Any] = iter(numbers)
        filled = map_leaves(lambda x: next(given) if type(x) is Varying else x, (args, kwargs))
        return function(*filled[0], **filled[1])

    result = with_numbers(*map(current, varying))
    if varying and type(result) in NUMBER_TYPES | BOOL_TYPES:
        return compute(with_numbers, *varying)
    pinned(varying)
    arrays = [x for x in leaves(result) if type(x) is np.ndarray]
    for k, x in enumerate(arrays):
        if not x.flags.writeable or any(np.may_share_memory(x, y) for y in arrays[:k]):
            raise GraphBreak(f"{name_of(function)} gives a view of constants")
    return result


def adopted(trace: Trace, result: Any) -> Any:
    """The result, with lazy arrays for real ones."""

    def adopt(x: Any) -> Any:
        if isinstance(x, np.generic) and not is_host_number(x):
            raise GraphBreak(f"the data type {x.dtype} is not supported")
        if type(x) is not np.ndarray:
            return x
        if x.dtype in complexes.DTYPES:
            return complexes.paired(trace, trace.fixed(x.real), trace.fixed(x.imag), None)
        return trace.fixed(x)

    return map_leaves(adopt, result)
