"""`fusewright build`."""

from __future__ import annotations

import dataclasses
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright.cli import options
from fusewright.cli.terminal import for_each, say
from fusewright.compiler.targets import compilation_of
from fusewright.errors import FusewrightError
from fusewright.export.files import is_manifest
from fusewright.export.workers import workers
from fusewright.exporting import exported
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

    def write_one(path: Path) -> None:
        try:
            kernel = builds.pop(path).result()
        except BrokenExecutor:
            raise FusewrightError("not built, because a worker process died") from None
        first, manifest = written.get(kernel.name, (path, kernel.files[".json"]))
        if manifest != kernel.files[".json"]:
            raise FusewrightError(f"{first} has another kernel named {kernel.name!r}")
        say(f"{path}: {' '.join(map(str, kernel.write(output)))}")
        written[kernel.name] = first, manifest

    with workers(jobs or available_threads(), len(files)) as executor:
        builds = {path: executor.submit(exported, path, settings, chosen) for path in files}
        for_each(files, write_one)


def _is_exported(path: Path) -> bool:
    return path.suffix == ".json" and is_manifest(path)
