"""Says what becomes of a model: its graphs, their kernels, and what runs in PyTorch."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import fx

from fusewright.compiler import compilation_of
from fusewright.explaining.model import Fallback
from fusewright.explaining.outline import Outline, Subject, source
from fusewright.explaining.report import Report
from fusewright.frontends.torch.backend import Settings, compile_fx
from fusewright.frontends.torch.launch import described
from fusewright.frontends.torch.partition import Partition
from fusewright.frontends.torch.region import Fragment, describe, place_of
from fusewright.graph.printing import printable
from fusewright.reference.samples import random_inputs
from fusewright.targets.options import Options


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

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        def observe(name: str, parts: Partition) -> None:
            steps = list(_steps(parts, settings.options))
            outlines.append(Outline(name, steps + _graph_break(module) * (name == "forward")))

        return compile_fx(module, examples, options=options, observe=observe)

    # Each report is one more compilation of the same code, and past a limit Dynamo makes none.
    most = torch._dynamo.config.accumulated_recompile_limit
    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        torch._dynamo.config.patch(recompile_limit=most, automatic_dynamic_shapes=False),
    ):
        torch.compile(model, backend=backend)(*args, **kwargs)
    return outlines


def _graph_break(module: fx.GraphModule) -> list[Subject | Fallback]:
    """Why Dynamo ended the graph before the function's end, if it did."""
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return []
    reason = printable(cause.reason.strip().partition("\n")[0])
    origin, line = "graph break", ""
    for frame in cause.user_stack[-1:]:
        origin += f" at {PurePath(frame.filename).name}:{frame.lineno}"
        line = linecache.getline(frame.filename, frame.lineno)
    return [Fallback("Python", source(origin, line), reason)]


def _steps(parts: Partition, options: Options) -> Iterator[Subject | Fallback]:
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
            inputs = functools.partial(random_inputs, graph, signature)
            yield Subject(compilation, inputs, line_of, shows_stages=False)
        elif (origin := describe(step)) in reasons:
            yield Fallback("PyTorch", source(origin, line_of(origin)), printable(reasons[origin]))
