"""Reading under a boolean mask, and working on what has been read. See `selection`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fusewright.frontends.numpy.lazy import Lazy, is_lazy
from fusewright.frontends.numpy.rules.common import require
from fusewright.frontends.numpy.selection import Selection
from fusewright.frontends.numpy.sizes import LARGEST_SIZE
from fusewright.frontends.numpy.trace import Trace
from fusewright.frontends.numpy.trees import map_leaves
from fusewright.graph.index import volume

_Result = TypeVar("_Result")

# Colours and coordinates. On longer rows, NumPy gains too much by skipping those not selected.
_LONGEST_ROW = 4


def selection_of(x: Any) -> Selection | None:
    return x._selection if is_lazy(x) else None


def select(trace: Trace, a: Lazy, mask: Any) -> Lazy:
    sizes, shape, rank = trace.sizes, a._shape, mask.ndim
    chosen = sizes.conform(trace.read(mask), shape[:rank])
    is_short = a.ndim <= rank + 1 and sizes.value(volume(shape[rank:])) <= _LONGEST_ROW
    require(rank and is_short, "a boolean mask")
    return trace.selected(Selection(trace.holding(trace.read(a)), trace.holding(chosen)))


def on_selections(rule: Callable[..., _Result]) -> Callable[..., _Result]:
    """Lets a rule that works element by element take selections, if they share their mask."""

    @functools.wraps(rule)
    def meaning(*args: Any, **named: Any) -> Any:
        outs = named.get("out") or ()
        operands: tuple[Any, ...] = (*args, *outs, named.get("where"))
        picked = {id(x): x for x in operands if selection_of(x)}
        if not picked:
            return rule(*args, **named)
        some = next(iter(picked.values()))
        trace, first = some._trace, some._selection
        require(all(_lines_up(trace, x, first) for x in operands), "a boolean mask")
        full = {key: x._selection.values for key, x in picked.items()}
        args, named = map_leaves(lambda x: full.get(id(x), x), (args, named))
        result = rule(*args, **named)
        same = {id(full[key]): x for key, x in picked.items()}

        def selected(x: Lazy) -> Any:
            if id(x) in same:
                return same[id(x)]
            return trace.selected(Selection(x, first.mask))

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
