"""`fusewright explain`."""

from __future__ import annotations

from pathlib import Path

import click

import fusewright as fw
from fusewright.cli import options
from fusewright.cli.programs import example_of, names_example, refuse_whole_program
from fusewright.cli.terminal import for_each, say
from fusewright.compiler.unit import SampleSizes
from fusewright.errors import FusewrightError
from fusewright.targets.options import Options


@click.command()
@options.files
@click.option(
    "--output", "-o", type=options.PATH, help="Write a page (.html), JSON (.json) or text."
)
@click.option("--json", is_flag=True, help="Print JSON, a line for each FILE.")
@click.option("--measure", is_flag=True, help="Time each kernel.")
@options.size
@options.compiling
def explain(
    files: list[Path],
    output: Path | None,
    json: bool,
    measure: bool,
    sizes: SampleSizes,
    target: str,
    attrs: Options,
) -> None:
    """Show the kernels that a program becomes, and why."""
    if output and (json or len(files) > 1):
        raise FusewrightError(
            "--output takes the report on one FILE, in the form that its name says"
        )
    if output:
        options.refuse_to_overwrite(output, files)

    def explain_one(path: Path) -> None:
        refuse_whole_program(path)
        if not names_example(path):
            report = fw.explain(path, attrs, target=target, size=sizes)
        elif (attrs, target) != (Options(), "cpu"):
            raise FusewrightError("--target, --attrs and the --no- switches are for files")
        else:
            example = example_of(path)
            report = fw.explain(example.subject, *example.calls[0])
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
