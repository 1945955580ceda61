"""Finds the stretches of memory that meet."""

from __future__ import annotations

from collections.abc import Sequence


def overlapping(starts: Sequence[int], lengths: Sequence[int]) -> set[int]:
    """The numbers of those that share a byte with another."""
    meeting: set[int] = set()
    reach = farthest = 0
    for k in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[k] < reach and lengths[k]:
            meeting |= {k, farthest}
        if (end := starts[k] + lengths[k]) > reach:
            reach, farthest = end, k
    return meeting
