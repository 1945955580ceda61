"""Puts an exported kernel's files into a folder."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusewright.errors import FusewrightError
from fusewright.system.files import make_folder, put_in_place, refuse_read_only
from fusewright.targets import weights
from fusewright.targets.cpu.export import header, threads
from fusewright.targets.manifest import GENERATOR

_FILE_NAME = re.compile(r"[^./\\\x00-\x1f\ud800-\udfff][^/\\\x00-\x1f\ud800-\udfff]*")
_LONGEST_NAME = 240  # bytes, which leaves room for a suffix

# What our files have near their start, by suffix. A library's list of symbols comes early.
_MARKS = {
    ".h": re.compile(re.escape(header.FIRST_LINE).encode()),
    ".so": re.compile(b"\x7fELF.*\0%b\0libm" % threads.LAUNCH.encode(), re.DOTALL),
    weights.SUFFIX: re.compile(weights.MAGIC),
}
_MARKED_BYTES = 1 << 16


@dataclass(frozen=True)
class Exported:
    """A kernel's files, by suffix. `name` is the stem of each."""

    name: str
    files: Mapping[str, bytes | memoryview]

    def __post_init__(self) -> None:
        if not _FILE_NAME.fullmatch(self.name) or len(self.name.encode()) > _LONGEST_NAME:
            raise FusewrightError(f"the kernel's name {self.name!r:.100} cannot name a file")

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Nothing is replaced until all are written. The JSON, which readers go by, comes last."""
        suffixes = sorted(self.files, key=lambda suffix: suffix == ".json")
        paths = [Path(folder, self.name + suffix) for suffix in suffixes]
        try:
            for path in filter(os.path.lexists, paths):
                if not _is_exported(path, self.files[path.suffix]):
                    raise FusewrightError(f"{path} is in the way, and fusewright did not write it")
                refuse_read_only(path)
            make_folder(Path(folder))
            with tempfile.TemporaryDirectory(".partial", ".", folder) as partial:
                for suffix in suffixes:
                    Path(partial, suffix).write_bytes(self.files[suffix])
                for suffix, path in zip(suffixes, paths, strict=True):
                    put_in_place(Path(partial, suffix), path)
        except OSError as error:
            raise FusewrightError(f"cannot write to {folder}: {error.strerror}") from None
        return paths


def _is_exported(path: Path, new: bytes | memoryview) -> bool:
    """People have libraries, headers and JSON of their own, which may have a kernel's name."""
    if not path.is_file():
        return False
    if mark := _MARKS.get(path.suffix):
        with open(path, "rb") as file:
            return bool(mark.match(file.read(_MARKED_BYTES)))
    about = _read_manifest(path.with_suffix(".json"))
    is_ours = about.get("generator") == GENERATOR
    if path.suffix == ".json":
        return is_ours
    code = path.read_bytes()  # an interrupted export may have left it without its JSON
    return code == new or (is_ours and about["sha256"] == hashlib.sha256(code).hexdigest())


def is_manifest(path: Path) -> bool:
    """Whether a JSON file was written beside a kernel's code, by us or by AKG."""
    return bool(_read_manifest(path))


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) and {"kernelName", "sha256"} <= {*content} else {}
