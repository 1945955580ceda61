"""Makes a store that keeps some of an argument's elements leave those untouched.

`x[mask] = v` arrives as `x = where(mask, v, x)`. Writing the other elements back would undo what
another of the user's threads has just written there.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import topological
from fusewright.kernel.ir import Buffer, Kernel, Load, Op, Store, Value, Values


def with_conditional_stores(kernel: Kernel, arguments: Collection[Buffer]) -> Kernel:
    if not any(x.buffer in arguments and _changes(x, Values()) for x in kernel.stores):
        return kernel
    values = Values()
    stores = (
        replace(store, condition=_changes(store, values) or store.condition)
        if store.buffer in arguments
        else store
        for store in values.copy(kernel.stores, {}, kernel.inner)
    )
    return replace(kernel, stores=tuple(stores))


def _changes(store: Store, values: Values) -> Value | None:
    """Where the store's selections do not lead to the old element. None stands for everywhere."""
    found: dict[Value, Value] = {}
    always = values.const(DType.bool, True)
    for value in () if store.revisits else topological([store.value]):
        if isinstance(value, Load) and not value.shift and not value.guarded:
            if (value.buffer, value.offset) == (store.buffer, store.offset):
                found[value] = values.const(DType.bool, False)
        elif isinstance(value, Op) and value.primitive == "select":
            condition, *sides = value.operands
            if any(side in found for side in sides):
                found[value] = values.op(
                    "select", condition, *(found.get(x, always) for x in sides)
                )
    return found.get(store.value) if isinstance(store.value, Op) else None
