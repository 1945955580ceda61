"""The `fusewright` command."""

from __future__ import annotations

import sys

import typer

from fusewright.cli import build, cache, explain, measure, mindspore, ops, replay, run, tune
from fusewright.cli.terminal import EXPECTED_ERRORS, complain

app = typer.Typer(
    help="Compiles, runs, checks and times fused-kernel descriptions.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (run.run, measure.check, measure.bench, explain.explain, ops.ops, cache.cache):
    app.command()(command)
app.callback()(ops.load_operators)
app.command()(build.build)
app.command()(tune.tune)
app.command()(replay.replay)
app.command(context_settings=mindspore.SETTINGS)(mindspore.mindspore)


def main() -> None:
    try:
        app(prog_name="fusewright")
    except EXPECTED_ERRORS as error:
        complain(error)
        sys.exit(1)
