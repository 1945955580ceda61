"""Emits one thread's work in each step of a sorted scatter. See `schedule.scatters`."""

from __future__ import annotations

from fusewright.graph.index import Axis
from fusewright.llvm.builder import I64, Reg, Variable
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.block import Block
from fusewright.targets.cuda.codegen.kernel import emit_stores
from fusewright.targets.cuda.codegen.place import Place, Span
from fusewright.targets.cuda.schedule.scatters import (
    CHUNK,
    DIGITS,
    NUMBER_BITS,
    CountDigits,
    GroupedScatter,
    SortByDigit,
)


def emit_count(block: Block, step: CountDigits, chunk: Reg, entries: Reg, counts: Reg) -> None:
    with block.fn.loop(0, DIGITS) as digit:
        device.store(_counter(block, step, counts, chunk, digit), chunk.like(0))
    with block.fn.loop(chunk * CHUNK, _chunk_end(block, step, chunk)) as position:
        counter = _counter(block, step, counts, chunk, _word(entries, position) >> step.bit)
        device.store(counter, device.load(counter, I64) + 1)


def emit_sort(
    block: Block, step: SortByDigit, chunk: Reg, entries: Reg, ends: Reg, result: Reg
) -> None:
    """Entries of one digit are placed from their end backwards, so the last comes first."""
    end = _chunk_end(block, step, chunk)
    with block.fn.loop(0, end - chunk * CHUNK) as done:
        entry = _word(entries, end - 1 - done)
        counter = _counter(block, step, ends, chunk, entry >> step.bit)
        place = device.load(counter, I64) - 1
        device.store(counter, place)
        device.store(result.offset(I64, place), entry)


def emit_group(block: Block, step: GroupedScatter, point: Reg) -> None:
    """There is a thread for each entry and element. Those at the start of a group apply it."""
    fn, kernel, entries = block.fn, step.kernel, block.pointers[step.entries]
    element, update = kernel.axes
    width, last = block.size(element.extent), block.size(update.extent - 1)
    first, column = point.binary("udiv", width), point.binary("urem", width)

    def group_at(position: Reg) -> Reg:
        return _word(entries, position.intrinsic("umin", last)) >> NUMBER_BITS

    group = group_at(first)
    with fn.when(first.eq(0) | group_at(first - 1).ne(group)):
        position = Variable(first)
        with fn.repeat() as again:
            number = _word(entries, position.value) & (1 << NUMBER_BITS) - 1
            place = _place_at(block, {element: column, update: number})
            emit_stores(place, kernel, kernel.stores, place.points())
            position.value += 1
            again.value = (position.value <= last) & group_at(position.value).eq(group)


def _place_at(block: Block, positions: dict[Axis, Reg]) -> Place:
    spans = {axis: Span(1, [at], [at], [None]) for axis, at in positions.items()}
    return Place(block, I64, {}, spans)


def _word(array: Reg, position: Reg) -> Reg:
    return device.load(array.offset(I64, position), I64)


def _chunk_end(block: Block, step: CountDigits | SortByDigit, chunk: Reg) -> Reg:
    return ((chunk + 1) * CHUNK).intrinsic("smin", block.size(step.count))


def _counter(
    block: Block, step: CountDigits | SortByDigit, counters: Reg, chunk: Reg, digits: Reg
) -> Reg:
    """The chunk's counter for the lowest of these digits."""
    return counters.offset(I64, (digits & DIGITS - 1) * block.size(step.points) + chunk)
