"""Each command on a function of a Python program."""

import json
from pathlib import Path

import numpy as np
import pytest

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
