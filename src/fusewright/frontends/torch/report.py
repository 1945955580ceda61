"""Says what becomes of a model: its graphs, their kernels, and what runs in PyTorch."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import counters

from fusewright.compiler import compilation_of
from fusewright.compiler.frozen import FrozenCompilation
from fusewright.explaining.model import Fallback
from fusewright.explaining.outline import Outline, Subject, source
from fusewright.explaining.report import Report
from fusewright.frontends.torch.backend import Observation, compile_fx
from fusewright.frontends.torch.launch import described, frozen_inputs
from fusewright.frontends.torch.region import Fragment, describe, place_of
from fusewright.frontends.torch.settings import Settings
from fusewright.graph.printing import printable
from fusewright.reference.samples import random_inputs

_BROKEN = "Nothing was compiled, since Dynamo could capture no graph around these breaks."
_EMPTY = "Nothing was compiled: Dynamo is switched off for it, or found no operator on tensors."


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    title = getattr(model, "__name__", type(getattr(model, "_orig_mod", model)).__name__)
    return Report.of(title, outline_model(model, *args, **kwargs))


def outline_model(
    model: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> list[Outline]:
    """Compiles a module or a function, and calls it once with the arguments."""
    model = getattr(model, "_orig_mod", model)
    settings = Settings.read(options)
    outlines: list[Outline] = []

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        seen: list[Observation] = []
        program = compile_fx(module, examples, options=options, observe=seen.append)
        last = [x for x in seen if x.name == "forward"][-1:]
        for x in seen:
            ending = _graph_break(module) if x in last else []
            outlines.append(Outline(x.name, [*_steps(x, settings), *ending], x.title))
        return program

    # Each report is one more compilation of the same code, and past a limit Dynamo makes none.
    most = torch._dynamo.config.accumulated_recompile_limit
    earlier = counters["unimplemented"] + counters["graph_break"]
    with torch._dynamo.config.patch(recompile_limit=most, automatic_dynamic_shapes=False):
        torch.compile(model, backend=backend)(*args, **kwargs)
    # A break that no graph comes before, or that makes Dynamo give up a function, is only counted.
    causes = counters["unimplemented"] + counters["graph_break"] - earlier
    listed = {x.reason for outline in outlines for x in outline.steps if isinstance(x, Fallback)}
    rest = [x for x in dict.fromkeys(map(_first_line, causes)) if x not in listed]
    if rest or not outlines:
        breaks = [Fallback("Python", source("graph break", ""), reason) for reason in rest]
        note = "" if outlines else _BROKEN if rest else _EMPTY
        outlines.append(Outline("not captured", breaks, note))
    return outlines


def _first_line(reason: str) -> str:
    """Dynamo has two wordings for a branch on a tensor."""
    line = "Data-dependent branching" if reason.startswith("generic_jump") else reason
    return printable(line.strip().partition("\n")[0])


def _graph_break(module: fx.GraphModule) -> list[Subject | Fallback]:
    """Why Dynamo ended the graph before the function's end, if it did."""
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return []
    origin, line = "graph break", ""
    for frame in cause.user_stack[-1:]:
        origin += f" at {PurePath(frame.filename).name}:{frame.lineno}"
        line = linecache.getline(frame.filename, frame.lineno)
    return [Fallback("Python", source(origin, line), _first_line(cause.reason))]


def _steps(seen: Observation, settings: Settings) -> Iterator[Subject | Fallback]:
    parts, options = seen.parts, settings.options
    output = parts.steps[-1]
    assert isinstance(output, fx.Node)
    places = {describe(node): place_of(node) for node in output.graph.nodes}

    def line_of(origin: str) -> str:
        place = places.get(origin)
        return linecache.getline(*place) if place else ""

    reasons = {fallback.operator: fallback.reason for fallback in parts.fallbacks}
    for step in parts.steps:
        if isinstance(step, Fragment):
            graph, signature = described(step)
            compilation = compilation_of(step.device.type)(graph, signature, options)
            if settings.freeze and (frozen := frozen_inputs(step, seen.weights)):
                compilation = FrozenCompilation(graph, signature, options, frozen=frozen)
            inputs = functools.partial(random_inputs, graph, signature)
            yield Subject(compilation, inputs, line_of, shows_stages=False)
        elif (origin := describe(step)) in reasons:
            yield Fallback("PyTorch", source(origin, line_of(origin)), printable(reasons[origin]))
