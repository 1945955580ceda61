"""The relocations in LLVM's position-independent code, by the numbers of each processor's ABI."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

# From the 32 bits at a place, the address that they refer to and their own: the new bits.
Patch = Callable[[int, int, int], int]


class Machine(NamedTuple):
    direct: dict[int, Patch]
    indirect: dict[int, Patch]  # these refer to a slot that holds the symbol's address
    bind: int  # has the loader fill a slot from a symbol's name
    rebase: int  # has it add the library's address to a slot


def _signed(number: int, bits: int) -> int:
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise RuntimeError(f"a distance in the library does not fit {bits} bits")
    return number & (1 << bits) - 1


def _distance(_: int, target: int, place: int) -> int:
    return _signed(target - place, 32)


def _branch(word: int, target: int, place: int) -> int:
    return word | _signed(target - place, 28) >> 2


def _page(word: int, target: int, place: int) -> int:
    pages = _signed((target >> 12) - (place >> 12), 21)
    return word | (pages & 3) << 29 | (pages >> 2) << 5


def _within_page(unit: int) -> Patch:
    return lambda word, target, _: word | (target & 0xFFF) // unit << 10


_X86_64 = Machine(
    direct={2: _distance, 4: _distance},  # PC32, PLT32
    indirect={9: _distance, 41: _distance, 42: _distance},  # GOTPCREL and its relaxable forms
    bind=6,
    rebase=8,
)
_AARCH64 = Machine(
    direct={
        261: _distance,  # PREL32
        275: _page,  # ADR_PREL_PG_HI21
        277: _within_page(1),  # ADD_ABS_LO12_NC
        278: _within_page(1),  # LDST8_ABS_LO12_NC, and below it the wider ones
        284: _within_page(2),
        285: _within_page(4),
        286: _within_page(8),
        299: _within_page(16),
        282: _branch,  # JUMP26
        283: _branch,  # CALL26
    },
    indirect={311: _page, 312: _within_page(8)},  # ADR_GOT_PAGE, LD64_GOT_LO12_NC
    bind=1025,
    rebase=1027,
)
MACHINES = {62: _X86_64, 183: _AARCH64}
