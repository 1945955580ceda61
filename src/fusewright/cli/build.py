"""`fusewright build`."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright.cli import options
from fusewright.cli.spread import Workers, on_cluster, spread
from fusewright.cli.terminal import say
from fusewright.compiler.targets import compilation_of
from fusewright.errors import FusewrightError
from fusewright.export.files import Exported, is_manifest
from fusewright.export.workers import workers
from fusewright.exporting import export_task
from fusewright.options import read_options
from fusewright.runtime.system import available_threads

Processor = Annotated[
    str | None,
    Option(help="host, sse, avx2, avx512 or aarch64.  [default: the description's, else host]"),
]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, help="Processes to use.  [default: one a core]")
]
_SPELLINGS = {"aarch64": "neon", "arm64": "neon", "avx-512": "avx512"}


def build(
    paths: options.Paths,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the files.")] = Path(),
    target: options.Target = None,
    processor: Processor = None,
    attrs: Annotated[str | None, Option(help="Build attributes, as JSON.")] = None,
    jobs: Jobs = None,
    scheduler: options.Scheduler = None,
    no_simplify: options.NoSimplify = False,
    no_fuse: options.NoFuse = False,
    no_schedule: options.NoSchedule = False,
) -> None:
    """Export descriptions as code that needs no Python, each with its JSON."""
    found = options.description_files(paths)
    files = [path for path in found if path in paths or not _is_exported(path)]
    if not files:
        raise FusewrightError("found only exported kernels, and no description")
    settings = dataclasses.asdict(read_options(attrs))
    settings |= options.switches(no_simplify, no_fuse, no_schedule)
    if processor:
        settings["processor"] = _SPELLINGS.get(processor.lower(), processor.lower())
    read_options(settings)  # a mistake is reported once, not for each file
    chosen = target or "cpu"
    compilation_of(chosen)
    written: dict[str, tuple[Path, bytes]] = {}

    def write_one(path: Path, kernel: Exported) -> None:
        first, manifest = written.get(kernel.name, (path, kernel.files[".json"]))
        if manifest != kernel.files[".json"]:
            raise FusewrightError(f"{first} has another kernel named {kernel.name!r}")
        say(f"{path}: {' '.join(map(str, kernel.write(output)))}")
        written[kernel.name] = first, manifest

    count = jobs or available_threads()
    local = Workers(functools.partial(workers, count, len(files)), window=2 * count)
    builders = on_cluster(scheduler, len(files)) if scheduler else local
    spread(
        files, lambda path: export_task(builders.load(path), settings, chosen), write_one, builders
    )


def _is_exported(path: Path) -> bool:
    return path.suffix == ".json" and is_manifest(path)
