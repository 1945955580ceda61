"""One run of a function on lazy arrays. Whatever has no rule runs in NumPy, after a flush."""

from __future__ import annotations

import math
import operator
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fusewright.errors import FusewrightError, UnsupportedError
from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.bytecode import position
from fusewright.frontends.numpy.history import History
from fusewright.frontends.numpy.lazy import Lazy, is_lazy
from fusewright.frontends.numpy.libraries import errors_are_fatal, name_of
from fusewright.frontends.numpy.scalars import pinned
from fusewright.frontends.numpy.script import Script
from fusewright.frontends.numpy.segment import CheckFailed, Feed, Launch, NothingToCompile, Segment
from fusewright.frontends.numpy.storage import Borrowed, Place, Step, Storage
from fusewright.frontends.numpy.trees import leaves, map_leaves
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node
from fusewright.graph.primitives import Array
from fusewright.graph.reductions import reduce
from fusewright.graph.views import transpose

# From a NumPy function to one that takes the trace and the same arguments. `rules` fills it.
RULES: dict[Any, Callable[..., Any]] = {}

# An unrolled loop is cut into kernels of about this many operations, which then repeat.
_LONGEST_SEGMENT = 400
# Fusing saves NumPy about as much time on this many bytes of results as one step takes to trace.
_BYTES_FOR_A_STEP = 1_250_000
_STEPS_FOR_A_FLUSH = 2

_OWN_CODE = (os.path.dirname(__file__), os.path.dirname(np.__file__))
_REFUSALS = (FusewrightError, TypeError, ValueError, IndexError, OverflowError, AttributeError)
_LOOK_AT_MEMORY = {np.may_share_memory, np.shares_memory, "strides", "base", "setflags"}
_PLAIN_VALUES = (np.number, np.bool_, np.dtype, int, float, complex, str, bytes, type(None))


class Restart(BaseException):
    """The trace is given up with nothing done, and NumPy runs the function from its start."""


class StrictError(UnsupportedError):
    """What `strict=True` raises."""


class Fallback(NamedTuple):
    origin: str
    reason: str


