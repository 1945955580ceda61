"""Finds the float32 values that are only widened halves. Matrix units take those as they were."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusewright.graph.dtypes import DType
from fusewright.kernel.ir import Buffer, Const, Kernel, Load, Op, Program, Value, Values


def as_halves(wide: Sequence[Value]) -> list[Value] | None:
    """The same numbers in one half type, if they are sure to fit."""
    if all(value.dtype is DType.float32 for value in wide):
        for dtype in (DType.float16, DType.bfloat16):
            narrow = [half for value in wide if (half := _narrowed(value, dtype))]
            if len(narrow) == len(wide) and not all(isinstance(x, Const) for x in wide):
                return narrow
    return None


def _narrowed(value: Value, dtype: DType) -> Value | None:
    match value:
        case Op(primitive="cast", operands=(source,)) if source.dtype is dtype:
            return source
        case Const() if dtype.convert(value.value) == value.value:
            return Values().const(dtype, value.value)
        case Op(primitive="select", operands=(condition, *sides)):
            chosen, otherwise = (_narrowed(side, dtype) for side in sides)
            if chosen and otherwise:
                return replace(value, dtype=dtype, operands=(condition, chosen, otherwise))
    return None


def with_narrow_scratch(program: Program) -> Program:
    """Keeps as halves the scratch buffers that would hold nothing but widened halves."""
    fixed = {*program.inputs, *program.outputs}
    stored: dict[Buffer, list[Value]] = {}
    for step in program.steps:
        if not isinstance(step, Kernel):
            fixed.update(step.reads, step.writes)
            continue
        fixed.update(load.buffer for load in step.loads if load.shift)
        fixed.update(store.buffer for store in step.stores if store.revisits)
        for store in step.stores:
            stored.setdefault(store.buffer, []).append(store.value)
    narrow = {
        buffer: replace(buffer, dtype=halves[0].dtype)
        for buffer, values in stored.items()
        if buffer not in fixed and (halves := as_halves(values))
    }
    steps = [_rewritten(s, narrow) if isinstance(s, Kernel) else s for s in program.steps]
    pieced = frozenset(narrow.get(buffer, buffer) for buffer in program.pieced)
    return replace(program, steps=tuple(steps), pieced=pieced)


def _rewritten(kernel: Kernel, narrow: Mapping[Buffer, Buffer]) -> Kernel:
    if narrow.keys().isdisjoint((*kernel.reads, *kernel.writes)):
        return kernel
    values = Values()

    def widened(value: Value) -> Value | None:
        if not isinstance(value, Load) or value.buffer not in narrow:
            return None
        half = values.load(narrow[value.buffer], value.offset, value.guarded)
        return values.cast(half, value.dtype)

    stores = values.copy(kernel.stores, {}, kernel.inner, widened, narrow)
    rounded = (replace(x, value=values.cast(x.value, x.buffer.dtype)) for x in stores)
    return replace(kernel, stores=tuple(rounded))
