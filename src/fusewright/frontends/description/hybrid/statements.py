"""Translates a function's statements into loops.

A name mostly just stands for the last value given to it. It becomes a variable if a nested loop or
branch assigns to it, and a variable's type must hold all that it is given. Both come to light only
further down, so the translation is repeated until it learns nothing new.

A name that is read where only some branches have set it may hold what an earlier turn gave it. It
becomes one variable of the whole function.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from fusewright.errors import FusewrightError, GraphError
from fusewright.frontends.description import limits
from fusewright.frontends.description.hybrid.expressions import (
    OPERATORS,
    Expressions,
    binary,
    dtype_named,
    unsupported,
)
from fusewright.frontends.description.hybrid.source import Function, LocatedError
from fusewright.frontends.description.hybrid.tree import (
    Block,
    Declare,
    Element,
    For,
    If,
    Statement,
    Tensor,
    Write,
    element,
)
from fusewright.frontends.description.hybrid.values import (
    MOST_TURNS,
    Kind,
    Number,
    Scalar,
    Slab,
    Value,
    cannot_overflow,
    described,
    integer,
    joined,
    kind_of,
    node_of,
    number,
    operate,
    truth,
)
from fusewright.frontends.description.schema import quoted
from fusewright.frontends.description.sizes import check_volume
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Expr, Size, at_most, axes_of, bounds, maximum, stride
from fusewright.graph.nodes import Node, constant

_RANGES = ("range", "serial", "parallel", "vectorize", "unroll", "reduce", "const_range")
_MOST_PASSES = 12
_MOST_COPIED = 1 << 22  # elements of a loop's own tensor, over all turns

_Site = ast.AST | str  # where a name was declared, or the name of a variable of the whole function


@dataclass
class _Binding:
    """`block` has the statements that the name's declaration stood among."""

    value: Value
    site: _Site
    block: list[Statement]
    is_counter: bool = False
    variable: Element | None = None


@dataclass
class _Scope:
    """The function's body or a loop's. `axes` count its turns, unless data or counters do."""

    axes: tuple[Axis, ...] | None
    body: list[Statement] = field(default_factory=list)
    names: dict[str, _Binding] = field(default_factory=dict)


def translate(function: Function, arguments: Mapping[str, Value]) -> tuple[Block, Value]:
    """The function's statements, and what it returns."""
    kinds: dict[_Site, Kind] = {}
    for _ in range(_MOST_PASSES):
        known, translator = dict(kinds), _Translator(function, kinds)
        try:
            result = translator.run(arguments)
            if kinds == known:
                return result
        except FusewrightError:
            if kinds == known:
                raise
    raise GraphError(f"the types of the variables in {function.name} do not settle; add casts")


