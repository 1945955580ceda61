"""Moves lanes between registers with as few two-input shuffles as a simple search finds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from fusewright.llvm.builder import F32, Reg
from fusewright.llvm.reducing import Combine, combine_all

Cell = tuple[Reg, int]  # a register, and a lane of it
Lanes = Sequence[Cell | None]  # what a new register should hold; None is a lane nobody reads


def permute(wanted: Sequence[Lanes]) -> list[Reg]:
    """New registers, as wide as those that the cells lie in.

    Where each draws on many registers, the halves of those are first packed apart in the order
    in which they are wanted. That makes a transposition of n registers n log n shuffles.
    """
    if all(len(_sources([lanes])) <= 3 for lanes in wanted):
        return [_collect(lanes) for lanes in wanted]
    sources = _sources(wanted)
    if _are_half_filled(sources):
        return _permute_in_pairs(sources, wanted)
    width, middle = sources[0].type.lanes, len(sources) // 2
    moved: dict[Cell, Cell] = {}
    for half in (set(sources[:middle]), set(sources[middle:])):
        packs: list[list[Cell]] = [[]]
        seen: set[Cell] = set()
        for lanes in wanted:
            cells = [c for c in dict.fromkeys(lanes) if c and c[0] in half and c not in seen]
            if len(packs[-1]) + len(cells) > width:
                packs.append([])
            packs[-1] += cells
            seen.update(cells)
        for pack in packs:  # neighbours stay together, so that they move as one wide lane
            pack.sort(key=lambda cell: (sources.index(cell[0]), cell[1]))
        for pack, register in zip(packs, permute(packs), strict=True):
            moved |= {cell: (register, lane) for lane, cell in enumerate(pack)}
    return [_collect([cell and moved[cell] for cell in lanes]) for lanes in wanted]


def _are_half_filled(sources: Sequence[Reg]) -> bool:
    """Whether two would fit a register that any shuffle rearranges in one instruction."""
    type, features = sources[0].type, sources[0].fn.module.features
    return type.bits >= 16 and type.bits * type.lanes == 256 and "avx512bw" in features


def _permute_in_pairs(sources: Sequence[Reg], wanted: Sequence[Lanes]) -> list[Reg]:
    """Half as many registers, twice as wide, take less than half as many shuffles."""
    width = sources[0].type.lanes
    pairs = zip_longest(sources[::2], sources[1::2])
    joined = [_sealed(low.shuffle(high or low, range(2 * width))) for low, high in pairs]
    places = {source: (joined[k // 2], k % 2 * width) for k, source in enumerate(sources)}
    cells = [
        cell and (places[cell[0]][0], places[cell[0]][1] + cell[1])
        for lanes in wanted
        for cell in (*lanes, *[None] * (width - len(lanes)))
    ]
    both = permute([cells[k : k + 2 * width] for k in range(0, len(cells), 2 * width)])
    halves = range(width), range(width, 2 * width)
    return [both[k // 2].shuffle(None, halves[k % 2]) for k in range(len(wanted))]


def _sources(wanted: Sequence[Lanes]) -> list[Reg]:
    return list(dict.fromkeys(cell[0] for lanes in wanted for cell in lanes if cell))


def _collect(lanes: Lanes) -> Reg:
    """Unread lanes keep a real value, since a poison lane would spoil tests on the whole."""
    first, *others = _sources([lanes])
    width = first.type.lanes
    picks = [cell[1] if cell and cell[0] is first else k for k, cell in enumerate(lanes)]
    picks += range(len(picks), width)
    if not others:
        is_unmoved = picks == list(range(width))
        return first if is_unmoved else _sealed(opaque_bytes(first).shuffle(None, picks))
    for source in others:
        for k, cell in enumerate(lanes):
            if cell and cell[0] is source:
                picks[k] = width + cell[1]
        first, picks = opaque_bytes(first).shuffle(opaque_bytes(source), picks), list(range(width))
    return _sealed(first)


def opaque_bytes(register: Reg) -> Reg:
    """For either side of a shuffle. LLVM 22 loops for ever when it can see through one of bytes
    to arithmetic of which only the lowest lanes are used."""
    return _sealed(register) if register.type.bits == 8 else register


def _sealed(register: Reg) -> Reg:
    """Hides from LLVM how a 512-bit register is made, and which of its lanes are read.

    Where only the lowest 128 bits are, LLVM 22 narrows a permutation of 64-bit lanes to one that
    picks the wrong lane.
    """
    bits = register.type.bits * register.type.lanes
    is_wide = bits >= 512 and "avx512f" in register.fn.module.features
    return fenced(register) if is_wide else register


def fenced(register: Reg) -> Reg:
    """The same bits, which LLVM will not merge with the instructions on either side."""
    floats = F32.times(register.type.bits * register.type.lanes // 32)
    return register.bitcast(floats).intrinsic("arithmetic.fence").bitcast(register.type)


def reduce_lanes(rows: Sequence[Sequence[Cell]], combine: Combine) -> list[Cell]:
    """Where each of some equally long rows of cells ends up, combined into one."""
    assert len(set(map(len, rows))) == 1
    width = rows[0][0][0].type.lanes
    while (length := len(rows[0])) > 1:
        parts = length if length % 2 else 2
        left = length // parts
        sides = [[c for row in rows for c in row[k * left : (k + 1) * left]] for k in range(parts)]
        starts = range(0, len(sides[0]), width)
        moved = permute([side[start : start + width] for start in starts for side in sides])
        totals = [combine_all(moved[k : k + parts], combine) for k in range(0, len(moved), parts)]
        cells = [(totals[k // width], k % width) for k in range(len(sides[0]))]
        rows = [cells[k : k + left] for k in range(0, len(cells), left)]
    return [row[0] for row in rows]
