"""The graph of one region, as it grows. It holds what the rules for NumPy's functions work with."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.graph_breaks import GraphBreak, NothingToCompile, NotUniform
from fusewright.frontends.numpy.inputs import Inputs
from fusewright.frontends.numpy.lazy import ANY_INT64, Lazy, is_lazy
from fusewright.frontends.numpy.profile import Profile
from fusewright.frontends.numpy.scalars import (
    ARITHMETIC,
    COMPARISONS,
    Varying,
    current,
    is_host_number,
    pinned,
)
from fusewright.frontends.numpy.scopes import Scope
from fusewright.frontends.numpy.selection import Selection
from fusewright.frontends.numpy.sizes import LARGEST_SIZE, Sizes, moves
from fusewright.frontends.numpy.storage import Borrowed, Picks, Place, Step, Storage
from fusewright.frontends.numpy.trees import leaves
from fusewright.frontends.numpy.wrapper import WrapperCode
from fusewright.graph.dtypes import DType
from fusewright.graph.index import BINARY, Bounded, Size, minimum
from fusewright.graph.nodes import Constant, Input, Iota, Node, cast, constant, size_value, where
from fusewright.graph.primitives import Array
from fusewright.graph.reductions import reduce
from fusewright.graph.views import reshape, take, transpose
from fusewright.operators.sorting import true_positions

# From a NumPy function to one that takes the trace and the same arguments. `rules` fills it.
RULES: dict[Any, Callable[..., Any]] = {}
# The functions whose rules are right for arrays without elements.
TAKE_EMPTY_ARRAYS: set[Any] = set()
# Each is asked first, and gives NotImplemented unless the call has operands of its own kind.
EXTENSIONS: list[Callable[[Trace, Any, Sequence[Any], dict[str, Any]], Any]] = []

# NumPy takes about this many times as long for an operation on arrays as for one on scalars, and
# so does the call of a kernel.
ARRAY_OPERATION = 20
_DEEPEST_COMPARISON = 8
_LEAST_SHARE = 4  # of an array with gaps that a write must cover, since all of it is copied back
_OPERATOR_NAMES = {
    **{name: f"`{sign}`" for name, sign in (ARITHMETIC | COMPARISONS | {"matmul": "@"}).items()},
    **{f"i{name}": f"`{sign}=`" for name, sign in ARITHMETIC.items()},
    "getitem": "indexing",
    "setitem": "assignment by index",
}
_INDEXING = (operator.getitem, operator.setitem, "item")
_SIZE_OPERATORS = (operator.add, operator.sub, operator.mul, operator.neg)


def name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    name = getattr(function, "__name__", type(function).__name__)
    if getattr(function, "__module__", None) == "_operator":
        return _OPERATOR_NAMES.get(name.rstrip("_"), str(name))
    owner = getattr(function, "__self__", None)
    return f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else str(name)


class Trace:
    """`work` estimates what Python would spend on the region, in operations on scalars."""

    def __init__(self, profile: Profile, strict: bool) -> None:
        self.profile, self.wrapper, self.strict = profile, WrapperCode(), strict
        self._takes_empty = True  # the rule that is being applied
        self.wrapper.constants |= {"div": BINARY["div"], "mod": BINARY["mod"]}
        self.scope = self.root = Scope()
        self.sizes = Sizes(profile, lambda: self.scope.facts, self._check_size)
        self.inputs = Inputs(self.root, self.sizes, self.wrapper)
        self.origins: dict[Node, str] = {}
        self.origin = ""
        self.holders: list[Any] = []  # the stand-ins that refer to real arrays
        self.work = self.operations = self.writes = self.checkpoint = 0
        self.operations_read = 0  # also in the bodies of loops that were then read again
        self.symbol_numbers = itertools.count()

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A string names a method or an attribute of the first argument."""
        for extension in EXTENSIONS:
            if (result := extension(self, function, args, kwargs)) is not NotImplemented:
                return result
        if function not in RULES:
            raise GraphBreak(f"{name_of(function)} is not compiled")
        arrays = [x for x in leaves((tuple(args), kwargs)) if is_lazy(x) and not x._is_scalar]
        for x in arrays if function not in TAKE_EMPTY_ARRAYS else ():
            if not x._selection and not all(self.sizes.expect(1, n) for n in x._shape):
                raise NothingToCompile("an array is empty")
        earlier, outer = self.operations, self._takes_empty
        self._takes_empty &= function in TAKE_EMPTY_ARRAYS
        try:
            result = RULES[function](self, *args, **kwargs)
        finally:
            self._takes_empty = outer
        if arrays and self.operations > earlier and function not in _INDEXING:
            self.work += self.scope.rounds * ARRAY_OPERATION  # though its result may be a scalar
        return result

    # Lazy arrays, and the graph's view of them

    def wrap(self, place: Place) -> Lazy:
        x = Lazy(self)
        x._place = place
        return x

    def given(self, array: Array, source: str, site: Hashable, is_frozen: bool = False) -> Lazy:
        """An array from outside, which a plan finds in `source`. `site` names it in the profile."""
        x = Lazy(self)
        x._array, x._source, x._is_frozen = array, source, is_frozen
        self.inputs.sites[source] = site
        self.holders.append(x)
        return x

    def selected(self, selection: Selection) -> Lazy:
        x = Lazy(self)
        x._selection = selection
        return x

    def lazy(self, x: Any) -> Lazy:
        """Any operand as a lazy array."""
        if is_lazy(x):
            return x  # type: ignore[no-any-return]
        if not all(type(leaf) in (np.ndarray, range) or is_host_number(leaf) for leaf in leaves(x)):
            if type(x) not in (list, tuple):
                raise GraphBreak("an operand is neither an array nor a number")
        elif not any(type(leaf) is Varying for leaf in leaves(x)):
            return self.fixed(np.asarray(x))
        return RULES[np.array](self, x)  # type: ignore[no-any-return]

    def number(self, x: Any) -> Any:
        """A number that is known before the kernel runs, as a lazy scalar."""
        return self.dispatch(operator.getitem, (self.dispatch(np.array, (x,), {}), ()), {})

    def fixed(self, array: Array) -> Lazy:
        """A new array whose values are known now."""
        order = layout.memory_order(array.shape, array.strides)
        return self.holding(self.inputs.constant(array.transpose(order)), order)

    def place(self, x: Lazy) -> Place:
        if x._selection is not None:
            return self._compacted(x._selection)
        if x._place is None:
            assert x._array is not None and x._source is not None
            storage = self.inputs.borrow(x._array, x._source, x._is_frozen)
            window = transpose(storage.anchor, layout.inverse(storage.order))
            x._place = Place(storage, window, (), self.sizes)
        return x._place

    def require_sizes_from_data(self) -> None:
        """NumPy is as quick at making such an array, so a kernel does it only to stay whole."""
        if not self.strict and self.scope.rounds == 1:
            raise GraphBreak("the length of its result depends on data")

    def true_positions(self, mask: Node) -> Node:
        """`np.flatnonzero`."""
        self.require_sizes_from_data()
        flags = reshape(mask, [mask.size])
        if mask not in self.scope.bound:
            count = reduce("add", cast(flags, DType.int64), [0])
            self.scope.bound[mask] = self.bind(count, mask.size)
        length = self.scope.bound[mask]
        if not self._takes_empty and not self.sizes.expect(1, length):
            raise NothingToCompile("an array is empty")
        return true_positions(flags, length)

    def _compacted(self, selection: Selection) -> Place:
        """A copy, so neither it nor the selection may be written from here on."""
        values, mask = self.read(selection.values), self.read(selection.mask)
        rows = reshape(values, [mask.size, *values.shape[mask.rank :]])
        self.scope.locked[self.place(selection.values).storage] = self.checkpoint
        place = self.place(self.holding(take(rows, self.true_positions(mask), 0)))
        place.storage.originals, place.storage.checkpoint = frozenset([None]), self.checkpoint
        return place

    def read(self, operand: Any) -> Node:
        place = self.place(self.lazy(operand))
        return place.read(self.scope.read(place.storage))

    def holding(self, node: Node, order: layout.Order | None = None) -> Lazy:
        """A fresh array. With `order`, that is how it lies, and `node` has its axes that way."""
        storage = Storage(self.scope, node)
        if not order or layout.is_plain(order):
            return self.wrap(Place(storage, storage.anchor, (), self.sizes))
        back = layout.inverse(order)
        steps = ((np.transpose, back),)
        return self.wrap(Place(storage, transpose(storage.anchor, back), steps, self.sizes))

    def new(self, node: Node, order: layout.Order | None = None, scalar: bool = False) -> Lazy:
        """The result of an operation. With `scalar`, one without dimensions is a NumPy scalar."""
        self.count(node)
        if scalar and not node.rank:
            return self.scalar(node, node.dtype.numpy.type)
        return self.holding(node, order)

    def scalar(self, node: Node, kind: type, bound: int = ANY_INT64) -> Lazy:
        x = self.holding(node)
        x._kind, x._bound, self.place(x).storage.is_immutable = kind, bound, True
        return x

    def count(self, node: Node) -> None:
        self.origins.setdefault(node, self.origin)
        self.operations += 1
        self.operations_read += 1
        self.work += self.scope.rounds * (ARRAY_OPERATION if node.rank else 1)

    def view(self, x: Lazy, window: Node, step: Step, is_writable: bool = True) -> Lazy:
        """`window` is a view of x's own, and `step` makes the same view of a real array."""
        place = self.place(x)
        if x._is_scalar:
            return self.view(self.new(self.read(x)), window, step, is_writable)
        is_writable &= place.is_writable
        return self.wrap(
            Place(place.storage, window, (*place.steps, step), self.sizes, is_writable)
        )

    def write(self, target: Lazy, value: Node, only: Node | Picks | None = None) -> None:
        """`only` is a mask, or picks. `value` has the target's type, and its shape or theirs."""
        place = self.place(target)
        storage = place.storage
        if target._is_scalar or not place.is_writable:
            raise NothingToCompile("the array is read-only")
        if storage.originals or storage in self.scope.locked:
            graph_break = NotUniform("it writes to an array that may or may not have another name")
            graph_break.checkpoint = self.scope.locked.get(storage, storage.checkpoint)
            raise graph_break
        if isinstance(storage, Borrowed):
            self.inputs.prepare_to_write(storage)
            is_small = self.sizes.value(value.size) * _LEAST_SHARE < storage.array.size - 4096
            if storage.port is None and is_small and self.scope.rounds == 1:
                raise NothingToCompile("it writes to a small part of a large array with gaps")
        self.count(value)
        self.writes += 1
        if value.size != 0:
            self._put(storage, place, value, only)
        if value.size != 0 and isinstance(storage, Borrowed) and storage.port is None:
            marks = constant(True, DType.bool, value.shape)
            self._put(
                storage.marks,
                place,
                marks,
                only._replace(reducer=None) if isinstance(only, Picks) else only,
            )

    def _put(self, storage: Storage, place: Place, value: Node, only: Node | Picks | None) -> None:
        content = self.scope.read(storage)
        if isinstance(only, Picks):
            self.scope.write(storage, place.scattered(content, value, only))
        else:
            value = value if only is None else where(only, value, place.read(content))
            self.scope.write(storage, place.written(content, value))

    def are_equal(self, a: Node, b: Node, depth: int = _DEEPEST_COMPARISON) -> bool:
        """Whether they are one short formula of the same nodes, as when `~mask` is repeated."""
        if a is b or isinstance(a, Input):
            return a is b
        pairs = zip(a.operands, b.operands, strict=False)
        is_alike = depth > 0 and _label(a) == _label(b)
        return is_alike and all(self.are_equal(*pair, depth - 1) for pair in pairs)

    def refuse_if(self, wrong: Node) -> None:
        """Leaves to Python, which will raise its error, a call where any of `wrong` is true."""
        self.scope.checks.append(reduce("max", wrong, range(wrong.rank)))

    # Integers as sizes, and sizes as integers

    def integer(self, size: Size) -> Any:
        """A size as a Python integer of the program."""
        if isinstance(size, int):
            return size
        if moves(size):
            return self.scalar(size_value(size), int, self.sizes.magnitude(size))
        number = Varying(self.sizes.value(size), f"({self.sizes.spell(size)})", self.wrapper)
        number.size = size
        return number

    def known_size(self, number: Any) -> Size | None:
        """An integer as a size, unless it depends on data."""
        if is_lazy(number):
            node = self.read(number) if number._kind is int else None
            return node.index if isinstance(node, Iota) else None
        if type(number) is not Varying:
            return operator.index(number)
        if number.size is None:
            number.size = self._size_of(number)
        return number.size

    def _size_of(self, number: Varying) -> Size:
        value, (function, *operands) = operator.index(number.value), number.formula or (None,)
        if all(type(current(x)) is int for x in operands):
            is_division = function is operator.floordiv and type(operands[1]) is int
            if function in _SIZE_OPERATORS or (is_division and operands[1] > 0):
                return function(*map(self.size, operands))  # type: ignore[no-any-return]
        if abs(value) > LARGEST_SIZE:
            return operator.index(pinned(number))
        source = number.source if type(number.value) is int else f"int({number.source})"
        source = f"-{source}" if value < 0 else source
        symbol = self.sizes.symbol(abs(value), number.record, source, min(abs(value), 1))
        self.wrapper.require(f"{symbol.least} <= {source} <= {LARGEST_SIZE}")
        self.wrapper.require(f"{source} == {self.sizes.spell(symbol)}")
        return -symbol if value < 0 else symbol

    def size(self, number: Any) -> Size:
        """A program's integer as a size. One from data must not be negative."""
        known = self.known_size(number)
        if known is not None:
            return known
        node = self.read(number)
        if node.rank or not node.dtype.is_integer:
            raise GraphBreak("it needs an integer")
        if node not in self.scope.bound:
            value = cast(node, DType.int64)
            self.refuse_if((value < 0) | (value > LARGEST_SIZE))
            self.scope.bound[node] = self.bind(value, None)
        return self.scope.bound[node]

    def bind(self, value: Node, most: Size | None) -> Size:
        """A symbol for a scalar, which is moved into the range from 0 to `most`."""
        if most is not None and self.sizes.decide(most, 0):
            return minimum(most, 0)
        symbol = Bounded(next(self.symbol_numbers), most)
        self.scope.depend_on(symbol, value)
        return symbol

    def _check_size(self, size: Size) -> None:
        holds = size_value(size) >= 0
        self.refuse_if(~holds)
        self.scope.depend_on(None, holds)
        self.scope.facts.append(size)


def _label(node: Node) -> Any:
    """All but its operands. A constant is text, since 0.0 == -0.0."""
    value = repr(node.value) if isinstance(node, Constant) else None
    return type(node), vars(node) | {"operands": len(node.operands), "value": value}
