"""`fusewright ops`, and the option that adds operators to any command."""

from __future__ import annotations

import runpy
from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright.cli.terminal import say
from fusewright.frontends.description.table import OPERATORS


def load_operators(
    files: Annotated[
        list[Path] | None,
        Option(
            "--ops", exists=True, dir_okay=False, help="Run a Python file that registers operators."
        ),
    ] = None,
) -> None:
    for file in files or ():
        runpy.run_path(str(file))


def ops(
    markdown: Annotated[bool, Option("--markdown", help="Print a Markdown table.")] = False,
) -> None:
    """List the operators that a description can use."""
    rows = sorted(OPERATORS.values(), key=lambda row: row.name.lower())
    if markdown:
        say("| Operator | Operands | Meaning |")
        say("|---|---|---|")
    for row in rows:
        if markdown:
            say(f"| {row.name} | `{row.operands}` | {row.meaning} |")
        else:
            say(f"{row.name}({', '.join(row.operands.split())})".ljust(39) + f" {row.meaning}")
