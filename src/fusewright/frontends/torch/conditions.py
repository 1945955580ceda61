"""What `torch.export` has assumed of the sizes, as requirements that each call checks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.sizes import Sizes, expression
from fusewright.graph.index import Size, at_most, maximum, minimum
from fusewright.graph.signature import Requirement

aten = torch.ops.aten


class Conditions(NamedTuple):
    """`doubtful` are the numbers of the examples that the conditions were widened to admit."""

    holding: list[sympy.Basic]
    doubtful: list[int]


def take_conditions(
    graph: fx.Graph, arguments: Sequence[fx.Node], calls: Sequence[Sequence[torch.Tensor]]
) -> Conditions:
    """Tracing's guards, and the graph's assertions on sizes, which are taken out of it.

    Models often treat a batch or a length of 1 apart only to save work, and a guard then shuts
    that size out. It is let in if an example has it, and the caller must then check that example.
    """
    tensors = [node.meta["val"] for node in arguments]
    mode = detect_fake_mode(tensors)
    if not (environment := mode and mode.shape_env):
        return Conditions([], [])
    sizes = [expression(size) for tensor in tensors for size in tensor.shape]
    examples = [
        {s: sympy.Integer(n) for s, n in zip(sizes, _sizes(call), strict=True) if s.is_Symbol}
        for call in calls
    ]
    conditions = [environment.replace(guard.expr) for guard in environment.guards]
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        asserted = fx.node.map_arg(node.args[0], lambda x: x.meta["val"])
        if not free_unbacked_symbols(asserted):
            conditions.append(expression(asserted))
            graph.erase_node(node)
    for symbol in examples[0]:
        limits = environment.var_to_range[symbol]
        conditions.append(symbol >= limits.lower)
        conditions += [symbol <= limits.upper] if limits.upper.is_Integer else []
        least = max(1, min(limits.lower, *(example[symbol] for example in examples)))
        environment.var_to_range[symbol] = ValueRanges(least, int_oo)
    holding, doubtful = [], set()
    for condition in dict.fromkeys(conditions):
        if not condition.free_symbols <= examples[0].keys():
            raise UnsupportedError(f"it holds only where {condition}, which no input's size says")
        failing = [k for k, example in enumerate(examples) if not condition.xreplace(example)]
        admitted = (_having(examples[k], condition.free_symbols) for k in failing)
        holding.append(sympy.Or(condition, *admitted))
        doubtful.update(failing)
    return Conditions(holding, sorted(doubtful))


def _sizes(call: Sequence[torch.Tensor]) -> list[int]:
    return [size for tensor in call for size in tensor.shape]


def _having(sizes: Mapping[sympy.Symbol, sympy.Integer], symbols: set[sympy.Symbol]) -> sympy.Basic:
    return sympy.And(*(sympy.Eq(symbol, sizes[symbol]) for symbol in symbols))


def to_requirements(condition: sympy.Basic, sizes: Sizes) -> Iterator[Requirement]:
    """Nothing, if it always holds."""
    if not at_most(0, margin := _margin(sympy.to_nnf(condition, simplify=False), sizes)):
        names = {theirs: sympy.Symbol(str(own)) for theirs, own in sizes.symbols.items()}
        yield Requirement(margin, f"the sizes must satisfy {condition.xreplace(names)}")


def _margin(condition: sympy.Basic, sizes: Sizes) -> Size:
    """A size that is negative just where the condition fails."""
    match condition:
        case sympy.logic.boolalg.BooleanAtom():
            return 0 if condition else -1
        case sympy.And() | sympy.Or():
            first, *others = (_margin(part, sizes) for part in condition.args)
            for other in others:
                first = (minimum if isinstance(condition, sympy.And) else maximum)(first, other)
            return first
        case sympy.core.relational.Relational():
            excess = sizes.size(condition.lhs) - sizes.size(condition.rhs)
            distance = maximum(excess, -excess)
            margins = {">=": excess, ">": excess - 1, "<=": -excess, "<": -excess - 1}
            return (margins | {"==": -distance, "!=": distance - 1})[condition.rel_op]
    raise UnsupportedError(f"it holds only where {condition}, which a library cannot check")
