"""Exports descriptions and jitted functions as files."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fusewright.api.export_files import Exported
from fusewright.compiler.debugging.switches import exported_files
from fusewright.compiler.targets import compilation_of
from fusewright.errors import UnsupportedError
from fusewright.frontends.description import (
    Description,
    DescriptionLike,
    Source,
    load_description,
    read_description,
)
from fusewright.llvm.processor import Processor
from fusewright.runtime.system import host_processor
from fusewright.targets.options import Attributes, Options, read_options
from fusewright.targets.platform import Platform
from fusewright.tuning.advice import Advice
from fusewright.tuning.tuner import advice_for


def export_description(
    description: DescriptionLike,
    folder: str | os.PathLike[str],
    attrs: Attributes = None,
    *,
    target: str | None = None,
) -> list[Path]:
    """Writes a kernel's code and JSON, and for a CPU its C header. Returns their paths."""
    return exported(description, attrs, target or "cpu").write(folder)


def export_function(
    function: Callable[..., Any],
    folder: str | os.PathLike[str],
    *examples: Sequence[Any],
    name: str | None = None,
    attrs: Attributes = None,
    target: str | None = None,
) -> list[Path]:
    """Writes the same files for a NumPy function, jitted or not.

    Each example is a tuple of arguments. Dimensions that differ between them become run-time sizes.
    """
    from fusewright.frontends.numpy.whole import trace_whole

    name = name or getattr(function, "__name__", "kernel").strip("<>")
    try:
        graph, signature = trace_whole(function, examples, name)
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot export {name}: {error}") from None
    compilation = compilation_of(target or "cpu")(graph, signature, read_options(attrs))
    return Exported(name, exported_files(compilation)).write(folder)


def exported(description: DescriptionLike, attrs: Attributes, target: str) -> Exported:
    return export_task(description, attrs, target)()


def export_task(
    description: DescriptionLike, attrs: Attributes, target: str
) -> Callable[[], Exported]:
    """It pickles, and gives the same files on any machine as it would on this one."""
    source, options = load_description(description), read_options(attrs)
    advice = advice_for(source, options, (target, options.processor) == ("cpu", "host"))
    return functools.partial(_export, source, options, target, advice, host_processor())


def _export(
    source: Source, options: Options, target: str, advice: Advice, host: Processor
) -> Exported:
    description = read_description(source, target)
    graph, signature = description.graph, description.signature
    platform = _platform(description, host)
    compilation = compilation_of(target)(graph, signature, options, platform)
    return Exported(signature.name, exported_files(advice.steer(compilation).compilation))


def _platform(description: Description, host: Processor) -> Platform:
    document, is_zeroed = description.document, description.enable_atomic_add
    stated = asdict(document.target_info) if document.target_info else {}
    stated["compute_capability"] = stated.get("compute_capability") or document.compute_capability
    return Platform(**stated, process=document.process, enable_atomic_add=is_zeroed, host=host)
