"""Tells what becomes of one call of a compiled function."""

from __future__ import annotations

import copy
import linecache
from typing import Any

import numpy as np

from fusewright.compiler import compilation_of
from fusewright.frontends.numpy.jitted import Jitted, unbound
from fusewright.frontends.numpy.run import Run
from fusewright.frontends.numpy.segment import Launch
from fusewright.frontends.numpy.trace import Fallback
from fusewright.frontends.numpy.trees import map_leaves
from fusewright.graph.printing import printable
from fusewright.options import Options


def record(jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
    """Runs the function on copies of the arrays among its arguments, and keeps `trace.events`."""
    args, kwargs = map_leaves(_copied, (args, kwargs))
    history = copy.deepcopy(jitted.history)
    run = Run(jitted.__wrapped__, args, kwargs, history, strict=False, freeze=jitted.freeze)
    run.trace.events = []
    run.result()
    return run


def explain_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    run = record(*unbound(function, args), kwargs)
    events = run.trace.events or []
    again = f"run the Python again: {run.not_replayable}" if run.plan is None else "skip the Python"
    summary = [f"Later calls {again}."]
    stages = []
    for number, event in enumerate(events):
        if isinstance(event, Fallback):
            summary.append(f"{number}. NumPy: {printable(event.reason)}\n{_line(event.origin)}")
            continue
        compilation = compilation_of("cpu")(event.graph, event.signature, Options())
        count = len(compilation.plan.program.steps)
        summary.append(f"{number}. {count} kernel{'s' * (count != 1)}\n{_lines(event)}".rstrip())
        stages += [f"== {number}. {name} ==\n{text}" for name, text in compilation.stages()]
    return "\n\n".join(["\n".join(["== call ==", *summary]), *stages])


def _copied(value: Any) -> Any:
    return value.copy("K") if isinstance(value, np.ndarray) else value


def _lines(launch: Launch) -> str:
    used = set(launch.graph.nodes())
    origins = dict.fromkeys(origin for node, origin in launch.graph.origins.items() if node in used)
    return "\n".join(map(_line, origins))


def _line(origin: str) -> str:
    file, _, number = origin.rpartition(":")
    text = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
    return printable(f"     {origin}: {text}".removesuffix(": "))
