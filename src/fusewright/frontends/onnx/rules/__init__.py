"""One short function for each ONNX operator. Importing a module registers its own.

An operator without a rule is expanded into the function body that ONNX defines for it.
"""

from fusewright.frontends.onnx.rules import (  # noqa: F401
    control,
    creation,
    elementwise,
    images,
    indexing,
    movement,
    normalisation,
    products,
    quantisation,
    recurrent,
    reductions,
    selection,
    sequences,
    spectra,
    windows,
)
from fusewright.frontends.onnx.rules.registry import RULES, Body, Rule, Site

__all__ = ["RULES", "Body", "Rule", "Site"]
