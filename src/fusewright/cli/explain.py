"""`fusewright explain`."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fusewright as fw
from fusewright.cli import options
from fusewright.cli.terminal import for_each, say
from fusewright.errors import FusewrightError

_SUBJECTS = (
    "Descriptions, folders to search for them, or PROGRAM.py:NAME, where NAME is a tuple of a "
    "function or a model and its arguments."
)


def explain(
    paths: Annotated[list[Path], Argument(metavar="FILE", help=_SUBJECTS, readable=False)],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a page (.html), JSON (.json) or text.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print JSON, a line for each FILE.")] = False,
    measure: Annotated[bool, Option("--measure", help="Time each kernel.")] = False,
    target: options.Target = None,
    no_simplify: options.NoSimplify = False,
    no_fuse: options.NoFuse = False,
    no_schedule: options.NoSchedule = False,
) -> None:
    """Show the kernels that are made of a description, a function or a model."""
    files = options.description_files(paths)
    attrs = options.switches(no_simplify, no_fuse, no_schedule)
    if output and (json or len(files) > 1):
        raise FusewrightError(
            "--output takes the report on one FILE, in the form that its name says"
        )

    def explain_one(path: Path) -> None:
        program, _, name = str(path).rpartition(":")
        if not program.endswith(".py") or path.exists():
            report = fw.explain(path, attrs, target=target)
        elif attrs or target:
            raise FusewrightError("--target and the --no- switches are for descriptions")
        else:
            report = fw.explain(*_example(program, name))
        report = report.measured() if measure else report
        if output:
            report.save(output)
        elif json:
            say(report.json())
        else:
            if len(files) > 1:
                say(f"==> {path} <==")
            for line in report.expandtabs().split("\n"):
                say(line)

    for_each(files, explain_one)


def _example(program: str, name: str) -> tuple[Any, ...]:
    """Imports the program, with its folder on the path as if Python had run it."""
    path = Path(program).resolve(strict=True)
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location("fusewright_explained", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    example = getattr(module, name, None)
    if not isinstance(example, tuple) or not example or not callable(example[0]):
        raise FusewrightError(
            f"{name!r} must be a tuple of a function or a model and its arguments"
        )
    return example
