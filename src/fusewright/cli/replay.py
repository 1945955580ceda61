"""`fusewright replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

from fusewright.cli.terminal import say
from fusewright.compiler.debugging import reproducer


def replay(
    path: Annotated[Path, Argument(metavar="FILE", help="A reproducer.", readable=False)],
) -> None:
    """Repeat the compilation that left a reproducer."""
    for line in reproducer.replay(path):
        say(line)
