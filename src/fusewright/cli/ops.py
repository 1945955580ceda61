"""`fusewright ops`."""

from __future__ import annotations

import click

from fusewright.cli.terminal import say
from fusewright.frontends.description.table import OPERATORS


@click.command()
@click.option("--markdown", is_flag=True, help="Print a Markdown table.")
def ops(markdown: bool) -> None:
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
