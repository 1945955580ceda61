import sys

import pytest

from fusewright.cli import main


@pytest.fixture
def fusewright(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fusewright", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
