"""Small ordinary programs behave the same with `fw.jit` as without it.

Each program in `ordinary/` runs twice. It shows values with `see`, and makes calls that may fail
with `attempt`. All that it shows or prints must agree.
"""

import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw

PROGRAMS = {
    name: source
    for file in sorted(Path(__file__).with_name("ordinary").glob("*.txt"))
    for name, source in re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", file.read_text(), re.M | re.S)
}


def observed(file, jit, monkeypatch, capsys):
    seen = []

    def see(*values):
        with np.printoptions(precision=9):
            seen.append(re.sub(r"(\.\d{9})\d+", r"\1", repr(values)))

    def attempt(function, *args, **kwargs):
        try:
            see(function(*args, **kwargs))
        except Exception as error:
            see(type(error), str(error))

    module = types.ModuleType("program")
    monkeypatch.setitem(sys.modules, "program", module)
    vars(module).update(np=np, x=np.arange(1.0, 7.0), jit=jit, see=see, attempt=attempt)
    exec(compile(file.read_text(), file, "exec"), vars(module))
    assert seen
    return seen, capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, tmp_path, monkeypatch, capsys):
    (file := tmp_path / "program.py").write_text(PROGRAMS[name])
    monkeypatch.chdir(tmp_path)
    expected = observed(file, lambda function: function, monkeypatch, capsys)
    assert observed(file, fw.jit, monkeypatch, capsys) == expected
