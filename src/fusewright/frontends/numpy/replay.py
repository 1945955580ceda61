"""Repeats traced calls without running their Python.

A gate guards the structure of a call, and passes its arrays and varying numbers on to a plan. A
plan guards what its trace assumed of those, runs the kernels and hands out the results.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.launch import Feed, Launch
from fusewright.frontends.numpy.libraries import error_state, errors_are_fatal
from fusewright.frontends.numpy.script import MISS, Replay, Script
from fusewright.frontends.numpy.segment import Segment
from fusewright.frontends.numpy.storage import Borrowed
from fusewright.frontends.numpy.world import World
from fusewright.graph.index import BINARY, Atom, Symbol, leaves_of, substitute

_RECENT_PLANS = 6
_MOST_PLANS = 1024
_MOST_CONSTANT_BYTES = 256 << 20  # of arrays that a function makes for itself, over all its plans


class Gate:
    """`front` passes a call that it cannot serve to `miss`; `attempt` returns `MISS` instead."""

    def __init__(self, world: World, miss: Replay) -> None:
        self.script = script = world.gate
        self._latest: list[Replay] = [lambda *_: MISS]
        self._recent: deque[Replay] = deque(maxlen=_RECENT_PLANS)
        self._plans: dict[Hashable, Replay] = {}
        self._bytes = 0
        self._array_count = len(world.arrays)
        self._identity = _identity(script)
        values = ", ".join(world.variables)
        script.require("state() == usual or not fatal()")
        script.effects += [
            f"result = latest[0]({values})",
            "if result is not MISS: return result",
            f"result = search({values})",
            "if result is not MISS: return result",
        ]
        names = {"latest": self._latest, "search": self._search, "miss": miss}
        names |= {"state": error_state, "fatal": errors_are_fatal, "usual": error_state()}
        self.front = script.function(["*args", "**kwargs"], "miss(*args, **kwargs)", **names)
        self.attempt = script.function(["args", "kwargs"], "MISS", **names)

    def guards_like(self, world: World) -> bool:
        """Whether the world's own gate would read the same variables under the same guards."""
        return self._identity == _identity(world.gate)

    def add(self, plan: Replay, values: list[Any], constant_bytes: int) -> None:
        self._bytes += constant_bytes
        if self._bytes > _MOST_CONSTANT_BYTES or len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
            self._recent.clear()
            self._bytes = constant_bytes
        self._plans[self._key(values)] = plan
        self._recent.appendleft(plan)
        self._latest[0] = plan

    def _key(self, values: Any) -> Hashable:
        arrays, rest = values[: self._array_count], values[self._array_count :]
        layouts = [(a.shape, a.strides, a.dtype) for a in arrays]
        return *layouts, *[n for n in rest if type(n) is int]

    def _search(self, *values: Any) -> Any:
        """For a call that the latest plan has refused."""
        latest = self._latest[0]
        known = self._plans.get(self._key(values), latest)
        for plan in (known, *[plan for plan in tuple(self._recent) if plan is not known]):
            if plan is not latest and (result := plan(*values)) is not MISS:
                self._latest[0] = plan
                return result
        return MISS


def _identity(script: Script) -> Hashable:
    """The gate keeps the constants alive, so that their ids stay theirs."""

    def token(value: Any) -> Hashable:
        if type(value).__name__ == "mappingproxy":
            return None  # of a class, which another guard names
        return repr(value) if type(value) in (list, float, int, str) else id(value)

    return *script.guards, *map(token, script.constants.values())


