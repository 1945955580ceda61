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
from fusewright.graph.index import Expr, Shape, Size, at_most, coordinates
from fusewright.graph.nodes import Node, broadcast_to, cast, constant, size_value, view
from fusewright.graph.reductions import reduce
from fusewright.graph.signature import Failure, Requirement
from fusewright.graph.views import reshape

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
    requirements: list[Requirement] = field(default_factory=list)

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

    def filling(self, x: Value) -> Node:
        """In the result's type. Eager refuses to fill with a number that is too great for it."""
        made = as_node(x, self.dtype)
        if isinstance(x, Number) and math.isfinite(x) and self.dtype is not DType.bool:
            least, greatest = self.dtype.limits
            if not (least or -greatest) <= x <= greatest or math.isinf(self.dtype.convert(x)):
                raise UnsupportedError(f"{x} overflows {self.dtype}")
        return made

    def aligned(self, x: Node, shape: Sequence[Size]) -> Node:
        """x, with its last dimensions spelled as those of `shape`, where they are not 1.

        Symbolic sizes that an operator needs to be equal may look different. Each call checks them.
        """
        spelled = list(x.shape)
        for k in range(-min(x.rank, len(shape)), 0):
            difference = shape[k] - spelled[k]
            if isinstance(difference, Expr) and 1 not in (shape[k], spelled[k]):
                message = f"sizes {spelled[k]} and {shape[k]} must be equal"
                self.requirements += [Requirement(n, message) for n in (difference, -difference)]
                spelled[k] = shape[k]
        return x if tuple(spelled) == x.shape else view(x, spelled, coordinates(spelled))

    def require(self, margin: Size, message: str) -> None:
        """Makes sure that a size is not negative, now or on each call."""
        if at_most(margin, -1):
            raise UnsupportedError(message)
        if not at_most(0, margin):
            self.requirements.append(Requirement(margin, message))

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


def find_rule(target: Any) -> Rule | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    return RULES.get(target.name()) or RULES.get(target._schema.name)


def lower(
    target: Any, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Node | None]:
    found = find_rule(target)
    assert found
    if all(x is None or 0 in x.shape for x in site.results):
        made: Sequence[Node | None] = [None] * len(site.results)
    else:
        if torch.Tag.pointwise in target.tags:
            args = [site.aligned(x, site.shape) if isinstance(x, Node) else x for x in args]
        returned = found.function(site, *args, **kwargs)
        made = [returned] if isinstance(returned, Node) else returned
    pairs = zip(made, site.results, strict=False)  # some rules serve operators with more results
    return [None if result is None else _fitted(site, x, result) for x, result in pairs]


def _fitted(site: Site, x: Node | None, result: Strided) -> Node:
    """Gives x the type and the shape that tracing found, which may differ in dimensions of 1."""
    if 0 in result.shape:
        return constant(0, result.dtype, result.shape)
    assert x is not None
    x = convert(x, result.dtype)
    long = [size for size in x.shape if size != 1]
    if x.shape != result.shape and len(long) == sum(size != 1 for size in result.shape):
        x = reshape(x, [1 if size == 1 else long.pop(0) for size in result.shape])
    return broadcast_to(site.aligned(x, result.shape), result.shape)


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
