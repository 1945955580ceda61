"""Kernels and programs as text."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence

from fusewright.graph.index import Axis, Size
from fusewright.graph.printing import printable
from fusewright.kernel.ir import (
    BindStep,
    Buffer,
    Const,
    IfStep,
    Invocation,
    Kernel,
    Load,
    LoopStep,
    Nest,
    Op,
    Position,
    Program,
    Running,
    Step,
    Store,
    Total,
    Value,
)
from fusewright.kernel.sweeps import is_swept, needed, sweeps


def format_program(
    program: Program, text_of: Callable[[int], str] | None = None, titled: bool = True
) -> str:
    """`text_of` gives each step's text by its number, for a caller that has more to say of it."""
    parts = []
    for number, step in enumerate(program.steps):
        title = f"kernel {number}: {printable(', '.join(step.origins))}".rstrip(": ")
        text = text_of(number) if text_of else format_step(step)
        parts.append(f"{title}\n{text}" if titled else text)
    return "\n\n".join(parts)


def format_step(step: Step) -> str:
    if isinstance(step, Kernel):
        return format_kernel(step)
    if isinstance(step, Invocation):
        writes, reads = (", ".join(b.name for b in side) for side in (step.writes, step.reads))
        return f"{writes} = {printable(step.name)}({reads})"
    return format_nest(step, [format_program(body, titled=False) for body in step.bodies])


def format_nest(nest: Nest, bodies: Sequence[str]) -> str:
    """`bodies` is the text of each."""
    return "\n".join(
        f"{heading}:\n{textwrap.indent(text or 'nothing', '    ')}"
        for heading, text in zip(nest_headings(nest), bodies, strict=True)
    )


def nest_headings(nest: Nest) -> list[str]:
    def value(source: Buffer | Size) -> str:
        return f"{source.name}[0]" if isinstance(source, Buffer) else str(source)

    if isinstance(nest, LoopStep):
        most = nest.counter.most
        heading = f"loop {nest.counter}" + ("" if most is None else f" < {most + 1}")
        heading += f" while {value(nest.condition)}" if nest.condition else ""
        headings = [heading + " in parallel" * nest.is_parallel]
    elif isinstance(nest, IfStep):
        headings = [f"if {value(nest.condition)} > 0", "else"]
    else:
        assert isinstance(nest, BindStep)
        headings = ["with " + ", ".join(f"{x} = {value(v)}" for x, v in nest.sizes.items())]
    return headings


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
