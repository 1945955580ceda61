"""The list forms of operators, which optimisers use: the plain rule, once for each tensor."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.rules import creation, elementwise, reductions  # noqa: F401
from fusewright.frontends.torch.rules.registry import RULES, Site, rule
from fusewright.graph.nodes import Node

_SAME_NAME = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh
    div erf erfc exp expm1 floor frac lerp log log10 log1p log2 max maximum minimum mul neg pow
    reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero"""
_PLAIN = {name: name for name in _SAME_NAME.split()} | {"norm": "linalg_vector_norm"}


def _each(plain: str, site: Site, *args: Any, **kwargs: Any) -> list[Node]:
    if any(isinstance(x, Node) and x.size != 1 for x in args):
        raise UnsupportedError("its scalars come in one tensor")
    function, made = RULES[f"aten::{plain}"].function, []
    for k, result in enumerate(site.results):
        own = [x[k] if isinstance(x, list) else x for x in args]
        if plain == "linalg_vector_norm":
            own = own[:2]  # the third is the result's type
        made.append(function(replace(site, results=[result]), *own, **kwargs))
    return made


for _name, _plain in _PLAIN.items():
    rule(f"_foreach_{_name}")(functools.partial(_each, _plain))
