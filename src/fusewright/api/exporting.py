"""Exports any program as files, or as a kernel description."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusewright.api.export_files import Exported
from fusewright.api.units import name_of, read_unit, takes_arguments
from fusewright.compiler.exports import exported_files
from fusewright.compiler.tuned import with_tilings
from fusewright.compiler.unit import Unit
from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.frontends.description import DescriptionLike, load_description
from fusewright.llvm.processor import Processor
from fusewright.runtime.system import host_processor
from fusewright.targets.options import Attributes, Options, read_options
from fusewright.tuning.advice import Advice
from fusewright.tuning.tuner import advice_for

# The `process` and the `target_info` of a description.
_X86 = {"system": "linux", "arch": "x86_64", "feature": "avx", "cpu": "core-avx2"}
_ARM = {"system": "linux", "arch": "aarch64", "feature": "neon"}
_DESCRIBED_TARGETS: dict[str, tuple[str, Mapping[str, Any]]] = {
    "cpu": ("cpu", _ARM if platform.machine() == "aarch64" else _X86),
    "cuda": ("cuda", {"compute_capability": "8.0", "sm_count": 108}),
    "ascend": ("aicore", {}),
}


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
    function: Any,
    folder: str | os.PathLike[str],
    *examples: Sequence[Any] | Mapping[str, Any],
    name: str | None = None,
    sizes: Mapping[str, int] | None = None,
    attrs: Attributes = None,
    target: str | None = None,
) -> list[Path]:
    """Writes the same files, and one of weights, for a function or a model.

    It takes a NumPy function, a PyTorch module, function or ExportedProgram, or an ONNX file.
    Each example is a tuple of arguments. Dimensions that differ between them become run-time sizes.
    `sizes` fixes dimensions that an ONNX file names.
    """
    options, chosen = read_options(attrs), target or "cpu"
    unit = read_unit(function, examples, name, chosen, sizes)
    return export_unit(unit, options, chosen).write(folder)


def describe(
    function: Any, /, *args: Any, also: Sequence[Sequence[Any]] = (), target: str = "cpu"
) -> dict[str, Any]:
    """One call of a NumPy or PyTorch function as a kernel description, which `build` compiles.

    Its inputs are the arrays among the arguments. `also` holds the arguments of other calls, and
    dimensions that differ between calls become symbols.
    """
    from fusewright.frontends.description.writer import write_description

    if target not in _DESCRIBED_TARGETS:
        choices = ", ".join(_DESCRIBED_TARGETS)
        raise UnsupportedError(f"unknown target {target!r}: choose from {choices}")
    if not callable(function):
        raise ArgumentError(f"describe takes a function or a model, not {type(function).__name__}")
    process, info = _DESCRIBED_TARGETS[target]
    unit = read_unit(function, [args, *also] if args or takes_arguments(function) else also).whole()
    try:
        unit = unit.inlined()
        return write_description(unit.graph, unit.signature, process, dict(info))
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot describe {name_of(function)}: {error}") from None


def export_unit(
    unit: Unit,
    options: Options,
    target: str,
    advice: Advice | None = None,
    host: Processor | None = None,
) -> Exported:
    compilation = unit.compilation(options, target, replace(unit.platform, host=host))
    steered = advice.steer(compilation).compilation if advice else with_tilings(compilation)
    return Exported(unit.signature.name, exported_files(unit, steered))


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
    source: DescriptionLike, options: Options, target: str, advice: Advice, host: Processor
) -> Exported:
    return export_unit(read_unit(source, target=target), options, target, advice, host)
