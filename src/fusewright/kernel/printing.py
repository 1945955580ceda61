"""Kernels as text."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright.graph.index import Axis
from fusewright.kernel.ir import (
    Buffer,
    Const,
    Kernel,
    Load,
    Op,
    Position,
    Running,
    Store,
    Total,
    Value,
)
from fusewright.kernel.sweeps import is_swept, needed, sweeps


def format_kernel(kernel: Kernel, name: Callable[[Buffer], str] = lambda b: b.name) -> str:
    """Complete: two kernels that print alike, buffer types aside, compute alike."""
    names = {
        value: f"{value.dtype}({value.value!r})" if isinstance(value, Const) else f"v{k}"
        for k, value in enumerate(kernel.values)
    }

    def address(access: Load | Store) -> str:
        shift = f" + {names[access.shift]}" if access.shift else ""
        return f"{name(access.buffer)}[{access.offset}{shift}]"

    def definition(value: Value) -> str:
        operands = ", ".join(names[operand] for operand in value.operands)
        match value:
            case Load():
                text = address(value) + " if inside" * value.guarded
            case Position():
                text = str(value.index)
            case Op():
                text = f"{value.primitive}({operands})"
            case Total() | Running():
                text = f"{type(value).__name__.lower()} {value.reducer}({operands})"
        return f"{names[value]}: {value.dtype} = {text}"

    def statement(store: Store) -> str:
        condition = f" if {names[store.condition]}" if store.condition else ""
        return f"{address(store)} {store.reducer or ''}= {names[store.value]}{condition}"

    def loop(axes: Sequence[Axis]) -> str:
        ranges = ", ".join(f"{axis} < {kernel.limits.get(axis, axis.extent)}" for axis in axes)
        return f"for {ranges}:" if axes else "once:"

    shown: set[Value] = set()

    def row_values(values: list[Value]) -> list[str]:
        fresh = [v for v in values if v.axes.isdisjoint(kernel.inner) and v not in shown]
        shown.update(fresh)
        return ["  " + definition(value) for value in fresh if not isinstance(value, Const)]

    lines = [loop(kernel.outer)]
    for sweep in sweeps(kernel):
        values = needed(kernel, sweep.roots)
        lines += [*row_values(values), "  " + loop(kernel.inner)]
        inside = [*(value for value in values if value not in shown), *sweep.totals]
        lines += [
            "    " + text for text in (*map(definition, inside), *map(statement, sweep.stores))
        ]
        shown.update(sweep.totals)
    last = [store for store in kernel.stores if not is_swept(kernel, store)]
    lines += row_values(needed(kernel, [value for store in last for value in store.operands]))
    return "\n".join(lines + ["  " + statement(store) for store in last])