class Planner:
    """Adds to a trace's script the lines that run its kernels."""

    def __init__(self, script: Script, world: World) -> None:
        self._script, self._world = script, world

    def run(self, segment: Segment, last: Launch) -> None:
        """Each kernel takes all the arguments, and so checks them."""
        is_checked = bool(last.graph.roots)
        arguments = {
            feed.storage: self._argument(feed.storage, is_checked)
            for feed in last.feeds
            if feed.storage is not None and feed.storage.source is not None
        }
        self._guard_sizes(last, segment, arguments)
        self._guard_overlaps(segment.borrowed)
        for launch in (*segment.pauses, last):
            if launch.graph.roots:
                self._launch(launch, [self._input(feed, arguments) for feed in launch.feeds])

    def _launch(self, launch: Launch, inputs: list[str]) -> None:
        script = self._script
        outputs = script.unpack(launch.call(script, inputs), len(launch.graph.outputs))
        for storage, name in zip(launch.filled, outputs, strict=False):
            storage.source = name
        for borrowed, name in zip(launch.copied, outputs[len(launch.filled) :], strict=True):
            script.effects.append(f"{_memory(borrowed)}[...] = {name}")
        script.guards += [f"del {storage.source}" for storage in launch.spent]
        if launch.condition is not None:
            script.require(f"bool({launch.condition.source}) is {launch.truth}")

    def guard_identities(self, of_holders: bool) -> None:
        """Objects that were distinct in the trace must be so again, if that can show."""
        world = self._world
        names = [holder.source for holder in world.holders] if of_holders else []
        names += [*world.arrays] if world.compares_identity else []
        if len(names) > 1:
            ids = ", ".join(f"id({name})" for name in names)
            self._script.guards.insert(0, f"if len({{{ids}}}) < {len(names)}: raise LookupError")

    def _input(self, feed: Feed, arguments: dict[Borrowed, str]) -> str:
        if feed.storage is not None and feed.storage in arguments:
            return arguments[feed.storage]
        return (feed.made or feed).source or self._script.constant(feed.value)

    def _argument(self, storage: Borrowed, is_checked_by_kernel: bool) -> str:
        script, array, name = self._script, storage.array, storage.source
        assert array is not None
        if storage.port is None or not is_checked_by_kernel:
            for part in ("shape", "strides", "dtype"):
                script.require(f"{name}.{part} == {script.constant(getattr(array, part))}")
        if storage.port is None and storage.is_written:
            script.require(f"{name}.flags.writeable")
        return _memory(storage) if storage.port else script.call(layout.span, _memory(storage))

    def _guard_sizes(
        self, launch: Launch, segment: Segment, arguments: dict[Borrowed, str]
    ) -> None:
        script, sizes = self._script, segment.sizes
        sources: dict[Atom, str] = {}
        for node, feed in zip(launch.graph.inputs, launch.feeds, strict=True):
            for axis, size in enumerate(node.shape):
                if isinstance(size, Symbol) and feed.storage in arguments:
                    sources.setdefault(size, f"{arguments[feed.storage]}.shape[{axis}]")
        fixed = {symbol: value for symbol, value in sizes.values.items() if symbol not in sources}
        conditions = [substitute(condition, fixed) for condition in sizes.conditions]
        conditions = [condition for condition in conditions if not isinstance(condition, int)]
        needed = {symbol for condition in conditions for symbol in leaves_of(condition)}
        script.guards += [
            f"{name} = {source}" for name, source in sources.items() if name in needed
        ]
        script.constants |= {"div": BINARY["div"], "mod": BINARY["mod"]}
        if conditions:
            script.require(" and ".join(f"{condition} >= 0" for condition in conditions))

    def _guard_overlaps(self, borrowed: list[Borrowed]) -> None:
        """The kernel sees to those of the arrays that it writes itself."""
        named = [storage for storage in borrowed if storage.source]
        for storage in named:
            for other in named if storage.is_written and storage.port is None else ():
                if other is not storage:
                    shares = self._script.call(np.may_share_memory, *map(_memory, (storage, other)))
                    self._script.require(f"not {shares}")


def _memory(storage: Borrowed) -> str:
    order = storage.order
    return f"{storage.source}" if layout.is_plain(order) else f"{storage.source}.transpose{order}"
