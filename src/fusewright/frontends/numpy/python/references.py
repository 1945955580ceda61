"""Counts the ways in which a program can still reach each array and each list."""

from __future__ import annotations

from collections import Counter
from typing import Any

from fusewright.frontends.numpy.lazy import Arraylike
from fusewright.frontends.numpy.python.values import (
    Bound,
    Cell,
    Cursor,
    Frame,
    Function,
    Generator,
    Instance,
    Super,
)


def count_references(frames: list[Frame], uses_liveness: bool, others: Any) -> Counter[Any]:
    """Storages are counted themselves, and lists by their ids.

    Without `uses_liveness`, the dead variables of the last frame have been cleared already.
    """
    counts, seen = Counter[Any](), set[int](map(id, frames))
    waiting: list[Any] = [others]
    for frame in frames:
        is_last = frame is frames[-1]
        for name, value in frame.variables.items():
            places = [frame.at] if is_last else [frame.at, frame.previous]
            if is_last and not uses_liveness:
                loop = frame.loop
                places = [loop.header, *loop.exits] if loop else []
            if (
                name.startswith(".")
                or any(frame.cfg.is_live(name, at) for at in places)
                or name in frame.cfg.cells
            ):
                waiting.append(value)
        waiting += [*frame.stack, *frame.closure.values()]
    while waiting:
        x = waiting.pop()
        if isinstance(x, Arraylike):
            counts.update(x._storages())
        elif isinstance(x, tuple):
            waiting += x
        elif type(x) is list:
            counts[id(x)] += 1
            waiting += x if counts[id(x)] <= 2 else []
        elif id(x) not in seen:
            seen.add(id(x))
            waiting += _parts(x)
    return counts


def _parts(x: Any) -> list[Any]:
    if type(x) is dict:
        return list(x.values())
    if type(x) is Frame:
        return [*x.variables.values(), *x.stack, *x.closure.values()]
    if type(x) in (Cell, Generator):
        return [x.frame]
    return list(vars(x).values()) if type(x) in (Bound, Cursor, Function, Instance, Super) else []
