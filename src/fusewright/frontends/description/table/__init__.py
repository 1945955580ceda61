"""The built-in operators, in MindSpore's spellings. Importing a module registers its rows."""

from fusewright.frontends.description.registry import OPERATORS
from fusewright.frontends.description.table import (  # noqa: F401
    convolutions,
    custom,
    effects,
    elementwise,
    indexing,
    movement,
    products,
    reductions,
    sparse,
)

__all__ = ["OPERATORS"]
