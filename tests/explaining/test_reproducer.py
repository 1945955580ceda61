import base64
import json
import os
import pickle
import re
import runpy
import shlex
import tempfile
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.compiler import compile_graph
from fusewright.errors import InternalError
from fusewright.targets.cpu import compilation as cpu
from fusewright.targets.options import Options
from fusewright.targets.reproducer import replay
from tests.support.random_graphs import random_case


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    """Breaks code generation until it is undone. Reproducers go to the test's folder."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "fusewright.targets.cpu.codegen.phases.PhaseEmitter.program", lambda *_: {}["lost"]
        )
        yield patch


def command_of(action):
    with pytest.raises(InternalError, match="KeyError: 'lost'; to reproduce: ") as caught:
        action()
    return shlex.split(str(caught.value).split("to reproduce: ")[1])


def reproducer_of(action):
    *command, path = command_of(action)
    assert command == ["fusewright", "replay"]
    return Path(path)


@pytest.mark.parametrize("entry", [fw.build, fw.explain, lambda d: fw.export_description(d, "out")])
def test_an_internal_error_is_replayed(fusewright, faulty, centred, entry):
    path = reproducer_of(lambda: entry(centred()))
    assert [*path.parent.glob("*.json")] == [path]
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(KeyError, match="lost"):
        fusewright("replay", path)
    faulty.undo()
    status, output, _ = fusewright("replay", path)
    assert (status, output.splitlines()[-1]) == (0, "the error did not come back")


@pytest.mark.parametrize("freeze", [False, True])
def test_it_holds_no_array_data(faulty, freeze):
    x, w = np.full((5, 7), 1234.5678), np.full((7, 3), 8765.4321)
    path = reproducer_of(lambda: fw.jit(lambda x: np.tanh(x @ w), freeze=freeze, strict=True)(x))
    content = path.read_bytes() + base64.b64decode(json.loads(path.read_text())["compilation"])
    for value in x[0, 0], w[0, 0]:
        for form in value.tobytes(), value.tobytes()[::-1], str(value).encode():
            assert form not in content
    faulty.undo()
    assert "assembly: ok" in replay(path)


def test_any_graph_comes_back(faulty):
    def deep(x):
        for _ in range(700):
            x = np.abs(x - 1)
        return x

    cases = [random_case(seed, largest=200, symbolic=seed % 2 == 0) for seed in range(12)]
    paths = [
        reproducer_of(lambda c=case: compile_graph(c.graph, c.signature, Options()))
        for case in cases
    ]
    for path in [*paths, reproducer_of(lambda: fw.jit(deep, strict=True)(np.ones(1 << 16)))]:
        with pytest.raises(KeyError, match="lost"):
            list(replay(path))


def test_a_fault_in_reading_leaves_the_description(fusewright, faulty, centred):
    faulty.setattr("fusewright.frontends.description.reader._port", lambda *_: {}["lost"])
    program, *arguments = command_of(lambda: fw.build(centred()))
    status, _, errors = fusewright(*arguments)
    assert (program, status, "KeyError: 'lost'" in errors) == ("fusewright", 1, True)
    faulty.undo()
    assert fusewright(*arguments)[0] == 0


def test_a_fault_in_tracing_leaves_a_program_without_array_data(faulty):
    weights, squash = np.full((3, 2), 8765.4321), lambda y: np.tanh(y)

    @fw.jit
    def layer(x, *, scales):
        return squash(x @ weights) * scales[0] + scales[1]

    faulty.setattr("fusewright.frontends.numpy.dispatch.read_call", lambda *_: {}["lost"])
    x = np.full((5, 3), 1234.5678, order="F")
    with pytest.warns(UserWarning, match="KeyError: 'lost'; to reproduce: ") as caught:
        assert np.isinf(layer(x, scales=(np.float32(2), np.inf))).all()
    program, path = shlex.split(re.findall("to reproduce: (.*)", str(caught[0].message))[0])
    assert program == "python" and not re.search(r"8765\.|1234\.", Path(path).read_text())
    with pytest.warns(UserWarning, match="KeyError: 'lost'"):
        runpy.run_path(path)
    faulty.undo()
    runpy.run_path(path)


def test_a_users_error_leaves_nothing(faulty, centred, tmp_path):
    with pytest.raises(fw.FusewrightError):
        fw.build(centred(), {"dim": "9 9 9 9"})
    assert not [*tmp_path.glob("*.json")]


def test_the_error_shows_although_no_file_can_be_written(faulty, centred, tmp_path):
    faulty.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(InternalError, match="'lost'; no reproducer was written"):
        fw.build(centred())


@pytest.mark.parametrize("content", [os.getcwd, cpu.emit_program, Path("x"), (1, 2)])
def test_a_file_can_name_only_the_compilers_classes(fusewright, faulty, centred, content):
    path = reproducer_of(lambda: fw.build(centred()))
    fields = json.loads(path.read_text())
    fields["compilation"] = base64.b64encode(pickle.dumps(content)).decode()
    path.write_text(json.dumps(fields))
    status, _, errors = fusewright("replay", path)
    assert (status, "is no reproducer" in errors) == (1, True)
