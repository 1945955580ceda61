"""Reports on whatever the user names."""

from __future__ import annotations

from typing import Any

from fusewright.api.units import DescribedUnit, is_for_pytorch, is_python, read_unit
from fusewright.explaining.measure import Stopwatch
from fusewright.explaining.model import Flow
from fusewright.explaining.regions import Subject, flow
from fusewright.explaining.report import Report
from fusewright.targets.options import Attributes, read_options
from fusewright.targets.reproducer import reproducible
from fusewright.tuning.advice import look_up


def explain(subject: Any, /, *args: Any, **kwargs: Any) -> Report:
    """What the compiler makes of a file, or of one call of a function or a PyTorch model.

    `explain(description, attrs, target=...)` takes what `build` takes, or an ONNX file.
    `explain(function, *args)` runs the function once, on copies of its NumPy arguments.
    """
    if not is_python(subject) or not callable(subject):
        return _explain_unit(subject, *args, **kwargs)
    if is_for_pytorch(subject, (args, kwargs)) and not _is_jitted(subject):
        from fusewright.frontends.torch import explain as explain_model

        return explain_model(subject, *args, **kwargs)
    from fusewright.frontends.numpy.explain import explain_call

    return explain_call(subject, args, kwargs)


def _is_jitted(function: object) -> bool:
    from fusewright.frontends.numpy.jitted import Jitted

    return isinstance(function, Jitted)


def _explain_unit(subject: Any, attrs: Attributes = None, *, target: str | None = None) -> Report:
    options, chosen = read_options(attrs), target or "cpu"
    unit = read_unit(subject, target=chosen)
    assert isinstance(unit, DescribedUnit)
    unsteered = unit.compilation(options, chosen)
    with reproducible(unsteered):
        compilation, tiling = look_up(unit.description.source, options).explain(unsteered)
    steps = [Subject(compilation, lambda: [*unit.sample(), *unit.weights])]

    def survey(stopwatch: Stopwatch | None) -> list[Flow]:
        whole = flow("description", "", steps, stopwatch)
        whole.regions[0].stages["tiling"] = tiling
        return [whole]

    return Report.of(unit.signature.name, survey)
