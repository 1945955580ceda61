"""Builds and explains kernel descriptions."""

from __future__ import annotations

from typing import Any

from fusewright.compiler.pipeline import Compilation
from fusewright.compiler.targets import compilation_of, compile_cached
from fusewright.frontends.description import (
    DescriptionLike,
    Source,
    load_description,
    read_description,
)
from fusewright.options import Attributes, Options, read_options


def build(
    description: DescriptionLike, attrs: Attributes = None, *, target: str | None = None
) -> Any:
    """Compiles a description: a dict, JSON text or a path.

    Call the result as `outputs = kernel(*inputs)`, or as `kernel(*inputs, out=outputs)`.
    """
    source, options, chosen = load_description(description), read_options(attrs), target or "cpu"
    return compile_cached(source, chosen, options, lambda: _start(source, options, chosen))


def explain(
    description: DescriptionLike, attrs: Attributes = None, *, target: str | None = None
) -> str:
    """What each stage of the compiler makes of a description."""
    compilation = _start(load_description(description), read_options(attrs), target or "cpu")
    return "\n\n".join(f"== {name} ==\n{text}" for name, text in compilation.stages())


def _start(source: Source, options: Options, target: str) -> Compilation:
    read = read_description(source)
    return compilation_of(target)(read.graph, read.signature, options)
