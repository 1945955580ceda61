"""Reports on whatever the user names."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fusewright.api.units import DescribedUnit, is_for_pytorch, name_of, read_unit, takes_arguments
from fusewright.compiler.unit import SampleSizes, Unit
from fusewright.explaining.outline import Outline, Subject
from fusewright.explaining.report import Report
from fusewright.runtime.system import require_running
from fusewright.targets.options import Attributes, read_options
from fusewright.targets.reproducer import reproducible
from fusewright.tuning.advice import look_up

_IN_STAGES = "The model runs as several native calls, since some sizes are known only as it runs."


def explain(subject: Any, /, *args: Any, **kwargs: Any) -> Report:
    """What the compiler makes of a file, or of one call of a function or a PyTorch model.

    `explain(description, attrs, target=...)` takes what `build` takes, or an ONNX file.
    `explain(function, *args)` runs the function once, on copies of its NumPy arguments.
    """
    return Report.of(*outline(subject, *args, **kwargs))


def outline(subject: Any, /, *args: Any, **kwargs: Any) -> tuple[str, list[Outline]]:
    """A title, and what the subject's front end compiles for it."""
    if not takes_arguments(subject):
        return _outline_unit(subject, *args, **kwargs)
    require_running()  # or the report would give other reasons why nothing was compiled
    if is_for_pytorch(subject, (args, kwargs)) and not _is_jitted(subject):
        from fusewright.frontends.torch.report import outline_model

        return name_of(subject), outline_model(subject, *args, **kwargs)
    from fusewright.frontends.numpy.explain import outline_call

    return name_of(subject), [outline_call(subject, args, kwargs)]


def _is_jitted(function: object) -> bool:
    from fusewright.frontends.numpy.jitted import Jitted

    return isinstance(function, Jitted)


def _outline_unit(
    subject: Any,
    attrs: Attributes = None,
    *,
    target: str | None = None,
    size: int | SampleSizes | None = None,
) -> tuple[str, list[Outline]]:
    options, chosen = read_options(attrs), target or "cpu"
    unit = read_unit(subject, target=chosen)
    sizes = size if isinstance(size, SampleSizes) else SampleSizes(size)

    def step_for(stage: Unit) -> Subject:
        compilation = stage.compilation(options, chosen)
        return Subject(compilation, lambda: [*stage.sample(0, sizes), *stage.weights])

    if not isinstance(unit, DescribedUnit):
        stages = unit.stages(lambda: unit.sample(0, sizes))
        note = _IN_STAGES if len(stages) > 1 else ""
        return unit.signature.name, [Outline("model", list(map(step_for, stages)), note)]
    step = step_for(unit)
    with reproducible(step.compilation):
        steered, tiling = look_up(unit.description.source, options).explain(step.compilation)
    more = {"tiling": tiling}
    step = replace(step, compilation=steered, shows_stages=True, more_stages=more, is_steered=True)
    return unit.signature.name, [Outline("description", [step])]
