"""`x[mask]`, whose length depends on data and so is known to no graph.

Work on its elements is done on all of x instead, and `y[mask] = ...` picks from that. Only if a
selection meets any other use does NumPy make the short array.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fusewright.graph.nodes import Node
from fusewright.graph.primitives import Array

if TYPE_CHECKING:
    from fusewright.frontends.numpy.lazy import Lazy
    from fusewright.frontends.numpy.trace import Trace


class Snapshot(NamedTuple):
    """What an array held at one time."""

    node: Node
    array: Lazy

    def kept(self, trace: Trace) -> Snapshot:
        """With an array that holds it now, which is a copy only if its own has been written."""
        is_intact = trace.segment.are_equal(trace.read(self.array), self.node)
        return self if is_intact else Snapshot(self.node, trace.holding(self.node))


@dataclass
class Selection:
    """`values` has the axes of `mask`, and then those that the mask leaves whole."""

    values: Snapshot
    mask: Snapshot
    origin: str

    @property
    def whole_axes(self) -> int:
        return self.values.node.rank - self.mask.node.rank

    def is_under(self, trace: Trace, mask: Node, whole_axes: int) -> bool:
        return self.whole_axes == whole_axes and trace.segment.are_equal(self.mask.node, mask)

    def keep(self, trace: Trace) -> None:
        """Before a flush."""
        self.values, self.mask = self.values.kept(trace), self.mask.kept(trace)

    def real(self) -> Array:
        """After that flush."""
        values, mask = self.values.array._array, self.mask.array._array
        assert values is not None
        return values[mask]
