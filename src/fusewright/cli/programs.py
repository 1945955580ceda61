"""What a FILE on the command line stands for."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.api.units import is_onnx, read_unit, takes_arguments
from fusewright.compiler.unit import Unit
from fusewright.errors import FusewrightError


class Example(NamedTuple):
    """A function or a model of a Python program, with the arguments of some calls."""

    name: str
    subject: Any
    calls: list[tuple[Any, ...]]


def is_python(path: Path) -> bool:
    return path.suffix.lower() == ".py"


def is_description(path: Path) -> bool:
    return not (is_onnx(path) or names_example(path) or is_python(path))


def names_example(path: Path) -> bool:
    """Whether it is PROGRAM.py:NAME."""
    return is_python(Path(str(path).rpartition(":")[0])) and not path.exists()


def file_of(path: Path) -> Path:
    return Path(str(path).rpartition(":")[0]) if names_example(path) else path


def stem_of(path: Path) -> str:
    return str(path).rpartition(":")[2] if names_example(path) else path.stem


def refuse_whole_program(path: Path) -> None:
    if is_python(path):
        raise FusewrightError(f"say which of its names to take, as in {path}:NAME")


def unit_of(path: Path, fixed: Mapping[str, int] | None = None) -> Unit:
    refuse_whole_program(path)
    if not names_example(path):
        return read_unit(path, fixed=fixed)
    name, subject, calls = example_of(path)
    return read_unit(
        subject, calls if takes_arguments(subject) else [x for x in calls if x], name, fixed=fixed
    )


def example_of(path: Path) -> Example:
    """NAME is a tuple of a function or a model and its arguments, or a list of such tuples."""
    name = stem_of(path)
    found = getattr(_imported(file_of(path)), name, None)
    listed: list[Any] = found if isinstance(found, list) else [found]
    is_valid = listed and all(isinstance(x, tuple) and x and callable(x[0]) for x in listed)
    if not is_valid or any(x[0] != listed[0][0] for x in listed):
        raise FusewrightError(
            f"{name!r} must be a tuple of a function or a model and its arguments, "
            "or a list of such tuples for one function"
        )
    return Example(name, listed[0][0], [x[1:] for x in listed])


def _imported(program: Path) -> object:
    """Its folder goes on the path, as if Python had run it."""
    if not program.is_file():
        raise FusewrightError(f"there is no file {program}")
    path = program.resolve()
    sys.path.insert(0, str(path.parent))
    loader = SourceFileLoader("fusewright_program", str(path))  # whatever its suffix's case
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
