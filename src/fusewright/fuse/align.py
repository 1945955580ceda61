"""Finds common axes for two loop nests, such that they touch a buffer at the same offsets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fusewright.graph.index import (
    Axis,
    Index,
    axes_of,
    estimate,
    exact_quotient,
    flatten,
    stride,
)


@dataclass
class Alignment:
    """`parts` gives the common axes that stand for an old one, slowest first."""

    numbers: Iterator[int]
    parts: dict[Axis, list[Axis]] = field(default_factory=dict)

    def expand(self, axes: Sequence[Axis]) -> list[Axis]:
        return [
            part
            for axis in axes
            for part in (self.expand(self.parts[axis]) if axis in self.parts else [axis])
        ]

    def substitution(self, axes: Sequence[Axis]) -> dict[Axis, Index]:
        expanded = {axis: self.expand([axis]) for axis in axes if axis in self.parts}
        return {a: flatten(parts, [p.extent for p in parts]) for a, parts in expanded.items()}

    def match(self, ours: Sequence[Axis], theirs: Sequence[Axis]) -> bool:
        """Makes two row-major nests one, splitting axes where their extents differ."""
        left, right = list(ours), list(theirs)
        while left and right:
            a, b = left.pop(), right.pop()
            if a.extent == b.extent:
                self.parts[b] = [a]
            elif (rest := exact_quotient(b.extent, a.extent)) is not None:
                right.append(Axis(next(self.numbers), rest))
                self.parts[b] = [right[-1], a]
            elif (rest := exact_quotient(a.extent, b.extent)) is not None:
                left.append(Axis(next(self.numbers), rest))
                self.parts[a] = [left[-1], b]
            else:
                return False
        return not left and not right


def align(
    ours: Sequence[Axis],
    our_offset: Index,
    theirs: Sequence[Axis],
    their_offset: Index,
    numbers: Iterator[int],
) -> Alignment | None:
    """Pairs the axes of the offsets by stride, then the others in order, if both nests have any.

    The caller checks that the offsets did come out equal.
    """
    alignment = Alignment(numbers)
    our_order, their_order = _by_stride(our_offset), _by_stride(their_offset)
    if our_order is None or their_order is None or not alignment.match(our_order, their_order):
        return None
    our_rest = [axis for axis in ours if axis not in our_order]
    their_rest = [axis for axis in theirs if axis not in their_order]
    if our_rest and their_rest and not alignment.match(our_rest, their_rest):
        return None
    return alignment


def _by_stride(offset: Index) -> list[Axis] | None:
    steps = {}
    for axis in axes_of(offset):
        if (step := stride(offset, axis)) is None:
            return None
        steps[axis] = estimate(step), -axis.number
    return sorted(steps, key=steps.__getitem__, reverse=True)
