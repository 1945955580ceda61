"""Orders a kernel's work into passes over its inner axes."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.graph.index import axes_of
from fusewright.kernel.ir import Kernel, Store, Total, Value
from fusewright.system.forks import cached_property


@dataclass(frozen=True)
class Sweep:
    """One pass: it accumulates `totals` and does `stores`, and reads only earlier totals."""

    totals: tuple[Total, ...]
    stores: tuple[Store, ...]

    @cached_property
    def roots(self) -> list[Value]:
        users: list[Total | Store] = [*self.totals, *self.stores]
        return [value for user in users for value in user.operands]


def is_swept(kernel: Kernel, store: Store) -> bool:
    """Whether the store lies inside a sweep, rather than after the last."""
    return bool(kernel.inner) and (
        store.revisits or not axes_of(store.offset).isdisjoint(kernel.inner)
    )


def sweeps(kernel: Kernel) -> list[Sweep]:
    if not kernel.inner:
        return []
    depth = kernel.depths
    totals = [value for value in kernel.values if isinstance(value, Total)]
    swept = [store for store in kernel.stores if is_swept(kernel, store)]
    ready = [max(depth[value] for value in store.operands) for store in swept]
    count = max([*(depth[total] for total in totals), *(k + 1 for k in ready)], default=0)
    # What overwrites an operand waits until no later sweep can need the old value.
    turns = [
        count - 1 if s.buffer in kernel.reads else k for s, k in zip(swept, ready, strict=True)
    ]
    return [
        Sweep(
            tuple(total for total in totals if depth[total] == k + 1),
            tuple(store for store, turn in zip(swept, turns, strict=True) if turn == k),
        )
        for k in range(count)
    ]


def needed(
    kernel: Kernel, roots: list[Value], known: frozenset[Value] = frozenset()
) -> list[Value]:
    """The values behind `roots`, operands first, not looking behind totals and `known` values."""
    wanted = set(roots)
    for value in reversed(kernel.values):
        if value in wanted and not isinstance(value, Total) and value not in known:
            wanted.update(value.operands)
    return [value for value in kernel.values if value in wanted]
