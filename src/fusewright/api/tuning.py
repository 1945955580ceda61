"""Tunes whatever the user names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from fusewright.api.explaining import outline
from fusewright.api.units import is_onnx, takes_arguments
from fusewright.compiler import repository
from fusewright.errors import ArgumentError
from fusewright.explaining.outline import Outline, Subject
from fusewright.frontends.description import load_description
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Attributes, Options, read_options
from fusewright.tuning.kernels import tune_kernels
from fusewright.tuning.tuner import DEFAULT_SECONDS, Tuned, Tuning, check_settings


def tune(
    description: Any,
    *args: Any,
    attrs: Attributes = None,
    seconds: float = DEFAULT_SECONDS,
    force: bool = False,
    size: int | None = None,
    progress: Callable[[str], object] = lambda _: None,
    **kwargs: Any,
) -> Any:
    """Times tilings for about `seconds` a kernel, and keeps the fastest for later compilations.

    `tune(description, attrs)` gives a `Tuned`. `tune("model.onnx")` and `tune(function, *args)`,
    for NumPy or PyTorch, give a dict with one for each distinct kernel.

    What is already tuned is skipped, unless `force`d. A file's dynamic dimensions are tuned at
    `size`. `progress`, such as `print`, gets a line for each improvement. A description can also
    be tuned with `target="cuda"`.
    """
    target = "cpu" if takes_arguments(description) else kwargs.pop("target", "cpu")
    options = (
        read_options(attrs) if takes_arguments(description) else _options(attrs, *args, **kwargs)
    )
    if not callable(description) and not is_onnx(description):
        tuning = Tuning.of(load_description(description), options, seconds, force, size, target)
        return tuning.keep(tuning.measure(progress))
    check_settings(options, seconds)
    require_cpu(target)
    if takes_arguments(description):
        _, outlines = outline(description, *args, **kwargs)
    else:
        _, outlines = outline(description, options, size=size)
    return dict(tune_outlines(outlines, options, seconds, force, progress))


def require_cpu(target: str) -> None:
    if target != "cpu":
        raise ArgumentError(f"functions and models are tuned for cpu only, not {target!r:.40}")


def tune_outlines(
    outlines: list[Outline],
    options: Options,
    seconds: float,
    force: bool,
    progress: Callable[[str], object],
) -> Iterator[tuple[str, Tuned]]:
    """Only kernels for the CPU are tuned."""
    path = repository.path_to_write(options)
    calls = [step for graph in outlines for step in graph.steps if isinstance(step, Subject)]
    for number, call in enumerate(calls):
        if isinstance(compilation := call.compilation, CpuCompilation):
            compilation.machine(compilation.options)  # refuses code that cannot run here
            place = f"native call {number}, " if len(calls) > 1 else ""
            tuned = tune_kernels(compilation, call.inputs(), path, seconds, force, progress)
            yield from ((place + name, result) for name, result in tuned)


def _options(named: Attributes, attrs: Attributes = None, /) -> Options:
    return read_options(named if attrs is None else attrs)
