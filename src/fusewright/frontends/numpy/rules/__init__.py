"""What NumPy's functions mean on lazy arrays. Importing this package fills `trace.RULES`.

A rule takes the trace and then the function's own arguments. For a case that it does not cover, or
that is an error, it raises, and the region ends before that call.
"""

from fusewright.frontends.numpy.rules import (
    complexes,
    composites,
    creation,
    indexing,
    joining,
    products,
    reductions,
    searching,
    ufuncs,
    views,
)

__all__ = [
    "complexes",
    "composites",
    "creation",
    "indexing",
    "joining",
    "products",
    "reductions",
    "searching",
    "ufuncs",
    "views",
]
