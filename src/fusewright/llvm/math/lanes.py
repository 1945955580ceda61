"""Work across lanes: tests, slow paths, and instructions that come in fixed widths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fusewright.llvm.builder import I1, Reg, Variable


def any_lane(mask: Reg) -> Reg:
    if mask.type.lanes == 1:
        return mask
    return mask.fn.call(f"llvm.vector.reduce.or.{mask.type.suffix}", I1, [mask], pure=True)


@contextmanager
def variables(*values: Reg) -> Iterator[list[Variable]]:
    """Variables that the caller's later loops do not have to carry."""
    made = [Variable(value) for value in values]
    yield made
    for variable in made:
        variable.value.fn.variables.remove(variable)


def _window(value: Reg, start: int, width: int) -> Reg:
    """`width` lanes from `start` on, with copies of the last lane past the end."""
    lanes = value.type.lanes
    if lanes == width:
        return value
    if lanes == 1:
        return value.splat(width)
    return value.shuffle(None, [min(start + k, lanes - 1) for k in range(width)])


def in_registers(width: int, instruction: Callable[..., Reg], *operands: Reg) -> Reg:
    """Applies an instruction that takes exactly `width` lanes to operands of any length."""
    lanes = operands[0].type.lanes
    parts = [
        instruction(*(_window(operand, start, width) for operand in operands))
        for start in range(0, lanes, width)
    ]
    while len(parts) > 1:
        both = range(2 * parts[0].type.lanes)
        pairs = zip(parts[::2], [*parts[1::2], None], strict=False)
        parts = [low.shuffle(high, both) for low, high in pairs]
    return parts[0].extract(0) if lanes == 1 else _window(parts[0], 0, lanes)


def redo_rare_lanes(
    rare: Reg, results: Sequence[Reg], routine: Callable[..., Sequence[Reg]], *operands: Reg
) -> list[Reg]:
    """`results`, but in the lanes marked `rare`, what `routine` makes of `operands`.

    The routine is scalar code, emitted once a module. It must end for any operands, since it also
    sees the neighbours of a rare lane. Operands and results have one type.
    """
    fn, scalar = rare.fn, operands[0].type.times(1)
    name = f"math.{routine.__name__.strip('_')}.{scalar.suffix}"
    packed = scalar.times(len(results))
    if name not in fn.module.functions:
        helper = fn.module.function(name, packed, [scalar] * len(operands))
        answer = helper.poison(packed)
        for position, value in enumerate(routine(*helper.parameters)):
            answer = answer.insert(value, position)
        helper.ret(answer)
    with variables(*results) as slots, fn.when(any_lane(rare), likely=False):
        with fn.loop(0, rare.type.lanes) as lane:
            answer = fn.call(name, packed, [operand.extract(lane) for operand in operands])
            for position, slot in enumerate(slots):
                slot.value = slot.value.insert(answer.extract(position), lane)
        for slot, usual in zip(slots, results, strict=True):
            slot.value = rare.select(slot.value, usual)
    return [slot.value for slot in slots]
