"""`fusewright cache`."""

from __future__ import annotations

import click

from fusewright.cli.terminal import say
from fusewright.runtime import cache as store


@click.command()
@click.argument("action", type=click.Choice(["info", "clear"]), default="info")
def cache(action: str) -> None:
    """Show the cache of compiled kernels, or empty it."""
    if action == "clear":
        store.clear()
    folder, entries, size, limit = store.info()
    say(f"{folder}: {entries} entries, {size / 2**20:.1f} of {limit >> 20} MiB")
