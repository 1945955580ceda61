"""What NumPy's functions mean on lazy arrays. Importing this package fills `trace.RULES`.

A rule takes the trace and then the function's own arguments. For a case that it does not cover, or
that is an error, it raises before it writes anything, and NumPy then has the last word.
"""

from fusewright.frontends.numpy.rules import (
    composites,
    indexing,
    joining,
    making,
    products,
    reductions,
    ufuncs,
    viewing,
)

__all__ = [
    "composites",
    "indexing",
    "joining",
    "making",
    "products",
    "reductions",
    "ufuncs",
    "viewing",
]
