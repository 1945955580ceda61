"""The arguments and options that several commands share."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import click

from fusewright.api.export_files import is_manifest
from fusewright.api.units import ONNX_SUFFIX
from fusewright.cli.programs import file_of
from fusewright.compiler import repository
from fusewright.compiler.targets import TARGETS, compilation_of
from fusewright.compiler.unit import SampleSizes
from fusewright.errors import FusewrightError
from fusewright.targets.options import read_options

_SUFFIXES = (".info", ".json", ONNX_SUFFIX)
_SWITCHES = {
    "simplify": "Leave the graph as it is written.",
    "fuse": "Give each operator its own kernel.",
    "schedule": "Use plain loops.",
}

PATH = click.Path(readable=False, path_type=Path)  # a bad one fails when its turn comes
LARGEST_SIZE = 2**31


def read_sizes(_context: object, _parameter: object, given: Sequence[str]) -> SampleSizes:
    sizes = {}
    for text in given:
        name, _, number = text.rpartition("=")
        sizes[name] = click.IntRange(0, LARGEST_SIZE)(number)
    return SampleSizes(sizes.pop("", None), tuple(sizes.items()))


files = click.argument(
    "files",
    nargs=-1,
    required=True,
    type=PATH,
    metavar="FILE...",
    callback=lambda _context, _parameter, paths: _program_files(paths),
)
inputs = click.option(
    "--input",
    "-i",
    "inputs",
    type=PATH,
    multiple=True,
    help="A .npz file, or a .npy file for each input. Without any, inputs are random.",
)
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="A Dask scheduler, whose workers do the work."
)
seed = click.option("--seed", type=click.IntRange(0), default=0, help="Of the random inputs.")
size = click.option(
    "--size",
    "sizes",
    multiple=True,
    metavar="[NAME=]N",
    callback=read_sizes,
    help="Of random inputs' dynamic dimensions, or of the one named.",
)


def compiling(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command its `target` and `attrs`. A mistake is reported once, not for each file."""

    @click.option("--target", default="cpu", help=f"One of {', '.join(TARGETS)}.")
    @click.option("--attrs", metavar="JSON", help="Build attributes.")
    @functools.wraps(command)
    def checked(target: str, attrs: str | None, **others: Any) -> None:
        compilation_of(target)
        off: dict[str, Any] = {stage: False for stage in _SWITCHES if others.pop(f"no_{stage}")}
        command(target=target, attrs=replace(read_options(attrs), **off), **others)

    for stage, effect in _SWITCHES.items():
        click.option(f"--no-{stage}", is_flag=True, help=effect)(checked)
    return checked


def refuse_to_overwrite(output: Path, files: Sequence[Path]) -> None:
    if output.exists() and any(x.exists() and output.samefile(x) for x in map(file_of, files)):
        raise FusewrightError(f"{output} is the program itself; name another file for the output")


def _program_files(paths: Sequence[Path]) -> list[Path]:
    listed = []
    for path in paths:
        found = _programs_below(path) if os.path.isdir(path) else [path]
        if not found:
            raise FusewrightError(f"{path}: holds no description or model ({', '.join(_SUFFIXES)})")
        listed += found
    return list(dict.fromkeys(listed))


def _programs_below(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> NoReturn:  # `rglob` would pass over it in silence
        raise FusewrightError(f"{error.filename}: {error.strerror}")

    levels = os.walk(folder, onerror=refuse)
    paths = (Path(parent, name) for parent, _, names in levels for name in names)
    return sorted(filter(_is_program, paths))


def _is_program(path: Path) -> bool:
    """Exported kernels and tuning repositories are JSON too, and often lie beside descriptions."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES or path.name == repository.FILE_NAME or not path.is_file():
        return False
    return suffix != ".json" or not is_manifest(path)
