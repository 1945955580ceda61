"""Sizes over the whole range of the counters and bound sizes that they depend on."""

from __future__ import annotations

from fusewright.graph.index import (
    BINARY,
    Atom,
    Binary,
    Bounded,
    Size,
    at_most,
    estimate,
    leaves_of,
    maximum,
    terms_of,
    total,
    volume,
)
from fusewright.system.memos import memoised

_LARGEST = 1 << 62  # stands for the limit of a symbol that has none


def bounded_in(*sizes: Size) -> set[Bounded]:
    return {leaf for size in sizes for leaf in leaves_of(size) if isinstance(leaf, Bounded)}


def greatest(size: Size) -> Size | None:
    """A size of the launch's symbols alone that this one never exceeds, if there is a limit."""
    if not bounded_in(size):
        return size
    most = _span(size)[1]
    return None if estimate(most) >= _LARGEST >> 12 else maximum(most, 0)


def is_below(size: Size, limit: int) -> bool:
    most = greatest(size)
    return isinstance(most, int) and most < limit


@memoised(1024)
def _span(size: Size) -> tuple[Size, Size]:
    """Interval arithmetic, term by term."""
    lows, highs = [], []
    for product, factor in terms_of(size).items():
        spans = [_atom_span(atom) for atom in product]
        if len(spans) == 1 or all(at_most(0, low) for low, _ in spans):
            low, high = (volume(span[end] for span in spans) for end in (0, 1))
        else:
            high = volume(maximum(-low, high) for low, high in spans)
            low = -high
        lows.append(factor * (low if factor > 0 else high))
        highs.append(factor * (high if factor > 0 else low))
    return total(lows), total(highs)


def _atom_span(atom: Atom) -> tuple[Size, Size]:
    if not bounded_in(atom):
        return atom, atom
    if isinstance(atom, Bounded):
        return atom.least, _LARGEST if atom.most is None else _span(atom.most)[1]
    assert isinstance(atom, Binary)
    if atom.name == "mod":
        return 0, _span(atom.right)[1]
    left, right = _span(atom.left), _span(atom.right)
    if atom.name == "div" and right[0] != right[1]:
        return -maximum(-left[0], 0), maximum(left[1], 0)
    return BINARY[atom.name](left[0], right[0]), BINARY[atom.name](left[1], right[1])
