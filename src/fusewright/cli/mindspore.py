"""`fusewright mindspore`."""

from __future__ import annotations

import os
import signal
from pathlib import Path

import click

from fusewright.errors import FusewrightError
from fusewright.mindspore.environment import variables
from fusewright.system.host import require_linux


# What follows the program's name is the program's, even without a `--`.
@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- PROGRAM [ARGUMENT]...")
@click.pass_obj
def mindspore(operator_files: tuple[Path, ...], /, command: tuple[str, ...]) -> None:
    """Run a MindSpore program with fusewright as its compiler."""
    require_linux("fusing for MindSpore")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables(operator_files))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise FusewrightError(f"cannot run {command[0]!r}: {cause}") from None
