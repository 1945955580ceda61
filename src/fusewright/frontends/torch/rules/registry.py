"""The table of rules, and what a rule is told about the call that it lowers.

A rule takes a `Site`, then the operator's arguments as its schema lists them, with a node for each
tensor and a size for each symbolic integer. What it returns is broadcast and cast to the results
that tracing recorded. It raises a `FusewrightError` to leave the call to PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from fusewright.errors import FusewrightError, UnsupportedError
from fusewright.frontends.torch.tensors import Strided, dtype_of
from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import Expr, Shape, coordinates
from fusewright.graph.nodes import Node, broadcast_to, cast, constant, size_value, view
from fusewright.graph.reductions import reduce
from fusewright.graph.signature import Failure

Value: TypeAlias = "Node | Expr | Number"
_Function = TypeVar("_Function", bound=Callable[..., Any])


class BadValueError(FusewrightError, RuntimeError):
    """Data that the operator refuses in eager PyTorch too."""


class BadIndexError(BadValueError, IndexError):
    """Eager PyTorch raises IndexError from some operators, and RuntimeError from others."""


@dataclass
class Site:
    """`examples` are the positional arguments as tracing saw them. `seed` gives a random int64."""

    results: Sequence[Strided | None]
    examples: Sequence[Any]
    seed: Callable[[], Node]
    checks: list[tuple[Failure, Node]] = field(default_factory=list)

    @property
    def result(self) -> Strided:
        return next(filter(None, self.results))

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def dtype(self) -> DType:
        return self.result.dtype

    @property
    def common_dtype(self) -> DType:
        """What the first two arguments are promoted to."""
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
        return dtype_of(elementwise_dtypes(*self.examples[:2], type_promotion_kind=kind)[1])

    def operand(self, x: Value) -> Node:
        """Promoted to the result's type, then widened to the type that arithmetic is done in."""
        return cast(as_node(x, self.dtype), self.dtype.widened)

    def factor(self, x: Value) -> Node:
        """Like `operand`, but a scalar is not rounded to a half on the way."""
        is_scalar = not isinstance(x, Node) or not x.rank
        return as_node(x, self.dtype.widened) if is_scalar else self.operand(x)

    def refuse(self, is_bad: Node, error: type[Exception], message: str) -> None:
        """Makes the call raise if any element of `is_bad` is true."""
        self.checks.append((Failure(error, message), reduce("max", is_bad, range(is_bad.rank))))


@dataclass(frozen=True)
class Rule:
    """With `has_library`, a GPU is better served by its vendor's code."""

    function: Callable[..., Any]
    has_library: bool = False


RULES: dict[str, Rule] = {}


def rule(*names: str, has_library: bool = False) -> Callable[[_Function], _Function]:
    """A name is `add` for every overload of aten's, `max.dim` for one, or `prims::iota`."""

    def register(function: _Function) -> _Function:
        for name in names:
            RULES[name if "::" in name else f"aten::{name}"] = Rule(function, has_library)
        return function

    return register


def find_rule(target: object) -> Rule:
    is_pure = isinstance(target, torch._ops.OpOverload) and not target._schema.is_mutable
    for name in (target.name(), target._schema.name) if is_pure else ():  # type: ignore[attr-defined]
        if name in RULES:
            return RULES[name]
    raise UnsupportedError("there is no rule for it")


def lower(
    target: object, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Node | None]:
    if all(x is None or 0 in x.shape for x in site.results):
        made: Sequence[Node | None] = [None] * len(site.results)
    else:
        returned = find_rule(target).function(site, *args, **kwargs)
        made = [returned] if isinstance(returned, Node) else returned
    pairs = zip(made, site.results, strict=False)  # some rules serve operators with more results
    return [None if result is None else _fitted(x, result) for x, result in pairs]


def _fitted(x: Node | None, result: Strided) -> Node:
    if 0 in result.shape:
        return constant(0, result.dtype, result.shape)
    assert x is not None
    return fit(convert(x, result.dtype), result.shape)


def fit(x: Node, shape: Shape) -> Node:
    """Gives x the shape that tracing found, which may differ in its dimensions of 1.

    A symbolic size may also be written otherwise: PyTorch's guards vouch that the two are equal.
    """
    if x.shape == shape:
        return x
    own, moving = [n for n in x.shape if n != 1], [k for k, n in enumerate(shape) if n != 1]
    if len(own) != len(moving) or not all(map(_may_be_equal, own, (shape[k] for k in moving))):
        return broadcast_to(x, shape)
    at = iter(i for i in coordinates(shape) if i != 0)
    return view(x, shape, [0 if n == 1 else next(at) for n in x.shape])


def _may_be_equal(a: object, b: object) -> bool:
    return a == b or isinstance(a, Expr) or isinstance(b, Expr)


def convert(x: Node, dtype: DType) -> Node:
    """PyTorch's cast, which takes a float to a narrow integer by way of a wide one."""
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        x = cast(x, DType.int32)
    return cast(x, dtype)


def as_node(x: Value, dtype: DType) -> Node:
    if isinstance(x, Node):
        return convert(x, dtype)
    if isinstance(x, Expr):
        return size_value(x, dtype)
    if not isinstance(x, Number) or (dtype.is_integer and not math.isfinite(x)):
        raise UnsupportedError(f"{x} is no {dtype}")
    return constant(x, dtype)


def is_number(x: Value, number: Number) -> bool:
    return isinstance(x, Number) and x == number
