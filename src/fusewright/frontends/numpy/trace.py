"""One run of a function on lazy arrays. Whatever has no rule runs in NumPy, after a flush."""

from __future__ import annotations

import math
import operator
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.errors import InternalError, UnsupportedError
from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.bytecode import position
from fusewright.frontends.numpy.fallback import PLAIN_VALUES, escape
from fusewright.frontends.numpy.history import History
from fusewright.frontends.numpy.launch import CheckFailed, Launch
from fusewright.frontends.numpy.lazy import Lazy, for_program, is_lazy
from fusewright.frontends.numpy.libraries import errors_are_fatal, name_of
from fusewright.frontends.numpy.pace import Pace
from fusewright.frontends.numpy.scalars import pinned
from fusewright.frontends.numpy.script import Script
from fusewright.frontends.numpy.segment import NothingToCompile, Segment
from fusewright.frontends.numpy.selection import Selection
from fusewright.frontends.numpy.storage import Borrowed, Place, Step, Storage
from fusewright.frontends.numpy.trees import leaves, map_leaves
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, cast
from fusewright.graph.primitives import Array
from fusewright.graph.reductions import reduce
from fusewright.graph.views import transpose

# From a NumPy function to one that takes the trace and the same arguments. `rules` fills it.
RULES: dict[Any, Callable[..., Any]] = {}

# A replay finds that a branch goes the other way only when it has done the work before it.
_MOST_BRANCHES = 3

_OWN_CODE = (os.path.dirname(__file__), os.path.dirname(np.__file__))
_MASK = "a boolean mask selects an unknown number of elements"
_REASONS = {bool: "a branch on data", str: None, repr: None, format: None}


class Restart(BaseException):
    """The trace is given up with nothing done, and NumPy runs the function from its start."""


class StrictError(UnsupportedError):
    """What `strict=True` raises."""


class Fallback(NamedTuple):
    origin: str
    reason: str


