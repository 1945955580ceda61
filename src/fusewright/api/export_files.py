"""Puts an exported kernel's files into a folder."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fusewright.errors import FusewrightError
from fusewright.system.files import make_folder
from fusewright.targets.cpu.export.header import FIRST_LINE

_FILE_NAME = re.compile(r"[^./\\\x00-\x1f\ud800-\udfff][^/\\\x00-\x1f\ud800-\udfff]*")
_LONGEST_NAME = 240  # bytes, which leaves room for a suffix


@dataclass(frozen=True)
class Exported:
    """A kernel's files, by suffix. `name` is the stem of each."""

    name: str
    files: Mapping[str, bytes]

    def __post_init__(self) -> None:
        if not _FILE_NAME.fullmatch(self.name) or len(self.name.encode()) > _LONGEST_NAME:
            raise FusewrightError(f"the kernel's name {self.name!r:.100} cannot name a file")

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Nothing is replaced until all are written. The JSON, which readers go by, comes last."""
        suffixes = sorted(self.files, key=lambda suffix: suffix == ".json")
        paths = [Path(folder, self.name + suffix) for suffix in suffixes]
        try:
            for path in paths:
                if path.exists() and not _is_replaceable(path):
                    raise FusewrightError(f"{path} is in the way, and is not an exported kernel")
            make_folder(Path(folder))
            with tempfile.TemporaryDirectory(".partial", ".", folder) as partial:
                for suffix in suffixes:
                    Path(partial, suffix).write_bytes(self.files[suffix])
                for suffix, path in zip(suffixes, paths, strict=True):
                    Path(partial, suffix).replace(path)
        except OSError as error:
            raise FusewrightError(f"cannot write to {folder}: {error.strerror}") from None
        return paths


def _is_replaceable(path: Path) -> bool:
    """People write headers and JSON of their own, which may well have a kernel's name."""
    if not path.is_file():
        return False
    if path.suffix == ".h":
        return path.read_bytes().startswith(FIRST_LINE.encode())
    return path.suffix != ".json" or is_manifest(path)


def is_manifest(path: Path) -> bool:
    """Whether a JSON file was written beside a kernel's code, by us or by AKG."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and {"kernelName", "sha256"} <= content.keys()
