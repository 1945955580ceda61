"""`fusewright replay`."""

from __future__ import annotations

from pathlib import Path

import click

from fusewright.cli import options
from fusewright.cli.terminal import say
from fusewright.targets import reproducer


@click.command()
@click.argument("file", type=options.PATH)
def replay(file: Path) -> None:
    """Repeat the compilation that left a reproducer."""
    for line in reproducer.replay(file):
        say(line)
