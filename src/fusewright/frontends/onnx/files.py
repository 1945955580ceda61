"""A model's file and its external data. Large tensors stay there until they are needed."""

from __future__ import annotations

import hashlib
import math
import mmap
import os
import stat
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from fusewright.errors import FusewrightError
from fusewright.frontends.onnx import limits
from fusewright.graph.primitives import Array
from fusewright.runtime.cache import cached
from fusewright.system.files import real_path

Source: TypeAlias = "str | os.PathLike[str] | bytes"

OWN = ""  # the location of what lies in the model's own file
_CHUNK_BYTES = 4 << 20
# A file that changed more recently could change again and keep its time stamps.
_SETTLED_NS = 2 * 10**9


class ModelError(FusewrightError):
    """A model that is damaged, or cannot be read."""


@dataclass(frozen=True)
class Stored:
    """Where the elements of a tensor lie."""

    location: str
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, dtype: np.dtype[Any]) -> Stored:
        return replace(self, dtype=dtype)


Weight: TypeAlias = "Stored | Array"


class _File:
    """It stays open, so that it can be renamed, replaced or deleted while a session uses it.

    On Windows that would prevent just those, so there it is opened again for each use.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = _open(path)
        weakref.finalize(self, self._file.close)
        self._status = os.fstat(self._file.fileno())
        if os.name == "nt":
            self._file.close()
        self._opened = time.time_ns()
        self.size = self._status.st_size

    def digest(self) -> str:
        """Hashing takes a second for each gigabyte or two, so the cache remembers the result."""

        def hashed() -> str:
            digest = hashlib.sha256()
            for offset in range(0, self.size, _CHUNK_BYTES):
                with self.mapped(offset, min(_CHUNK_BYTES, self.size - offset)) as chunk:
                    digest.update(chunk)
            return digest.hexdigest()

        status = self._status
        if self._opened - max(status.st_ctime_ns, status.st_mtime_ns) < _SETTLED_NS:
            return hashed()
        identity = status.st_dev, status.st_ino, self.size, status.st_mtime_ns, status.st_ctime_ns
        return cached(("digest", ascii(real_path(self.path)), identity), hashed)

    @contextmanager
    def mapped(self, offset: int, size: int) -> Iterator[memoryview]:
        with _open(self.path) if self._file.closed else nullcontext(self._file) as file:
            if _version(os.fstat(file.fileno())) != _version(self._status):
                raise ModelError(f"{self.path} has changed since it was loaded; load it again")
            if not size:
                yield memoryview(b"")
                return
            lead, access = offset % mmap.ALLOCATIONGRANULARITY, mmap.ACCESS_READ
            with (
                mmap.mmap(file.fileno(), lead + size, access=access, offset=offset - lead) as pages,
                memoryview(pages)[lead:] as part,
            ):
                yield part


def _open(path: Path) -> BinaryIO:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"cannot read {path}: it is not a plain file")
        return path.open("rb")
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Bytes:
    def __init__(self, content: bytes) -> None:
        self._content, self.size = content, len(content)

    def digest(self) -> str:
        return hashlib.sha256(self._content).hexdigest()

    @contextmanager
    def mapped(self, offset: int, size: int) -> Iterator[memoryview]:
        yield memoryview(self._content)[offset : offset + size]


class ModelFiles:
    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike | bytes):
            raise ModelError(f"a model is a path or bytes, not {type(source).__name__}")
        own = _Bytes(source) if isinstance(source, bytes) else _File(Path(source).absolute())
        self.path = own.path if isinstance(own, _File) else None
        self._files = {OWN: own}
        if own.size > limits.FILE_BYTES:
            raise ModelError(f"{self.name} is over 2 GB; keep its weights as external data")

    @property
    def name(self) -> str:
        return self.path.name if self.path else "the model"

    def __getitem__(self, location: str) -> _File | _Bytes:
        if location not in self._files:
            self._files[location] = _File(self._external(location))
        return self._files[location]

    def read(self, weight: Weight) -> Array:
        if not isinstance(weight, Stored):
            return weight
        array = np.empty(weight.shape, weight.dtype)
        octets, start = array.reshape(-1).view(np.uint8).data, 0
        for chunk in self.chunks(weight):
            octets[start : start + len(chunk)] = chunk
            start += len(chunk)
        return array

    def chunks(self, weight: Weight) -> Iterator[memoryview]:
        """Its bytes. Each chunk is valid until the next is asked for."""
        if not isinstance(weight, Stored):
            yield np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data
            return
        for start in range(0, weight.nbytes, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, weight.nbytes - start)
            with self[weight.location].mapped(weight.offset + start, size) as chunk:
                yield chunk

    def _external(self, location: str) -> Path:
        """A hub's cache links each file into a common folder, so the model's real one counts."""
        if self.path is None:
            raise ModelError(f"the external data {location!r} needs the model's path, not bytes")
        relative = PurePath(location)
        if not (relative.anchor or ".." in relative.parts or "\0" in location):
            path = real_path(self.path.parent / relative)
            folders = real_path(self.path.parent), real_path(self.path).parent
            if any(map(path.is_relative_to, folders)):
                return path
        raise ModelError(f"the external data {location!r} lies outside the model's folder")
