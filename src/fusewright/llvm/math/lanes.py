"""Work across lanes: tests, slow paths, and instructions that come in fixed widths."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fusewright.llvm.builder import I1, I8, Reg, Type, Variable
from fusewright.llvm.processor import LINE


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
    rare: Reg,
    results: Sequence[Reg],
    routine: Callable[..., Sequence[Reg]],
    *operands: Reg,
    width: int = 1,
) -> list[Reg]:
    """`results`, but in the lanes marked `rare`, what `routine` makes of `operands`.

    The routine takes up to `width` lanes at a time, and is emitted once a module. It must end for
    any operands, since it also sees the neighbours of a rare lane. Operands and results have one
    type.
    """
    fn, whole = rare.fn, operands[0].type
    part = whole.times(math.gcd(width, whole.lanes))

    def redone() -> list[Reg]:
        if part == whole:
            answers = _call(routine, operands, len(results))
            return [rare.select(*pair) for pair in zip(answers, results, strict=True)]
        marks = spilled(rare.convert("zext", I8))
        sources, targets = ([*map(spilled, side)] for side in (operands, results))
        with fn.loop(0, whole.lanes // part.lanes) as k:
            marked = marks.offset(part.of(I8), k).load(part.of(I8)).ne(0)
            with fn.when(any_lane(marked)):
                answers = _call(
                    routine, [x.offset(part, k).load(part) for x in sources], len(targets)
                )
                for answer, target in zip(answers, targets, strict=True):
                    place = target.offset(part, k)
                    place.store(marked.select(answer, place.load(part)))
        return [target.load(whole) for target in targets]

    return fn.branch(any_lane(rare), redone, lambda: results, likely=False)


def spilled(value: Reg) -> Reg:
    """A copy on the stack. To take a lane by a variable, LLVM would make one each time."""
    size = value.type.lanes * value.type.bits // 8
    place = value.fn.alloca(size, min(size & -size, LINE))
    place.store(value)
    return place


def _call(routine: Callable[..., Sequence[Reg]], operands: Sequence[Reg], count: int) -> list[Reg]:
    """Calls the routine as a function of the module, which returns `count` values."""
    fn, type = operands[0].fn, operands[0].type
    name = f"math.{routine.__name__.strip('_')}.{type.suffix}"
    record = Type("{" + ", ".join([str(type)] * count) + "}")
    if name not in fn.module.functions:
        helper = fn.module.function(name, record, [type] * len(operands))
        answer = helper.poison(record)
        for k, value in enumerate(routine(*helper.parameters)):
            answer = helper.emit(record, f"insertvalue {answer}, {value}, {k}")
        helper.ret(answer)
    answer = fn.call(name, record, operands)
    return [fn.emit(type, f"extractvalue {answer}, {k}") for k in range(count)]
