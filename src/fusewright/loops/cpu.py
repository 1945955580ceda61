"""What the rewrites know of a processor. An accelerator has none, since its threads are lanes."""

from __future__ import annotations

from typing import NamedTuple


class Cpu(NamedTuple):
    """Sizes are in bytes."""

    vector: int
    registers: int
    l1: int
    l2: int
    l3: int
