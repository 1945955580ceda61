"""Leaves one call of a traced function to NumPy or another library, on real arrays."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.numpy.lazy import is_lazy
from fusewright.frontends.numpy.libraries import errors_are_fatal
from fusewright.frontends.numpy.scalars import pinned
from fusewright.frontends.numpy.trees import leaves, map_leaves

if TYPE_CHECKING:
    from fusewright.frontends.numpy.trace import Trace

PLAIN_VALUES = (np.number, np.bool_, np.dtype, int, float, complex, str, bytes, type(None))
# A read-only copy would not do for these, nor for `ufunc.at`, which writes to it all the same.
_NEED_THE_ARRAY = {np.may_share_memory, np.shares_memory, setattr, "strides", "base", "setflags"}


def escape(
    trace: Trace,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    reason: str | None,
    is_pure: bool,
) -> Any:
    """`reason` is None where nobody would expect a kernel.

    A pure function is one of NumPy's own: it keeps no array that it is given.
    """
    if trace.is_over:
        return function(*trace.real(args), **trace.real(kwargs))
    given = list(leaves((args, kwargs)))
    calls_back = not is_pure or any(callable(x) and type(x) is not type for x in given)
    if trace.is_repeatable and not calls_back and not errors_are_fatal():
        with suppress(Exception):
            return _on_constants(trace, function, args, kwargs)
    if function is bool and trace.can_branch_on(*args):
        truth = trace.branch_on(*args)
        trace.note(reason)
        return truth
    trace.flush_for(reason)
    result = function(*trace.real(args), **trace.real(kwargs))
    trace.note(reason)
    if calls_back or not all(map(_is_plain, leaves(result))):
        for x in filter(is_lazy, given):
            trace.expose(x._array)
    return _adopted(trace, result, given) if is_pure else result


def _adopted(trace: Trace, result: Any, given: list[Any]) -> Any:
    """The result, with lazy arrays for the new real ones."""
    known = {id(x._array): x for x in (*trace.live(), *filter(is_lazy, given))}
    foreign = [x for x in given if isinstance(x, np.ndarray) and not is_lazy(x)]
    foreign += [x._array for x in given if is_lazy(x) and x._is_exposed]

    def adopt(array: Any) -> Any:
        if type(array) is not np.ndarray or any(array is x for x in given):
            return array
        if id(array) in known:
            return known[id(array)]
        return trace.wrap(array, exposed=any(np.may_share_memory(array, x) for x in foreign))

    return map_leaves(adopt, result)


def _on_constants(trace: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Spares the flush where the operands owe nothing to data, and the call only reads them."""
    copies = []

    def value(x: Any) -> Any:
        if not is_lazy(x):
            return x
        array = trace.segment.without_data(trace.read(x)) if x._array is None else None
        if array is None:
            raise UnsupportedError
        array.flags.writeable = False
        copies.append(array)
        return array[()] if x._is_scalar else array

    if isinstance(getattr(function, "__self__", None), np.ufunc) or function in _NEED_THE_ARRAY:
        raise UnsupportedError
    result = function(*map_leaves(value, pinned(args)), **map_leaves(value, pinned(kwargs)))
    for x in leaves(result):
        is_empty_view = type(x) is np.ndarray and not x.size and x.base is not None
        if is_empty_view or not _is_plain(x) or any(np.may_share_memory(x, y) for y in copies):
            raise UnsupportedError
    return result


def _is_plain(value: Any) -> bool:
    """Whether it gives no hidden access to an array's memory."""
    return type(value) is np.ndarray or isinstance(value, PLAIN_VALUES)