class Trace:
    """`is_repeatable` holds while the run has left no mark, and depends on no data."""

    def __init__(self, history: History, strict: bool, is_repeatable: bool) -> None:
        self.history, self.strict, self.is_repeatable = history, strict, is_repeatable
        self.segment = Segment(history)
        self.script = Script("t")
        self.events: list[Launch | Fallback] | None = None  # kept only for `explain`
        self.frozen: list[Array] = []
        self.origin = ""
        self._steps, self._bytes = _STEPS_FOR_A_FLUSH, 0
        self.is_over = self.is_abandoned = False
        self._lazies: list[weakref.ref[Lazy]] = []
        self._instruction: Hashable = None
        self._cut_at: Hashable = None
        self._depth = 0

    @property
    def has_paid(self) -> bool:
        """Whether tracing such a call each time is faster than NumPy. Timing would not repeat."""
        return self._bytes >= _BYTES_FOR_A_STEP * self._steps

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self._depth and not self.is_over:
            self._begin_operation()
        if self.is_over:
            return function(*self.real(args), **self.real(kwargs))
        name, rule = name_of(function), RULES.get(function)
        reason: str | None = f"{name} is not compiled"
        if function is bool:
            reason = "a branch on data"
        elif rule is not None and errors_are_fatal():
            reason = "numpy.errstate asks for floating-point errors"
        elif rule is not None:
            self._depth += 1
            try:
                return rule(self, *args, **kwargs)
            except NothingToCompile:
                reason = None
            except _REFUSALS as error:
                reason = f"{name}: {error}"
            finally:
                self._depth -= 1
        return self.escape(function, args, kwargs, reason, is_pure=True)

    def _locate(self) -> None:
        """Finds the place in the user's program that is being run."""
        frame = sys._getframe(2)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_CODE):
            frame = frame.f_back
        self.origin = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self._instruction = self.origin, position(frame)

    def _begin_operation(self) -> None:
        self._locate()
        segment = self.segment
        overdue = segment.operations // _LONGEST_SEGMENT
        if overdue > 1 or (overdue and self._cut_at in (None, self._instruction)):
            self._cut_at = self._instruction
            is_scalar_loop = segment.elements < segment.operations * 100
            if is_scalar_loop and self.is_repeatable:
                self._restart()
            self.flush()
            self.is_over = is_scalar_loop
        self._steps += 1

    # Lazy arrays, and the graph's view of them

    def wrap(self, array: Array | None, place: Place | None = None, exposed: bool = False) -> Lazy:
        x = Lazy()
        x._trace, x._array, x._place = self, array, place
        x._is_scalar, x._is_exposed = False, exposed
        self._lazies.append(weakref.ref(x))
        return x

    def lazy(self, x: Any) -> Lazy:
        """Any operand as a lazy array."""
        if is_lazy(x) and x._trace is self:
            return x  # type: ignore[no-any-return]
        if is_lazy(x):
            x = x._trace.release(x, is_expected=True)
        if any(map(is_lazy, leaves(x))):
            return RULES[np.array](self, x)  # type: ignore[no-any-return]
        x = pinned(x)
        if type(x) is not np.ndarray and not isinstance(x, (*_PLAIN_VALUES, list, tuple, range)):
            raise UnsupportedError(f"an operand is of type {type(x).__name__}")
        return self.wrap(np.asarray(x), exposed=True)

    def place(self, x: Lazy, site: Hashable = None) -> Place:
        if x._place is None:
            assert x._array is not None
            storage = self.segment.borrow(x._array, site or self.site())
            window = transpose(storage.anchor, layout.inverse(storage.order))
            is_writable = not x._array.__array_interface__["data"][1]  # `flags` may warn
            x._place = Place(storage, window, (), self.segment.sizes, is_writable)
        return x._place

    def read(self, operand: Any) -> Node:
        x = self.lazy(operand)
        place = self.place(x)
        storage = place.storage
        if not x._is_exposed:
            return place.read(storage.node)
        assert isinstance(storage, Borrowed)
        memory = storage.memory
        is_frozen = any(np.may_share_memory(memory, array) for array in self.frozen)
        value = np.asarray(memory, order="C") if is_frozen else memory.copy()
        feed = Feed(value, is_frozen=bool(self.frozen) and self.is_repeatable)
        return place.read(self.segment.feed(feed, storage.anchor.shape))

    def new(self, node: Node, order: layout.Order | None = None, scalar: bool = False) -> Lazy:
        """A fresh array. With `order`, that is how it lies, and `node` has its axes that way.

        With `scalar`, a result without dimensions is a NumPy scalar.
        """
        storage, sizes = Storage(node), self.segment.sizes
        place = Place(storage, storage.anchor, (), sizes)
        if order and not layout.is_plain(order):
            back = layout.inverse(order)
            step = operator.methodcaller("transpose", back)
            place = Place(storage, transpose(storage.anchor, back), (step,), sizes)
        self.segment.origins.setdefault(node, self.origin)
        elements = math.prod(sizes.shape(node.shape))
        self.segment.operations += 1
        self.segment.elements += elements
        self._bytes += elements * node.dtype.itemsize
        x = self.wrap(None, place)
        x._is_scalar = scalar and not node.rank
        return x

    def view(self, x: Lazy, window: Node, step: Step, is_writable: bool = True) -> Lazy:
        """`window` is a view of x's own, and `step` makes the same view of a real array."""
        place = self.place(x)
        if x._is_scalar:
            return self.view(self.new(self.read(x)), window, step, is_writable)
        is_writable &= place.is_writable
        moved = Place(place.storage, window, (*place.steps, step), place.sizes, is_writable)
        return self.wrap(None, moved, x._is_exposed)

    def write(self, target: Lazy, value: Node) -> None:
        """`value` has the target's shape and type. Nodes from before may be void afterwards."""
        place = self.place(target)
        if target._is_scalar or not place.is_writable:
            raise UnsupportedError("the array is read-only")
        self.segment.operations += 1
        self.segment.origins.setdefault(value, self.origin)
        if target._is_exposed or self._is_aliased(place.storage):
            result = self.new(value)
            self.flush()
            self.real(target)[...] = self.real(result)
        else:
            place.write(value)

    def _is_aliased(self, storage: Storage) -> bool:
        if not isinstance(storage, Borrowed) or storage.is_written:
            return False
        others = [s.memory for s in self.segment.borrowed if s is not storage]
        others += [x._array for x in self.live() if x._place is None and x._array is not None]
        memory = storage.memory
        return layout.overlaps_itself(memory) or any(np.may_share_memory(memory, a) for a in others)

    def site(self) -> Hashable:
        return self.segment.site(self._instruction)

    def size(self, number: Any, nearby: Sequence[Size] = ()) -> Size:
        """A program's integer as a size, which is a symbol if it has been seen to change."""
        return self.segment.sizes.lift(operator.index(number), self.site(), nearby)

    def refuse_if(self, wrong: Node, reason: str) -> None:
        """Leaves to NumPy, which will raise its error, a call where any of `wrong` is true."""
        condition = reduce("max", wrong, range(wrong.rank))
        if self.is_repeatable:
            self.segment.checks.append(condition)
        elif self.segment.is_true(condition):
            raise UnsupportedError(reason)

    # Catching up

    def live(self) -> list[Lazy]:
        found = [x for reference in self._lazies if (x := reference()) is not None]
        self._lazies = list(map(weakref.ref, found))
        return found

    def forget(self) -> None:
        """Disowns the lazy arrays made so far, which nobody is going to use."""
        self._lazies.clear()

    def pending(self) -> Launch:
        storages = [x._place.storage for x in self.live() if x._place is not None]
        unfilled = dict.fromkeys(storage for storage in storages if storage.array is None)
        return self.segment.launch(list(unfilled), keeps_arguments=self.is_repeatable)

    def flush(self, launch: Launch | None = None) -> None:
        """Afterwards every lazy array has real memory that is up to date."""
        if self.is_abandoned:
            raise Restart  # again, since the function has caught it
        live = self.live()
        launch = launch or self.pending()
        try:
            launch.run()
        except CheckFailed:
            self._restart()
        if self.events is not None and launch.graph.roots:
            self.events.append(launch)
        for x in live:
            if x._array is None and x._place is not None:
                assert x._place.storage.array is not None
                x._array = x._place.of(x._place.storage.array)
            x._place = None
        self.segment, self.is_repeatable = Segment(self.history), False
        self._steps += _STEPS_FOR_A_FLUSH

    def _flush_for(self, reason: str | None) -> None:
        if self._depth:  # it would void the nodes that a rule holds, so all of that rule falls back
            raise UnsupportedError(reason) if reason else NothingToCompile
        self._locate()
        self.flush()

    def _restart(self) -> None:
        self.is_abandoned = True
        raise Restart

    def real(self, tree: Any) -> Any:
        """The real values, after a flush."""

        def value(x: Any) -> Any:
            if not is_lazy(x):
                return x
            array = x._array if x._trace is self else x._trace.release(x, is_expected=True)
            return array[()] if x._is_scalar else array

        return map_leaves(value, pinned(tree))

    def escape(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        reason: str | None = None,
        is_pure: bool = False,
    ) -> Any:
        """Calls a function on real arrays. `reason` is None where nobody would expect a kernel.

        A pure function is one of NumPy's own: it keeps no array that it is given.
        """
        if self.is_over:
            return function(*self.real(args), **self.real(kwargs))
        given = list(leaves((args, kwargs)))
        calls_back = not is_pure or any(callable(x) and type(x) is not type for x in given)
        if self.is_repeatable and not calls_back and not errors_are_fatal():
            with suppress(Exception):
                return self._on_constants(function, args, kwargs)
        self._flush_for(reason)
        result = function(*self.real(args), **self.real(kwargs))
        self.note(reason)
        operands = {id(x._array): x for x in given if is_lazy(x)}
        if calls_back or not all(map(_is_plain, leaves(result))):
            for x in operands.values():
                self.expose(x._array)
        foreign = [x for x in given if isinstance(x, np.ndarray) and not is_lazy(x)]
        foreign += [x._array for x in operands.values() if x._is_exposed]

        def adopt(array: Any) -> Any:
            if type(array) is not np.ndarray or not is_pure or any(array is x for x in given):
                return array
            if id(array) in operands:
                return operands[id(array)]
            return self.wrap(array, exposed=any(np.may_share_memory(array, x) for x in foreign))

        return map_leaves(adopt, result)

    def _on_constants(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Spares the flush where the operands owe nothing to data, and the call only reads them."""
        copies = []

        def value(x: Any) -> Any:
            if not is_lazy(x):
                return x
            array = self.segment.without_data(self.read(x)) if x._array is None else None
            if array is None:
                raise UnsupportedError
            array.flags.writeable = False
            copies.append(array)
            return array[()] if x._is_scalar else array

        if isinstance(getattr(function, "__self__", None), np.ufunc) or function in _LOOK_AT_MEMORY:
            raise UnsupportedError  # `ufunc.at` writes even to read-only arrays
        result = function(*map_leaves(value, pinned(args)), **map_leaves(value, pinned(kwargs)))
        for x in leaves(result):
            if not _is_plain(x) or any(np.may_share_memory(x, copy) for copy in copies):
                raise UnsupportedError
        return result

    def release(self, x: Lazy, is_expected: bool = False) -> Array:
        """Hands real memory to code that the trace does not see."""
        if not self.is_over:
            reason = "a conversion to a plain array"
            self._flush_for(reason)
            self.note(None if is_expected else reason)
            self.expose(x._array)
        assert x._array is not None
        return x._array.copy() if x._is_scalar else x._array

    def expose(self, array: Any) -> None:
        for x in self.live():
            if x._array is not None and np.may_share_memory(x._array, array):
                x._is_exposed = True

    def note(self, reason: str | None) -> None:
        if reason is not None and self.strict:
            raise StrictError(f"{self.origin}: cannot compile: {reason}")
        if reason is not None and self.events is not None:
            self.events.append(Fallback(self.origin, reason))


def _is_plain(value: Any) -> bool:
    """Whether it gives no hidden access to an array's memory."""
    return type(value) is np.ndarray or isinstance(value, _PLAIN_VALUES)
