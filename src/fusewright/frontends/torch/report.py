"""Says what becomes of a model: its graphs, their kernels, and what runs in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.compiler import compilation_of
from fusewright.compiler.pipeline import Compilation
from fusewright.frontends.torch.backend import Settings, compile_fx
from fusewright.frontends.torch.launch import described
from fusewright.frontends.torch.partition import Fallback, Partition
from fusewright.frontends.torch.region import Fragment
from fusewright.graph.printing import printable


@dataclass(frozen=True)
class GraphReport:
    """`name` is forward or backward. Each region is one native call."""

    name: str
    regions: list[Compilation]
    fallbacks: list[Fallback]

    def __str__(self) -> str:
        lines = [f"{self.name} graph"]
        for number, region in enumerate(self.regions):
            lines.append(f"  native call {number}")
            for k, step in enumerate(region.plan.program.steps):
                lines.append(f"    kernel {k}: {', '.join(step.origins) or 'copy'}")
        lines += [f"  in PyTorch: {x.operator}: {x.reason}" for x in self.fallbacks]
        return "\n".join(map(printable, lines))


@dataclass(frozen=True)
class Report:
    graphs: list[GraphReport]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for graph in self.graphs for fallback in graph.fallbacks]

    def __str__(self) -> str:
        return "\n".join(map(str, self.graphs))


def explain(
    model: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Compiles a module or a function, and calls it once with the arguments."""
    settings, graphs = Settings.read(options), []

    def observe(name: str, parts: Partition) -> None:
        regions = [
            compilation_of(step.device.type)(*described(step), settings.options)
            for step in parts.steps
            if isinstance(step, Fragment)
        ]
        graphs.append(GraphReport(name, regions, parts.fallbacks))

    backend = functools.partial(compile_fx, options=options, observe=observe)
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        torch.compile(model, backend=backend)(*args, **kwargs)
    return Report(graphs)
