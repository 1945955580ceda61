"""`fusewright mindspore`."""

from __future__ import annotations

import os
import signal
from typing import Annotated

from typer import Argument

from fusewright.errors import FusewrightError
from fusewright.mindspore.environment import variables

# What follows the program's name is the program's, even without a `--`.
SETTINGS = {"allow_interspersed_args": False}


def mindspore(command: Annotated[list[str], Argument(metavar="-- PROGRAM [ARGUMENT]...")]) -> None:
    """Run a MindSpore program with fusion on and fusewright as its kernel compiler."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise FusewrightError(f"cannot run {command[0]!r}: {cause}") from None
