"""The `fusewright` command."""

from __future__ import annotations

import gc
import io
import signal
import sys
from pathlib import Path

import click

from fusewright.cli import build, cache, explain, measure, mindspore, ops, replay, run, tune
from fusewright.cli.spread import register_operators
from fusewright.cli.terminal import EXPECTED_ERRORS, complain, for_each

_COMMANDS = [
    *(run.run, measure.check, measure.bench, explain.explain, replay.replay),
    *(build.build, tune.tune, mindspore.mindspore, ops.ops, cache.cache),
]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


@click.group(cls=_Commands, commands=_COMMANDS, context_settings={"show_default": True})
@click.version_option(package_name="fusewright")
@click.option(
    "--ops",
    "files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run a Python file that registers operators.",
)
@click.pass_context
def app(context: click.Context, /, files: tuple[Path, ...]) -> None:
    """Compiles, runs, checks, times and exports tensor programs.

    A FILE is a kernel description, an ONNX model, a folder of those, or PROGRAM.py:NAME, where NAME
    is a tuple of a NumPy function or a PyTorch model and its arguments.
    """
    context.obj = files
    for file in files:
        for_each([file], lambda path: register_operators(path.absolute()))


def main() -> None:
    gc.freeze()  # what was imported lasts to the end, so no collection need visit it
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a path's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fusewright")
    except EXPECTED_ERRORS as error:
        complain(error)
        sys.exit(1)
