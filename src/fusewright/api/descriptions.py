"""Builds kernel descriptions, and lists their tilings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fusewright.compiler.targets import compilation_of, compile_cached, graph_key
from fusewright.errors import ArgumentError
from fusewright.frontends.description import (
    Description,
    DescriptionLike,
    Source,
    load_description,
    read_description,
    read_document,
    with_operators,
)
from fusewright.targets.cuda.runtime.arrays import is_on_device
from fusewright.targets.options import Attributes, Options, read_options
from fusewright.targets.pipeline import Compilation
from fusewright.targets.reproducer import reproducible
from fusewright.tuning.space import listed_space
from fusewright.tuning.tuner import advice_for


def build(
    description: DescriptionLike, attrs: Attributes = None, *, target: str | None = None
) -> Any:
    """Compiles a description: a dict, JSON text or a path.

    Call the result as `outputs = kernel(*inputs)`, or as `kernel(*inputs, out=outputs)`.
    Without a target, a CUDA description runs on the GPU when it is called with device arrays.
    """
    return _build(with_operators(load_description(description)), read_options(attrs), target)


def _build(source: Source, options: Options, target: str | None) -> Any:
    kernel = _compiled(source, options, target or "cpu")
    # Unpickling never tunes: a Dask worker would fall silent meanwhile.
    kernel.origin = _build, (source, replace(options, online_tuning=None), target)
    if target is None:
        kernel.redirect = _ToDevice(source, options)
    return kernel


def get_tiling_space(
    description: DescriptionLike,
    level: int = 1,
    attrs: Attributes = None,
    *,
    target: str | None = None,
) -> dict[str, list[list[int]]]:
    """The tilings that the `dim` attribute may ask for, as lists with a row for each axis.

    `index` is the band and the axis. `c1_range` and `c0_range` bound the outer and the inner tile,
    which are multiples of `c1_mod` and `c0_mod`. Level 2 adds `tuning_space`: candidates, each with
    an outer tile for every axis.
    """
    options = replace(read_options(attrs), dim=None)
    compilation = _start(load_description(description), options, target or "cpu")
    with reproducible(compilation):
        bands = compilation.bands()
    return listed_space(bands, level)


@dataclass
class _ToDevice:
    """Builds a description for CUDA as well, once device arrays appear."""

    source: Source
    options: Options
    kernel: Any = None

    def __call__(self, inputs: tuple[Any, ...], out: Any) -> Any:
        outputs = out if isinstance(out, tuple | list) else [out]
        if not any(map(is_on_device, inputs or outputs)):
            return None
        if self.kernel is None:
            if read_document(self.source).process != "cuda":
                raise ArgumentError(
                    f"{self.source.name} is not a CUDA description: "
                    "to run it on device arrays, build it with target='cuda'"
                )
            self.kernel = _compiled(self.source, self.options, "cuda")
        return self.kernel


def _compiled(source: Source, options: Options, target: str) -> Any:
    advice = advice_for(source, options, runs_on_this_cpu=target == "cpu")

    def start(read: Description) -> Compilation:
        return advice.steer(_compilation(read, options, target)).compilation

    def start_built_in() -> Compilation:
        read = read_description(source, target)
        if not read.is_built_in:
            raise _NamesRegistered(read)
        return start(read)

    # Built-in operators cannot be replaced, so the text is key enough for what has no others.
    try:
        return compile_cached((source, advice.record), target, options, start_built_in)
    except _NamesRegistered as found:
        read = found.description
    meaning = source, advice.record, graph_key(read.graph, read.signature)
    return compile_cached(meaning, target, options, lambda: start(read))


@dataclass
class _NamesRegistered(Exception):
    """What the description means depends on the operators that are registered now."""

    description: Description


def _start(source: Source, options: Options, target: str) -> Compilation:
    return _compilation(read_description(source, target), options, target)


def _compilation(read: Description, options: Options, target: str) -> Compilation:
    return compilation_of(target)(read.graph, read.signature, options)
