"""Builds and explains kernel descriptions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusewright.compiler.pipeline import Compilation
from fusewright.compiler.targets import compilation_of, compile_cached
from fusewright.errors import ArgumentError
from fusewright.export.platform import Platform
from fusewright.frontends.description import (
    DescriptionLike,
    Source,
    load_description,
    read_description,
)
from fusewright.options import Attributes, Options, read_options
from fusewright.runtime.cuda.arrays import device_library


def build(
    description: DescriptionLike, attrs: Attributes = None, *, target: str | None = None
) -> Any:
    """Compiles a description: a dict, JSON text or a path.

    Call the result as `outputs = kernel(*inputs)`, or as `kernel(*inputs, out=outputs)`.
    Without a target, a CUDA description runs on the GPU when it is called with device arrays.
    """
    source, options, chosen = load_description(description), read_options(attrs), target or "cpu"
    kernel = _compiled(source, options, chosen)
    if target is None:
        kernel.redirect = _ToDevice(source, options)
    return kernel


def explain(
    description: DescriptionLike, attrs: Attributes = None, *, target: str | None = None
) -> str:
    """What each stage of the compiler makes of a description."""
    compilation = _start(load_description(description), read_options(attrs), target or "cpu")
    return "\n\n".join(f"== {name} ==\n{text}" for name, text in compilation.stages())


@dataclass
class _ToDevice:
    """Builds a description for CUDA as well, once device arrays appear."""

    source: Source
    options: Options
    kernel: Any = None

    def __call__(self, inputs: tuple[Any, ...], out: Any) -> Any:
        outputs = out if isinstance(out, tuple | list) else [out]
        if not any(map(device_library, inputs or outputs)):
            return None
        if self.kernel is None:
            if read_description(self.source).document.process != "cuda":
                raise ArgumentError(
                    f"{self.source.name} is not a CUDA description: "
                    "to run it on device arrays, build it with target='cuda'"
                )
            self.kernel = _compiled(self.source, self.options, "cuda")
        return self.kernel


def _compiled(source: Source, options: Options, target: str) -> Any:
    return compile_cached(source, target, options, lambda: _start(source, options, target))


def _start(source: Source, options: Options, target: str) -> Compilation:
    read = read_description(source)
    platform = Platform(enable_atomic_add=read.enable_atomic_add)
    return compilation_of(target)(read.graph, read.signature, options, platform)
