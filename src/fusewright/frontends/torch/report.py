"""Says what becomes of a model: its graphs, their kernels, and what runs in PyTorch."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from fusewright.compiler import compilation_of
from fusewright.explaining.measure import Stopwatch
from fusewright.explaining.model import Fallback, Flow
from fusewright.explaining.regions import Subject, flow, source
from fusewright.explaining.report import Report
from fusewright.frontends.torch.backend import Settings, compile_fx
from fusewright.frontends.torch.launch import described
from fusewright.frontends.torch.partition import Partition
from fusewright.frontends.torch.region import Fragment, describe, place_of
from fusewright.graph.printing import printable
from fusewright.reference.samples import random_inputs
from fusewright.targets.options import Options


def explain(
    model: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Compiles a module or a function, and calls it once with the arguments."""
    model = getattr(model, "_orig_mod", model)
    settings = Settings.read(options)
    graphs: list[tuple[str, list[Subject | Fallback]]] = []

    def observe(name: str, parts: Partition) -> None:
        graphs.append((name, list(_steps(parts, settings.options))))

    backend = functools.partial(compile_fx, options=options, observe=observe)
    # Each report is one more compilation of the same code, and past a limit Dynamo makes none.
    most = torch._dynamo.config.accumulated_recompile_limit
    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        torch._dynamo.config.patch(recompile_limit=most, automatic_dynamic_shapes=False),
    ):
        torch.compile(model, backend=backend)(*args, **kwargs)

    def survey(stopwatch: Stopwatch | None) -> list[Flow]:
        return [flow(name, "", steps, stopwatch, with_stages=False) for name, steps in graphs]

    return Report.of(getattr(model, "__name__", type(model).__name__), survey)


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
            yield Subject(compilation, functools.partial(random_inputs, graph, signature), line_of)
        elif (origin := describe(step)) in reasons:
            yield Fallback("PyTorch", source(origin, line_of(origin)), printable(reasons[origin]))
