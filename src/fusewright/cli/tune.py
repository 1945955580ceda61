"""`fusewright tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import fusewright as fw
from fusewright.cli import options
from fusewright.cli.terminal import for_each, say
from fusewright.timing import format_seconds
from fusewright.tuning.tuner import DEFAULT_SECONDS

Seconds = Annotated[float, Option(min=0, help="To search for, on each kernel.")]
Repository = Annotated[
    Path | None,
    Option(help="The folder of repo_op_tiling.json.  [default: the one that builds read]"),
]
Force = Annotated[bool, Option("--force", help="Tune again what is already tuned.")]
Size = Annotated[int | None, Option(min=1, max=2**31, help="To tune dynamic dimensions at.")]


def tune(
    paths: options.Paths,
    seconds: Seconds = DEFAULT_SECONDS,
    repository: Repository = None,
    force: Force = False,
    size: Size = None,
) -> None:
    """Time tilings on this machine, and keep the fastest for later builds."""

    def tune_one(path: Path) -> None:
        tuned = fw.tune(
            path,
            {"repository_path": repository},
            seconds=seconds,
            force=force,
            size=size,
            progress=lambda line: say(f"{path}: {line}"),
        )
        gain = tuned.default_seconds / tuned.seconds
        tiling = f"dim {tuned.dim!r}, {gain:.2f} times as fast" if tuned.dim else "the default"
        how = "already tuned" if tuned.candidates is None else f"{tuned.candidates} candidates"
        say(f"{path}: {how}: {format_seconds(tuned.seconds)} with {tiling}, in {tuned.repository}")

    for_each(options.description_files(paths), tune_one)
