"""What the commands print. Users' text appears as it is written, never as markup or escapes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path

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
    failures = 0
    with closing(_with_progress(order or files, len(files))) as paths:
        for path in paths:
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
        sys.exit(1)


def _with_progress(paths: Iterable[Path], count: int) -> Generator[Path]:
    if count < 2 or not sys.stderr.isatty():
        yield from paths
        return
    # Rich takes as long to import as a kernel does to compile.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # its thread would disturb timings
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        yield from progress.track(paths, count)
