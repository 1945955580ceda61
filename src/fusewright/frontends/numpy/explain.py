"""Tells what becomes of one call of a compiled function."""

from __future__ import annotations

import copy
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np

from fusewright.compiler import compilation_of
from fusewright.compiler.frozen import FrozenCompilation
from fusewright.explaining.model import Fallback, Line
from fusewright.explaining.outline import Outline, Subject, source
from fusewright.frontends.numpy.dispatch import CallSite, Event, Session
from fusewright.frontends.numpy.graph_breaks import GraphBreak
from fusewright.frontends.numpy.jitted import unbound
from fusewright.frontends.numpy.launch import Launch
from fusewright.frontends.numpy.trees import map_leaves
from fusewright.graph.printing import printable
from fusewright.targets.options import Options


def outline_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outline:
    """Runs the function once, on copies of the arrays among its arguments."""
    jitted, args = unbound(function, args)
    events: list[Event] = []
    session = Session(jitted.site.session.options._replace(strict=False), events)
    site = CallSite(session, jitted.__wrapped__, lambda _: None)
    site.profile = copy.deepcopy(jitted.site.profile)
    args, kwargs = map_leaves(_copied, (args, kwargs))
    try:
        site.serve(*args, **kwargs)
    finally:
        session.close()
    whole = events[0]
    if whole.launch is not None:
        note = "The function is one region, so later calls skip the Python."
    elif whole.graph_break is None:
        note = "Python runs the function, since it has too little work for a kernel."
    else:
        note = f"Python runs a part of the function: {whole.graph_break}."
    listing = _listing(inspect.unwrap(jitted.__wrapped__), events)
    return Outline("call", list(_steps(events)), note, listing)


def _copied(value: Any) -> Any:
    return value.copy("K") if isinstance(value, np.ndarray) else value


def _steps(events: list[Event]) -> Iterator[Subject | Fallback]:
    told: set[tuple[str, str]] = set()
    for launch, _, graph_break in events[len(events) > 1 :]:
        if launch is not None:
            yield _subject(launch)
        if (
            graph_break is not None
            and str(graph_break)
            and (graph_break.origin, str(graph_break)) not in told
        ):
            told.add((graph_break.origin, str(graph_break)))
            runner = "NumPy" if graph_break.is_array_work else "Python"
            yield Fallback(
                runner,
                source(graph_break.origin, _line(graph_break.origin)),
                printable(str(graph_break)),
            )


def _subject(launch: Launch) -> Subject:
    compilation = compilation_of("cpu")(launch.graph, launch.signature, Options())
    if frozen := tuple(launch.frozen):
        compilation = FrozenCompilation(launch.graph, launch.signature, Options(), frozen=frozen)
    return Subject(compilation, lambda: [np.array(feed.value) for feed in launch.feeds], _line)


def _line(origin: str) -> str:
    file, _, number = origin.rpartition(":")
    return linecache.getline(file, int(number)) if number.isdigit() else ""


def _numbers(code: CodeType) -> set[int]:
    inner = (_numbers(x) for x in code.co_consts if isinstance(x, CodeType))
    return {line for _, _, line in code.co_lines() if line}.union(*inner)


def _listing(function: Any, events: list[Event]) -> list[Line]:
    code = getattr(function, "__code__", None)
    if code is None:
        return []
    compiled = {origin for event in events for origin in event.lines}
    reasons: dict[str, str] = {}
    for graph_break in (
        event.graph_break for event in events if isinstance(event.graph_break, GraphBreak)
    ):
        for origin in graph_break.origins if str(graph_break) else ():
            own = origin == graph_break.origin
            reasons.setdefault(
                origin,
                str(graph_break)
                if own
                else f"line {graph_break.origin.rpartition(':')[2]}: {graph_break}",
            )
    numbers, lines = _numbers(code), []
    for number in range(code.co_firstlineno, max(numbers) + 1):
        origin = f"{code.co_filename}:{number}"
        text = (
            linecache.getline(code.co_filename, number, function.__globals__) or f"(line {number})"
        )
        if origin in reasons:
            lines.append(Line(number, text, "python", reasons[origin]))
        elif origin in compiled or (number in numbers and number > code.co_firstlineno):
            is_compiled = origin in compiled or events[0].launch is not None
            lines.append(Line(number, text, "compiled" if is_compiled else "python"))
        else:
            lines.append(Line(number, text))
    return lines
