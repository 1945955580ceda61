"""`fusewright build`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from fusewright.api.export_files import Exported
from fusewright.api.exporting import export_task, export_unit
from fusewright.cli import options
from fusewright.cli.programs import is_description, unit_of
from fusewright.cli.spread import Workers, on_cluster, spread
from fusewright.cli.terminal import say
from fusewright.compiler.unit import SampleSizes
from fusewright.errors import FusewrightError
from fusewright.llvm.processor import PROCESSORS
from fusewright.system.host import available_threads
from fusewright.system.workers import workers
from fusewright.targets.options import Options

_SPELLINGS: dict[str, Any] = {"aarch64": "neon", "arm64": "neon", "avx-512": "avx512"}


@click.command()
@options.files
@click.option("--output", "-o", type=options.PATH, default=".", help="The folder for the files.")
@click.option(
    "--processor",
    type=click.Choice(["host", *PROCESSORS, *_SPELLINGS], case_sensitive=False),
    help="By default the description's, or else host.",
)
@click.option(
    "--jobs", "-j", type=click.IntRange(1), help="Processes to use; by default one a core."
)
@click.option(
    "--size",
    "sizes",
    multiple=True,
    metavar="NAME=N",
    callback=options.read_sizes,
    help="Fix a dimension that an ONNX model names.",
)
@options.scheduler
@options.compiling
@click.pass_obj
def build(
    operator_files: tuple[Path, ...],
    /,
    files: list[Path],
    output: Path,
    processor: str | None,
    jobs: int | None,
    sizes: SampleSizes,
    scheduler: str | None,
    target: str,
    attrs: Options,
) -> None:
    """Export programs as code that needs no Python."""
    if sizes.others is not None:
        raise FusewrightError("--size needs a dimension's name here, as in --size batch_size=1")
    if processor:
        attrs = replace(attrs, processor=_SPELLINGS.get(processor, processor))
    written: dict[str, tuple[Path, bytes | memoryview]] = {}

    def write_one(path: Path, kernel: Exported) -> None:
        first, manifest = written.get(kernel.name, (path, kernel.files[".json"]))
        if manifest != kernel.files[".json"]:
            raise FusewrightError(f"{first} has another kernel named {kernel.name!r}")
        say(f"{path}: {' '.join(map(str, kernel.write(output)))}")
        written[kernel.name] = first, manifest

    count = jobs or available_threads()
    local = Workers(
        functools.partial(workers, count, len(files)),
        window=2 * count,
        operator_files=operator_files,
    )
    builders = on_cluster(scheduler, len(files)) if scheduler else local

    def prepare(path: Path) -> Callable[[], Exported]:
        if is_description(path) and not sizes.named:
            return export_task(builders.load(path), attrs, target)
        return functools.partial(export_unit, unit_of(path, dict(sizes.named)), attrs, target)

    spread(files, prepare, write_one, builders)
