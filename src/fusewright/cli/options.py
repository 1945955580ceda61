"""The arguments that several commands take."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusewright.errors import FusewrightError
from fusewright.tuning import repository

_SUFFIXES = (".info", ".json")

Paths = Annotated[
    list[Path],
    Argument(metavar="FILE", help="Descriptions, or folders to search for them.", readable=False),
]
Target = Annotated[str | None, Option(help="What to compile for.  [default: cpu]")]
NoSimplify = Annotated[bool, Option("--no-simplify", help="Leave the graph as it is written.")]
NoFuse = Annotated[bool, Option("--no-fuse", help="Give each operator its own kernel.")]
NoSchedule = Annotated[bool, Option("--no-schedule", help="Use plain loops.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers do the work.")
]
Seed = Annotated[int, Option(min=0, help="Of the random inputs.")]
Size = Annotated[int, Option(min=0, max=2**31, help="Of random inputs' dynamic dimensions.")]


def switches(no_simplify: bool, no_fuse: bool, no_schedule: bool) -> dict[str, bool]:
    """The build attributes that turn stages off."""
    stages = {"simplify": no_simplify, "fuse": no_fuse, "schedule": no_schedule}
    return {stage: False for stage, is_off in stages.items() if is_off}


def description_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        if path.is_dir():
            named = (file for file in path.rglob("*") if file.suffix in _SUFFIXES)
            found = [file for file in named if file.is_file() and file.name != repository.FILE_NAME]
            if not found:
                raise FusewrightError(f"{path}: holds no {' or '.join(_SUFFIXES)} file")
            files += sorted(found)
        else:
            files.append(path)
    return list(dict.fromkeys(files))
