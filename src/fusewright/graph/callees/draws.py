"""The one callee whose result changes from call to call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fusewright.graph.index import Index
from fusewright.graph.primitives import Array


@dataclass(frozen=True)
class Draw:
    """A uint64 that counts the calls of the loaded kernel from 0.

    Unless it is `repeatable`, the clock and the kernel's address are added, so that no two kernels
    or processes count alike. The interpreter stands for the first repeatable call.
    """

    repeatable: bool

    name: ClassVar[str] = "draw"
    points: ClassVar[int] = 1
    work: ClassVar[int] = 10

    def interpret(self, operands: list[Array], sizes: Mapping[Index, int]) -> list[Array]:
        return [np.zeros((), np.uint64)]
