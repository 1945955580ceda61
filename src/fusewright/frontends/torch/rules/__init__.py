"""One short function for each ATen operator that we lower. Importing a module registers its own."""

from fusewright.frontends.torch.rules import (
    activations,
    bags,
    creation,
    elementwise,
    foreach,
    indexing,
    losses,
    movement,
    normalisation,
    products,
    quantisation,
    reductions,
    resizing,
    windows,
)
from fusewright.frontends.torch.rules.registry import RULES, Site, find_rule, lower

__all__ = [
    "RULES",
    "Site",
    "activations",
    "bags",
    "creation",
    "elementwise",
    "find_rule",
    "foreach",
    "indexing",
    "losses",
    "lower",
    "movement",
    "normalisation",
    "products",
    "quantisation",
    "reductions",
    "resizing",
    "windows",
]
