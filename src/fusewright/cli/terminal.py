"""What the commands print. Users' text appears as it is written, never as markup or escapes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from fusewright.errors import FusewrightError, InternalError
from fusewright.graph.printing import printable

EXPECTED_ERRORS = (FusewrightError, InternalError, OSError, MemoryError)


def say(line: str) -> None:
    print(printable(line), flush=True)


def complain(error: BaseException, path: Path | None = None) -> None:
    message = printable(str(error) or type(error).__name__)
    if path is not None and not message.startswith(printable(str(path))):
        message = f"{printable(str(path))}: {message}"
    print(f"error: {message}", file=sys.stderr)


def for_each(
    files: Sequence[Path], work: Callable[[Path], None], order: Iterable[Path] | None = None
) -> None:
    """Goes on past a file that fails, and then exits with status 1. `order` gives each in turn."""
    console, failures = Console(stderr=True), 0
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        auto_refresh=False,  # its thread would disturb timings
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=len(files) < 2 or not console.is_terminal,
    )
    with progress:
        for path in progress.track(order or files, len(files)):
            try:
                work(path)
            except BrokenPipeError:
                raise
            except EXPECTED_ERRORS as error:
                complain(error, path)
                failures += 1
    if failures:
        if len(files) > 1:
            print(f"{failures} of {len(files)} files failed", file=sys.stderr)
        raise typer.Exit(1)
