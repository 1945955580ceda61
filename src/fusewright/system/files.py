"""Writes a user's file whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fusewright.errors import FusewrightError

_RETRIES, _RETRY_SECONDS = 20, 0.05


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, it raises no RuntimeError at a loop of links."""
    return Path(os.path.realpath(path))


def make_folder(folder: Path) -> None:
    """If a file is in its place, what is made inside says so more clearly than `mkdir` does."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)


def refuse_read_only(path: Path) -> None:
    """Renaming over a file ignores its permissions, and so does `os.access` for the superuser."""
    any_writer = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    if path.exists() and not (path.stat().st_mode & any_writer and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, f"{path.name} is read-only")


def put_in_place(finished: Path, target: Path) -> None:
    """Windows refuses to rename over a file that another process is reading, so it waits."""
    for _ in range(_RETRIES if os.name == "nt" else 0):
        with suppress(PermissionError):
            finished.replace(target)
            return
        time.sleep(_RETRY_SECONDS)
    finished.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, and its permissions, once it is complete.

    A pipe or a device, such as /dev/stdout, is written to instead.
    """
    try:
        is_special = path.exists() and not path.is_file()
        with open(path, "wb") if is_special else _beside(real_path(path)) as file:
            yield file
    except OSError as error:
        raise FusewrightError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def _beside(target: Path) -> Iterator[BinaryIO]:
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    refuse_read_only(target)
    make_folder(target.parent)
    try:
        with open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        put_in_place(partial, target)
    finally:
        partial.unlink(missing_ok=True)