class _Translator(Expressions):
    def __init__(self, function: Function, kinds: dict[_Site, Kind]) -> None:
        self.function, self.kinds = function, kinds
        self.scopes = [_Scope(())]
        self.block = self.scopes[0].body
        self.numbers = itertools.count()
        self.items_used = 0  # each item of a tuple may become a term, wherever that is named
        self.returned: list[Value] = []
        self.surely_set: set[str] = set()  # on every way here
        self.function_wide = [site for site in kinds if isinstance(site, str)]

    def run(self, arguments: Mapping[str, Value]) -> tuple[Block, Value]:
        tree = self.function.tree
        with self._at(tree):
            for name in self.function_wide:
                self._declare(name, False, name)
            defaults = dict(zip(tree.args.args[::-1], tree.args.defaults[::-1], strict=False))
            for parameter in tree.args.args:
                name = parameter.arg
                if name not in arguments and parameter not in defaults:
                    raise GraphError(f"no operand or attribute is given for {quoted(name)}")
                value = arguments[name] if name in arguments else self.value(defaults[parameter])
                self._declare(name, value, parameter)
            self._statements(tree.body)
            if not self.returned:
                raise GraphError("the function returns nothing")
        return tuple(self.block), self.returned[0]

    @contextmanager
    def _at(self, statement: ast.stmt) -> Iterator[None]:
        try:
            yield
        except LocatedError:
            raise
        except FusewrightError as error:
            raise self.function.fault(statement.lineno, error) from None

    def _statements(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            if not self.returned:
                with self._at(statement):
                    self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case ast.Expr():
                self.value(node.value)
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if node.value:
                self._assign(target, self.value(node.value))
            case ast.Assign():
                value = self._held(self.value(node.value))
                for target in node.targets:
                    self._assign(target, value)
            case ast.AugAssign() if type(node.op) in OPERATORS:
                old, more = self.value(node.target), self.value(node.value)
                self._assign(node.target, binary(OPERATORS[type(node.op)], old, more))
            case ast.If():
                self._if(node)
            case ast.For(orelse=[]):
                self._for(node)
            case ast.With() if all(map(_is_hint, node.items)):
                self._statements(node.body)
            case ast.Assert():
                if truth(self.value(node.test)) is not True:
                    raise GraphError("the assertion does not follow from shapes and attributes")
            case ast.Return():
                if self.block is not self.scopes[0].body:
                    raise GraphError("cannot return from a loop, or on a condition that varies")
                self.returned.append(self.value(node.value) if node.value else None)
            case _:
                raise unsupported(node)

    def _binding(self, name: str) -> _Binding | None:
        return next((x.names[name] for x in reversed(self.scopes) if name in x.names), None)

    def look_up(self, name: str) -> Value:
        if binding := self._binding(name):
            self.items_used += len(binding.value) if isinstance(binding.value, tuple) else 0
            if self.items_used > limits.SOURCE_TERMS:
                raise GraphError(f"the tuples come to more than {limits.SOURCE_TERMS:,} terms")
            if name not in self.surely_set:
                self._make_function_wide(name, binding.value)
            return binding.value
        if name in DType.__members__:
            return name
        raise GraphError(f"{quoted(name)} is not defined here")

    def _make_function_wide(self, name: str, value: Value) -> None:
        if name in self.function_wide or not isinstance(value, Number):
            raise GraphError(f"{quoted(name)} is set only in a branch; set it before that")
        self.kinds[name] = kind_of(value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Subscript):
            self._write(self.target(target), number(value))
        elif isinstance(target, ast.Tuple | ast.List):
            if not isinstance(value := self._held(value), tuple) or len(value) != len(target.elts):
                raise GraphError(f"cannot unpack {described(value)} into {len(target.elts)} names")
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)
        elif not isinstance(target, ast.Name):
            raise unsupported(target)
        elif (binding := self._binding(target.id)) and binding.is_counter:
            raise GraphError(f"cannot assign to the loop variable {quoted(target.id)}")
        elif binding is None or binding.block is self.block:
            self._declare(target.id, value, target)
        else:
            self._update(binding, number(value))
            self.surely_set.add(target.id)

    def _declare(self, name: str, value: Value, site: _Site) -> None:
        scope = self.scopes[-1]
        self.surely_set.add(name)
        # A name that is set in a branch outlives it.
        if site in self.kinds or (self.block is not scope.body and isinstance(value, Number)):
            kind = kind_of(value := number(value))
            self.kinds[site] = joined(self.kinds.get(site, kind), kind)
            variable = self._variable(value, self.kinds[site].dtype)
            held = Scalar(variable, self.kinds[site].weak)
            scope.names[name] = _Binding(held, site, self.block, variable=variable)
        else:
            scope.names[name] = _Binding(self._held(value), site, self.block)

    def _update(self, binding: _Binding, value: Number) -> None:
        if not isinstance(old := binding.value, Number):
            raise GraphError(f"a loop or branch cannot change a name for {described(old)}")
        self.kinds[binding.site] = joined(
            self.kinds.get(binding.site, kind_of(old)), kind_of(value)
        )
        if binding.variable:
            self._write(binding.variable, value)

    def _variable(self, value: Number, dtype: DType) -> Element:
        variable = element(Tensor((), dtype))
        self.scopes[-1].body.append(Declare(variable.tensor))
        self._write(variable, value)
        return variable

    def _held(self, value: Value) -> Value:
        """The value as it is now, whatever is written later."""
        if isinstance(value, tuple):
            return tuple(map(self._held, value))
        if isinstance(value, Slab):
            return Slab(value.tensor, tuple(number(self._held(x)) for x in value.position))
        if isinstance(value, Scalar):
            return Scalar(self._variable(value, value.node.dtype), value.weak)
        return value

    def _write(self, target: Element, value: Number) -> None:
        self.block.append(Write(target, node_of(value, target.dtype)))

    def _if(self, node: ast.If) -> None:
        holds = truth(self.value(node.test))
        if isinstance(holds, bool):
            self._statements(node.body if holds else node.orelse)
            return
        outer, set_before = self.block, self.surely_set
        branches, set_after = [], []
        self.uncertain += 1
        for body in (node.body, node.orelse):
            self.block, self.surely_set = [], set(set_before)
            self._statements(body)
            branches.append(tuple(self.block))
            set_after.append(self.surely_set)
        self.uncertain -= 1
        self.block, self.surely_set = outer, set.intersection(*set_after)
        outer.append(If(holds.node, *branches))

    def _for(self, node: ast.For) -> None:
        match node.iter:
            case ast.Call(func=ast.Name(id=name), args=[_, *_], keywords=[]) if (
                name in _RANGES and len(node.iter.args) <= 3
            ):
                ends = [self._held(self.value(argument)) for argument in node.iter.args]
                spans = [[0, *ends] if len(ends) == 1 else ends]
            case ast.Call(func=ast.Name(id="grid"), args=[argument], keywords=[]):
                if not isinstance(shape := self._held(self.value(argument)), tuple):
                    raise GraphError(f"grid takes a shape, not {described(shape)}")
                spans, name = [[0, size] for size in shape], "grid"
            case _:
                raise GraphError("a loop runs over range(start, stop, step) or grid(shape)")
        for name_node in ast.walk(node.target):  # as in Python, the loop ends its old meaning
            if isinstance(name_node, ast.Name) and (old := self._binding(name_node.id)):
                if old.block is not self.block:
                    raise GraphError(f"{quoted(name_node.id)} is in use outside this loop")
                del self.scopes[-1].names[name_node.id]
                self.surely_set.discard(name_node.id)
        set_before = set(self.surely_set)
        with ExitStack() as loops:
            # An empty grid has one turn.
            counters = [loops.enter_context(self._loop(*span)) for span in spans or [[0, 1]]]
            self._count(
                node.target, tuple(counters[: len(spans)]) if name == "grid" else counters[0]
            )
            self._statements(node.body)
        self.surely_set = set_before

    def _count(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.scopes[-1].names[target.id] = _Binding(value, target, [], is_counter=True)
            self.surely_set.add(target.id)
        elif isinstance(target, ast.Tuple) and isinstance(value, tuple):
            if len(value) != len(target.elts):
                raise GraphError(f"the grid has {len(value)} dimensions, not {len(target.elts)}")
            for part, item in zip(target.elts, value, strict=True):
                self._count(part, item)
        else:
            raise GraphError("a loop's variable must be a name")

    @contextmanager
    def _loop(self, start: Value, stop: Value, step: Value = 1) -> Iterator[Number]:
        if len(self.scopes) > limits.LOOP_DEPTH:
            raise GraphError(f"loops are nested more than {limits.LOOP_DEPTH} deep")
        start, stop, step = (_signed(end) for end in (start, stop, step))
        if step == 0:
            raise GraphError("a loop cannot have a step of 0")
        axis, count = self._axis(_turns(start, stop, step))
        is_uncertain = count is not None or not at_most(1, axis.extent)
        is_single = count is None and axis.extent == 1
        outer, scope = self.block, _Scope(() if is_single else None if count else (axis,))
        self.scopes.append(scope)
        self.block, self.uncertain = scope.body, self.uncertain + is_uncertain
        yield start if is_single else operate("add", start, operate("mul", axis, step))
        self.scopes.pop()
        self.block, self.uncertain = outer, self.uncertain - is_uncertain
        if is_single:
            outer += scope.body
        elif not at_most(axis.extent, 0):
            outer.append(For(axis, tuple(scope.body), count))

    def _axis(self, turns: Number) -> tuple[Axis, Node | None]:
        label = next(self.numbers)
        span = None
        # Wrapping can only shorten a loop whose true length is positive.
        if isinstance(turns, int | Expr) and (cannot_overflow(turns) or at_most(0, turns)):
            span = bounds(turns)
        if span and not axes_of(span[1]) and span[0] == span[1]:
            return Axis(label, span[1]), None
        return Axis(label, span[1] if span else MOST_TURNS), node_of(turns, DType.int64)

    def allocate(self, shape: Value, dtype: Value) -> Slab:
        listed = shape if isinstance(shape, tuple) else (shape,)
        sizes = [size for size in map(integer, listed) if not isinstance(size, Scalar)]
        if len(sizes) < len(listed) or any(map(axes_of, sizes)):
            raise GraphError("a tensor's shape cannot depend on data or on a loop's variable")
        if len(sizes) > limits.RANK or any(at_most(size, -1) for size in sizes):
            raise GraphError(f"a tensor cannot have the shape {quoted(sizes)}")
        check_volume(sizes := [maximum(size, 0) for size in sizes])
        # With a copy for each turn, the loops around stay independent.
        axes = [axis for scope in self.scopes for axis in scope.axes or ()]
        copied = [*(axis.extent for axis in axes), *sizes]
        fixed = [size for size in copied if isinstance(size, int) and size > 0]
        is_small = len(fixed) == len(copied) <= limits.RANK and math.prod(fixed) <= _MOST_COPIED
        if all(scope.axes is not None for scope in self.scopes) and (is_small or not axes):
            return Slab(Tensor(tuple(copied), dtype_named(dtype)), tuple(axes))
        tensor = Tensor(tuple(sizes), dtype_named(dtype))
        own = [Axis(next(self.numbers), size) for size in sizes]
        clear: Statement = Write(element(tensor, own), constant(0, tensor.dtype))
        self.block.append(functools.reduce(lambda x, axis: For(axis, (x,)), own[::-1], clear))
        return Slab(tensor)

    def check_index(self, index: int | Expr, size: Size) -> None:
        span = bounds(index)
        is_reached = all(stride(index, axis) is not None for axis in axes_of(index))
        for end in span if span and is_reached else ():
            if at_most(end, -1) or at_most(size, end):
                raise GraphError(f"the index reaches {end}, outside a dimension of {size}")


def _signed(value: Value) -> int | Expr | Scalar:
    found = integer(value)
    return Scalar(node_of(found, DType.int64)) if isinstance(found, Scalar) else found


def _turns(start: Number, stop: Number, step: Number) -> Number:
    """Of `range`; negative if it is empty. A step that turns out to be 0 gives none."""
    length = operate("sub", stop, start)
    if step == 1:
        return length
    nearly = operate("sub", operate("add", length, step), operate("sign", step))
    if isinstance(step, int) and step < 0:
        return operate("floor_divide", operate("neg", nearly), -step)
    return operate("floor_divide", nearly, step)


def _is_hint(item: ast.withitem) -> bool:
    match item.context_expr:
        case ast.Call(func=ast.Name(id="attr" | "block_realize")):
            return item.optional_vars is None
    return False
