"""`fusewright cache`."""

from __future__ import annotations

from enum import StrEnum, auto
from typing import Annotated

from typer import Argument

from fusewright.cli.terminal import say
from fusewright.runtime import cache as store


class Action(StrEnum):
    info = auto()
    clear = auto()


def cache(action: Annotated[Action, Argument()] = Action.info) -> None:
    """Show the cache of compiled kernels, or empty it."""
    if action is Action.clear:
        store.clear()
    folder, entries, size, limit = store.info()
    say(f"{folder}: {entries} entries, {size / 2**20:.1f} of {limit >> 20} MiB")
