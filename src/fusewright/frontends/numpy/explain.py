"""Tells what becomes of one call of a compiled function."""

from __future__ import annotations

import copy
import linecache
from typing import Any

import numpy as np

from fusewright.compiler import compilation_of
from fusewright.explaining.model import Fallback
from fusewright.explaining.outline import Outline, Subject, source
from fusewright.frontends.numpy import trace
from fusewright.frontends.numpy.jitted import Jitted, unbound
from fusewright.frontends.numpy.launch import Launch
from fusewright.frontends.numpy.run import Run
from fusewright.frontends.numpy.trees import map_leaves
from fusewright.graph.printing import printable
from fusewright.targets.options import Options


def record(jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
    """Runs the function on copies of the arrays among its arguments, and keeps `trace.events`."""
    args, kwargs = map_leaves(_copied, (args, kwargs))
    history = copy.deepcopy(jitted.history)
    run = Run(jitted.__wrapped__, args, kwargs, history, strict=False, freeze=jitted.freeze)
    run.trace.events = []
    run.result()
    return run


def outline_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outline:
    run = record(*unbound(function, args), kwargs)
    again = f"run the Python again: {run.not_replayable}" if run.plan is None else "skip the Python"
    steps = list(map(_step, run.trace.events or []))
    return Outline("call", steps, f"Later calls {again}.")


def _copied(value: Any) -> Any:
    return value.copy("K") if isinstance(value, np.ndarray) else value


def _step(event: Launch | trace.Fallback) -> Subject | Fallback:
    if isinstance(event, trace.Fallback):
        return Fallback("NumPy", source(event.origin, _line(event.origin)), printable(event.reason))
    compilation = compilation_of("cpu")(event.graph, event.signature, Options())
    return Subject(compilation, lambda: [np.asarray(feed.current) for feed in event.feeds], _line)


def _line(origin: str) -> str:
    file, _, number = origin.rpartition(":")
    return linecache.getline(file, int(number)) if number.isdigit() else ""
