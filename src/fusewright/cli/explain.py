"""`fusewright explain`."""

from __future__ import annotations

from pathlib import Path

import fusewright as fw
from fusewright.cli import options
from fusewright.cli.terminal import for_each, say


def explain(
    paths: options.Paths,
    target: options.Target = None,
    no_simplify: options.NoSimplify = False,
    no_fuse: options.NoFuse = False,
    no_schedule: options.NoSchedule = False,
) -> None:
    """Print each stage of a description's compilation."""
    files = options.description_files(paths)
    attrs = options.switches(no_simplify, no_fuse, no_schedule)

    def explain_one(path: Path) -> None:
        text = str(fw.explain(path, attrs, target=target))
        if len(files) > 1:
            say(f"==> {path} <==")
        for line in text.expandtabs().split("\n"):
            say(line)

    for_each(files, explain_one)
