"""`x[mask]`, whose length depends on data and so is known to no graph.

Work on its elements is done on all of x instead, and `y[mask] = ...` or a reduction picks from
that. The short array is made only for another use. `np.nonzero` selects from coordinates.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fusewright.graph.nodes import Node

if TYPE_CHECKING:
    from fusewright.frontends.numpy.lazy import Lazy
    from fusewright.frontends.numpy.trace import Trace


@dataclass
class Selection:
    """`values` has the axes of `mask`, and then those that the mask leaves whole.

    Both are arrays of the selection's own.
    """

    values: Lazy
    mask: Lazy
    checkpoint: int  # the last before it was made

    @property
    def whole_axes(self) -> int:
        return self.values.ndim - self.mask.ndim

    def is_under(self, trace: Trace, mask: Node, whole_axes: int) -> bool:
        return self.whole_axes == whole_axes and trace.are_equal(trace.read(self.mask), mask)
