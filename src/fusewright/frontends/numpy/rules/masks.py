"""Reading under a boolean mask, and working on what has been read. See `selection`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fusewright.frontends.numpy.lazy import Lazy, is_lazy
from fusewright.frontends.numpy.rules.common import require, rule
from fusewright.frontends.numpy.selection import Selection
from fusewright.frontends.numpy.sizes import LARGEST_SIZE
from fusewright.frontends.numpy.trace import Trace
from fusewright.frontends.numpy.trees import map_leaves
from fusewright.graph.index import volume
from fusewright.graph.nodes import Node, iota

_Result = TypeVar("_Result")

# Colours and coordinates. On longer rows, NumPy gains too much by skipping those not selected.
_LONGEST_ROW = 4


def selection_of(x: Any) -> Selection | None:
    return x._selection if is_lazy(x) else None


def is_worth_selecting(trace: Trace, a: Lazy, rank: int) -> bool:
    """Whether work on all rows costs little more than work on those that a mask picks."""
    row = a._shape[rank:]
    return bool(rank) and len(row) <= 1 and trace.sizes.value(volume(row)) <= _LONGEST_ROW


def select(trace: Trace, values: Node, mask: Any) -> Lazy:
    chosen = trace.sizes.conform(trace.read(mask), values.shape[: mask.ndim])
    return trace.selected(Selection(trace.holding(values), trace.holding(chosen), trace.checkpoint))


@rule(np.nonzero, "nonzero")
def nonzero(trace: Trace, a: Any) -> tuple[Lazy, ...]:
    mask = trace.lazy(a).astype(bool)
    require(mask.ndim, "an array without dimensions")
    return tuple(select(trace, iota(mask._shape, k), mask) for k in range(mask.ndim))


rule(np.flatnonzero)(lambda trace, a: nonzero(trace, a.flatten())[0])
rule(np.argwhere)(lambda trace, a: np.stack(nonzero(trace, a), 1))


def as_mask(trace: Trace, a: Lazy, key: Any) -> Any:
    """`a[np.nonzero(mask)]` is `a[mask]`. Any other key is given back."""
    items = [selection_of(x) for x in (key if type(key) is tuple else (key,))]
    if not items or (first := items[0]) is None or first.mask.ndim != len(items):
        return key
    mask = trace.read(first.mask)
    is_mask = mask.shape == a._shape[: mask.rank] and all(
        x is not None
        and x.is_under(trace, mask, 0)
        and trace.are_equal(trace.read(x.values), iota(mask.shape, k))
        for k, x in enumerate(items)
    )
    return first.mask if is_mask else key


def on_selections(plain: Callable[..., _Result]) -> Callable[..., _Result]:
    """Lets a rule that works element by element take selections, if they share their mask."""

    @functools.wraps(plain)
    def meaning(*args: Any, **named: Any) -> Any:
        outs = named.get("out") or ()
        operands: tuple[Any, ...] = (*args, *outs, named.get("where"))
        picked = {id(x): x for x in operands if selection_of(x)}
        if not picked:
            return plain(*args, **named)
        some = next(iter(picked.values()))
        trace, first = some._trace, some._selection
        if not all(_lines_up(trace, x, first) for x in operands):
            return plain(*args, **named)
        full = {key: x._selection.values for key, x in picked.items()}
        args, named = map_leaves(lambda x: full.get(id(x), x), (args, named))
        result = plain(*args, **named)
        same = {id(full[key]): x for key, x in picked.items()}

        def selected(x: Lazy) -> Any:
            if id(x) in same:
                return same[id(x)]
            return trace.selected(replace(first, values=x))

        return map_leaves(selected, result)

    return meaning


def _lines_up(trace: Trace, x: Any, selection: Selection) -> bool:
    """Whether it meets the same elements in the full arrays as it would in the short ones."""
    if own := selection_of(x):
        return own.is_under(trace, trace.read(selection.mask), selection.whole_axes)
    is_array = is_lazy(x) or isinstance(x, np.ndarray | list | tuple | range)
    return not is_array or trace.lazy(x).ndim <= selection.whole_axes


def length(trace: Trace, selection: Selection) -> Lazy:
    return trace.scalar(trace.read(selection.mask.sum()), int, LARGEST_SIZE)
