"""Random programs, flat and nested, with some inputs as weights, through each tool."""

import json
import platform
import subprocess
from dataclasses import replace

import pytest

from fusewright.api.exporting import export_unit
from fusewright.compiler.unit import Unit
from fusewright.explaining.outline import Outline, Subject
from fusewright.explaining.report import Report
from fusewright.reference.interpreter import interpret
from fusewright.targets.options import Options
from fusewright.tuning.kernels import tune_kernels
from fusewright.verify import Reference
from tests.support.random_graphs import random_case, signature_of
from tests.support.random_nests import random_nest
from tests.support.systems import on_linux
from tests.targets.cpu.export.calling import called_from_c


def random_unit(seed):
    """All inputs that can be weights are, but for the first."""
    case = (random_nest if seed % 2 else random_case)(seed, symbolic=seed % 3 == 0)
    values, written = (
        dict(zip(case.graph.inputs, case.inputs, strict=True)),
        dict(case.graph.updates),
    )
    weights = [x for x in case.graph.inputs[1:] if isinstance(x.size, int) and x not in written]
    given = [x for x in case.graph.inputs if x not in weights]
    graph = replace(case.graph, inputs=(*given, *weights))
    arrays = (tuple(values[x] for x in nodes) for nodes in (weights, given))
    return Unit(graph, signature_of(graph), *arrays)


def check_export(seed, folder):
    unit = random_unit(seed)
    processor = "neon" if seed % 5 == 4 and platform.machine() == "x86_64" else "host"
    library = called_from_c(export_unit(unit, Options(processor=processor), "cpu").files, folder)

    def kernel(*inputs, out):
        library(*inputs[: unit.frozen.start], out=out)

    inputs = [*unit.example, *unit.weights]
    reference = Reference(unit.graph, unit.signature, inputs)
    if any(failed := interpret(unit.graph, inputs, unit.signature.sizes(inputs)).checks):
        with pytest.raises(subprocess.CalledProcessError) as stop:
            reference.mismatch(kernel)
        assert failed[stop.value.returncode - 1]
    else:
        assert reference.mismatch(kernel) is None


def check_report(seed):
    unit = random_unit(seed)
    subject = Subject(unit.compilation(Options()), lambda: [*unit.sample(), *unit.weights])
    report = Report.of("random", [Outline("random", [subject])]).measured(0)
    kernels = [x for kernel in report.kernels for x in (kernel, *kernel.inner)]
    names = {kernel.name for kernel in kernels}
    assert report.html().count('<g class="kernel') == len(kernels) == len(names)
    assert {end for x in kernels for y in x.not_fused for end in (y.reader, y.writer)} <= names
    assert json.loads(report.json())["title"] == "random"


def check_tuning(seed, path):
    unit, lines = random_unit(seed), []
    inputs = [*unit.sample(), *unit.weights]
    list(tune_kernels(unit.compilation(Options()), inputs, path, 0.03, True, lines.append))
    assert not [line for line in lines if "differs" in line]


@on_linux
@pytest.mark.parametrize("seed", range(20))
def test_an_export_agrees_with_the_interpreter(seed, tmp_path):
    check_export(seed, tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_a_report_is_consistent(seed):
    check_report(seed)


@pytest.mark.parametrize("seed", range(6))
def test_no_tiling_changes_a_result(seed, tmp_path):
    check_tuning(seed, tmp_path / "tilings.json")
