"""`fusewright explain`."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

import click

import fusewright as fw
from fusewright.cli import options
from fusewright.cli.terminal import for_each, say
from fusewright.errors import FusewrightError
from fusewright.targets.options import Options


@click.command()
@options.files
@click.option(
    "--output", "-o", type=options.PATH, help="Write a page (.html), JSON (.json) or text."
)
@click.option("--json", is_flag=True, help="Print JSON, a line for each FILE.")
@click.option("--measure", is_flag=True, help="Time each kernel.")
@options.compiling
def explain(
    files: list[Path], output: Path | None, json: bool, measure: bool, target: str, attrs: Options
) -> None:
    """Show the kernels of a description, a function or a model.

    A FILE may also be PROGRAM.py:NAME, where NAME is a tuple of a function or a model and its
    arguments.
    """
    if output and (json or len(files) > 1):
        raise FusewrightError(
            "--output takes the report on one FILE, in the form that its name says"
        )

    def explain_one(path: Path) -> None:
        program, _, name = str(path).rpartition(":")
        if not program.endswith(".py") or path.exists():
            report = fw.explain(path, attrs, target=target)
        elif (attrs, target) != (Options(), "cpu"):
            raise FusewrightError("--target, --attrs and the --no- switches are for descriptions")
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
    if not Path(program).is_file():
        raise FusewrightError(f"there is no file {program}")
    path = Path(program).resolve()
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
