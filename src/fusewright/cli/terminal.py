"""What the commands print. Users' text appears as it is written, never as markup or escapes."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from fusewright.cli.programs import file_of, is_python
from fusewright.errors import FusewrightError, InternalError
from fusewright.graph.printing import printable
from fusewright.system.files import real_path

EXPECTED_ERRORS = (FusewrightError, InternalError, OSError, MemoryError)


def say(line: str) -> None:
    print(printable(line), flush=True)


def complain(error: BaseException, path: Path | None = None) -> None:
    message = printable(str(error) or type(error).__name__)
    if path is not None and not message.startswith(printable(str(path))):
        message = f"{printable(str(path))}: {message}"
    print(f"error: {message}", file=sys.stderr)


@contextmanager
def program_errors(path: Path) -> Iterator[None]:
    """A Python program may raise anything. That is reported like other bad input, with its line."""
    try:
        yield
    except EXPECTED_ERRORS:
        raise
    except Exception as error:
        if not is_python(file_of(path)):
            raise
        file, frames = real_path(file_of(path)), traceback.extract_tb(error.__traceback__)
        places = [
            "",
            *(f"line {x.lineno}: " for x in frames if real_path(Path(x.filename)) == file),
        ]
        raise FusewrightError(f"{places[-1]}{type(error).__name__}: {error}") from error


@contextmanager
def failed_checks(path: Path) -> Iterator[None]:
    """A kernel raises NumPy's errors for bad data, such as an index out of range."""
    try:
        with program_errors(path):
            yield
    except (IndexError, ValueError, ZeroDivisionError) as error:
        raise FusewrightError(f"{type(error).__name__}: {error}") from error


def for_each(
    files: Sequence[Path], work: Callable[[Path], None], order: Iterable[Path] | None = None
) -> None:
    """Goes on past a file that fails, and then exits with status 1. `order` gives each in turn."""
    failures = 0
    with closing(_with_progress(order or files, len(files))) as paths:
        for path in paths:
            try:
                with program_errors(path):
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
