"""Each command on a function of a Python program."""

import json
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw

NUMPY = """
import numpy as np
def layer(x, scale):
    return np.tanh(x * scale) - x.mean(0)
calls = [(layer, np.linspace(0, 1, 8 * n).reshape(n, 8), 0.5) for n in (3, 5)]
"""
TORCH = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).double()
calls = [(model, torch.linspace(0, 1, 8 * n).double().reshape(n, 8)) for n in (3, 5)]
"""


@pytest.mark.parametrize(("library", "text"), [("NumPy", NUMPY), ("PyTorch", TORCH)])
def test_every_command_takes_a_python_program(fusewright, library, text):
    pytest.importorskip("torch" if library == "PyTorch" else "numpy")
    Path("program.py").write_text(text)
    np.save("x.npy", np.ones((11, 8)))
    assert fusewright("run", "program.py:calls", "-i", "x.npy", "-o", "results")[0] == 0
    assert [x.shape for x in np.load("results/calls.npz").values()] == [(11, 8)]
    assert f"ok: differs from {library} by" in fusewright("check", "program.py:calls")[1]
    assert " a call " in fusewright("bench", "program.py:calls", "--seconds", 0)[1]
    assert fusewright("build", "program.py:calls", "-o", "out")[0] == 0
    assert json.loads(Path("out/calls.json").read_text())["outputs"][0]["shape"] == ["s0", 8]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_function_that_compiles_only_in_part_runs_but_is_not_built(fusewright, library):
    pytest.importorskip(library)
    Path("program.py").write_text(
        f"import {library} as xp\n"
        "case = lambda x: xp.linalg.inv(xp.exp(x / 3) * 2) + 1, xp.eye(3, dtype=xp.int32)\n",
    )
    assert "arr_0 float" in fusewright("run", "program.py:case")[1]
    assert "ok: differs from" in fusewright("check", "program.py:case")[1]
    assert " a call " in fusewright("bench", "program.py:case", "--seconds", 0)[1]
    status, _, errors = fusewright("build", "program.py:case")
    assert status == 1 and "does not compile as a whole" in errors and "inv" in errors


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("program.py", "program.py:NAME"),
        ("program.py:layer", "must be a tuple"),
        ("program.py:missing", "must be a tuple"),
        ("other.py:calls", "no file other.py"),
    ],
)
def test_a_name_that_is_no_example(fusewright, argument, cause):
    Path("program.py").write_text(NUMPY)
    status, _, errors = fusewright("run", argument)
    assert status == 1 and cause in errors


@pytest.mark.parametrize("command", ["run", "check", "bench", "explain", "build", "tune"])
def test_an_error_in_a_program_names_its_line_and_stops_no_other(fusewright, command):
    Path("a.py").write_text("import os\nimport not_installed\n")
    Path("b.py").write_text("import numpy as np\ncase = lambda x: x[99], np.ones(3)\n")
    status, _, errors = fusewright(command, "a.py:case", "b.py:case", "b.py")
    assert status == 1 and "3 of 3 files failed" in errors and "b.py:NAME" in errors
    assert "a.py:case: line 2: ModuleNotFoundError" in errors
    assert "b.py:case: line 2: IndexError" in errors or command == "build"


@pytest.mark.parametrize("command", ["run", "check", "bench"])
def test_a_failed_check_is_one_line(fusewright, command):
    x = np.ones(5)
    Path("d.json").write_text(json.dumps(fw.describe(lambda x, i: x[i], x, np.array([1, 2]))))
    np.savez("bad.npz", x, np.array([1, 7]))
    status, _, errors = fusewright(command, "d.json", "-i", "bad.npz")
    assert status == 1 and errors.startswith("error: d.json: IndexError")


def test_an_error_in_a_file_of_operators_names_its_line(fusewright):
    Path("MINE.PY").write_text("\n1 / 0\n")
    for arguments in (("--ops", "MINE.PY", "ops"), ("run", "MINE.PY:case")):
        status, _, errors = fusewright(*arguments)
        assert status == 1 and "line 2: ZeroDivisionError" in errors