class Trace:
    """`is_repeatable` holds while the run has left no mark, and a replay could do the same."""

    def __init__(self, history: History, strict: bool, is_repeatable: bool) -> None:
        self.history, self.strict, self.is_repeatable = history, strict, is_repeatable
        self.segment = Segment(history)
        self.script = Script("t")
        self.events: list[Launch | Fallback] | None = None  # kept only for `explain`
        self.frozen: list[Array] = []
        self.origin = ""
        self.pace = Pace()
        self.is_over = self.is_abandoned = False
        self._lazies: list[weakref.ref[Lazy]] = []
        self._selections: weakref.WeakValueDictionary[int, Lazy] = weakref.WeakValueDictionary()
        self._instruction: Hashable = None
        self._depth = 0

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self._depth and not self.is_over:
            self._begin_operation()
        if self.is_over:
            return function(*self.real(args), **self.real(kwargs))
        result = self._apply(function, args, kwargs)
        return result if self._depth else map_leaves(for_program, result)

    def _apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, rule = name_of(function), RULES.get(function)
        reason = _REASONS.get(function, f"{name} is not compiled")
        if rule is not None and errors_are_fatal():
            reason = "numpy.errstate asks for floating-point errors"
        elif rule is not None:
            self._depth += 1
            try:
                return rule(self, *args, **kwargs)
            except NothingToCompile:
                reason = None
            except InternalError:  # of a kernel, which has left a reproducer
                raise
            except Exception as error:  # be it a refusal or a fault of the rule, NumPy knows better
                reason = f"{name}: {error}"
            finally:
                self._depth -= 1
        return escape(self, function, args, kwargs, reason, is_pure=True)

    def _locate(self) -> None:
        """Finds the place in the user's program that is being run."""
        frame = sys._getframe(2)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_CODE):
            frame = frame.f_back
        self.origin = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self._instruction = self.origin, position(frame)

    def _begin_operation(self) -> None:
        self._locate()
        pace = self.pace
        is_worth_tracing = self.strict or pace.has_paid
        if pace.is_long(self.is_repeatable) and not is_worth_tracing:
            self._give_up()
        elif pace.cuts_at(self._instruction, is_convenient=not self._selections):
            may_pause = self._may_pause and self.segment.repeats and not pace.is_long(True)
            if pace.loops_over_elements or not (may_pause or is_worth_tracing):
                self._give_up()
            elif may_pause:
                self._pause()
            else:
                self.flush()
        pace.step()

    def _give_up(self) -> None:
        """NumPy runs all of the function if nothing has happened yet, and else the rest of it."""
        if self.is_repeatable:
            self._restart()
        self.flush()
        self.is_over = True

    # Lazy arrays, and the graph's view of them

    def wrap(self, array: Array | None, place: Place | None = None, exposed: bool = False) -> Lazy:
        x = Lazy()
        x._trace, x._array, x._place = self, array, place
        x._is_scalar, x._is_exposed, x._selection = False, exposed, None
        self._lazies.append(weakref.ref(x))
        return x

    def selected(self, selection: Selection) -> Lazy:
        if selection.whole_axes and selection.values.node.dtype is DType.bool:
            raise NothingToCompile(_MASK)  # it may turn out empty: see `for_program`
        x = self.wrap(None)
        x._selection, self._selections[id(x)] = selection, x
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
        if type(x) is not np.ndarray and not isinstance(x, (*PLAIN_VALUES, list, tuple, range)):
            raise UnsupportedError(f"an operand is of type {type(x).__name__}")
        return self.wrap(np.asarray(x), exposed=True)

    def place(self, x: Lazy, site: Hashable = None) -> Place:
        if x._selection is not None:
            raise NothingToCompile(_MASK)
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
        is_fixed = any(np.may_share_memory(storage.memory, array) for array in self.frozen)
        is_frozen = bool(self.frozen) and self.is_repeatable
        return place.read(self.segment.contents(storage, is_fixed, is_frozen))

    def holding(self, node: Node, order: layout.Order | None = None) -> Lazy:
        """A fresh array. With `order`, that is how it lies, and `node` has its axes that way."""
        storage, sizes = Storage(node), self.segment.sizes
        if not order or layout.is_plain(order):
            return self.wrap(None, Place(storage, storage.anchor, (), sizes))
        back = layout.inverse(order)
        step = operator.methodcaller("transpose", back)
        return self.wrap(None, Place(storage, transpose(storage.anchor, back), (step,), sizes))

    def new(self, node: Node, order: layout.Order | None = None, scalar: bool = False) -> Lazy:
        """The result of an operation. With `scalar`, one without dimensions is a NumPy scalar."""
        self.segment.origins.setdefault(node, self.origin)
        self.pace.operation(math.prod(self.segment.sizes.shape(node.shape)), node.dtype.itemsize)
        x = self.holding(node, order)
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
        self.pace.operation()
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

    def _storages(self) -> list[Storage]:
        return list(dict.fromkeys(x._place.storage for x in self.live() if x._place is not None))

    @property
    def _may_pause(self) -> bool:
        """Frozen matrices would be packed anew for each kernel."""
        return self.is_repeatable and not self._selections and not self.frozen

    def _pause(self, condition: Node | None = None) -> Launch:
        self.pace.kernel()
        return self.segment.pause(self._storages(), condition)

    def can_branch_on(self, x: Lazy) -> bool:
        is_computed = x._trace is self and x._place is not None and not x.ndim
        has_room = self.segment.branches < _MOST_BRANCHES
        return is_computed and has_room and self._may_pause and not self._depth

    def branch_on(self, x: Lazy) -> bool:
        """The truth of a scalar, which a replay will work out too, and must find the same."""
        launch = self._pause(cast(self.read(x), DType.bool))
        self._catch_up()
        return launch.truth

    def pending(self) -> Launch:
        for x in self._selections.values():
            assert x._selection is not None
            x._selection.keep(self)
        unfilled = [s for s in self._storages() if s.array is None and s.saved is None]
        return self.segment.launch(unfilled, keeps_arguments=self.is_repeatable)

    def _catch_up(self, *last: Launch) -> None:
        if self.is_abandoned:
            raise Restart  # again, since the function has caught it
        for launch in (*self.segment.take_waiting(), *last):
            try:
                launch.run()
            except CheckFailed:
                self._restart()
            if self.events is None:
                launch.release()
            elif launch.graph.roots:
                self.events.append(launch)

    def flush(self, launch: Launch | None = None) -> None:
        """Afterwards every lazy array has real memory that is up to date."""
        launch, live = launch or self.pending(), self.live()
        self._catch_up(launch)
        for x in live:
            if x._array is None and x._place is not None:
                x._array = x._place.real()
            x._place = None
        self.segment, self.is_repeatable = Segment(self.history), False
        self.pace.kernel()
        self._make_selections()

    def _make_selections(self) -> None:
        origins: dict[str, None] = {}
        while self._selections:
            _, x = self._selections.popitem()
            assert x._selection is not None
            origins[x._selection.origin] = None
            x._array, x._selection = x._selection.real(), None
        for origin in reversed(origins):
            self.note(_MASK, origin)

    def flush_for(self, reason: str | None) -> None:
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

    def release(self, x: Lazy, is_expected: bool = False) -> Array:
        """Hands real memory to code that the trace does not see."""
        if not self.is_over:
            reason = "a conversion to a plain array"
            self.flush_for(reason)
            self.note(None if is_expected else reason)
            self.expose(x._array)
        assert x._array is not None
        return x._array.copy() if x._is_scalar else x._array

    def expose(self, array: Any) -> None:
        for x in self.live():
            if x._array is not None and np.may_share_memory(x._array, array):
                x._is_exposed = True

    def note(self, reason: str | None, origin: str | None = None) -> None:
        origin = origin or self.origin
        if reason is not None and self.strict:
            raise StrictError(f"{origin}: cannot compile: {reason}")
        if reason is not None and self.events is not None:
            self.events.append(Fallback(origin, reason))
