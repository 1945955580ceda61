"""Reads and adds to a tuning repository. docs/tuning.md describes the file."""

from __future__ import annotations

import functools
import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from fusewright.errors import FusewrightError, RepositoryError
from fusewright.runtime import cache
from fusewright.system.files import make_folder, real_path, refuse_read_only, replacing
from fusewright.system.host import SYSTEM, locked
from fusewright.targets.options import Options

FORMAT = 1
FILE_BYTES = 64 << 20
FILE_NAME = "repo_op_tiling.json"
KERNELS = "fusewright kernels"  # the compute key of entries that go by the kernel
_VARIABLE = "MS_GRAPH_KERNEL_TILING"
_OURS = "fusewright"
# A file's times are coarse, so two changes close together can leave them the same.
_SETTLED_SECONDS = 2

_Setting = str | int | bool | None
_Seconds = Annotated[float, msgspec.Meta(gt=0)]
_Level = dict[str, msgspec.Raw]


class Keys(NamedTuple):
    """The first three say where entries lie in the file. `structure` tells apart those there."""

    compute: str
    shape: str
    dtype: str
    structure: str


@dataclass(frozen=True)
class Entry:
    """`bands` holds the extents of the axes that `dim` speaks of. An empty `dim` is the default."""

    format: int
    structure: str
    machine: str
    bands: tuple[tuple[int, ...], ...]
    dim: str
    threads: int
    seconds: _Seconds
    default_seconds: _Seconds
    bind_block: str = ""
    bind_thread: str = ""

    @property
    def settings(self) -> dict[str, str]:
        """The attributes that it sets."""
        return {name: x for name in _Settings.__struct_fields__ if (x := getattr(self, name))}

    @property
    def subject(self) -> object:
        return self.structure, self.machine, self.bands


@dataclass(frozen=True)
class Record:
    """What a repository holds for one kernel: our entries for its structure, and AKG's settings."""

    entries: tuple[Entry, ...] = ()
    settings: dict[str, _Setting] = field(default_factory=dict)


class _Settings(msgspec.Struct, frozen=True):
    dim: _Setting = None
    bind_block: _Setting = None
    bind_thread: _Setting = None


class _Metadata(msgspec.Struct, frozen=True):
    attrs: dict[str, Any] | None = None


class _Leaf(_Settings, frozen=True):
    metadata: _Metadata = _Metadata()
    ours: tuple[msgspec.Raw, ...] = msgspec.field(default=(), name=_OURS)


class _Versioned(msgspec.Struct):
    format: int


def path_to_write(options: Options) -> Path:
    if named := os.environ.get(_VARIABLE):
        return Path(named)
    return Path(options.repository_path or _own_folder(), FILE_NAME)


def path_to_read(options: Options) -> Path:
    """As in AKG, a `repository_path` without a repository gives way to the default one."""
    path = path_to_write(options)
    return path if os.environ.get(_VARIABLE) or os.path.exists(path) else _own_folder() / FILE_NAME


def _own_folder() -> Path:
    return cache.folder().with_name(f"tuned-{SYSTEM.user_id()}")


def read_record(path: Path, keys: Keys) -> tuple[Record, list[str]]:
    """And why entries under the same keys were left out."""
    with _reading(path):
        shapes, _, leaf = _levels(_computes(path), keys)
        own = msgspec.json.decode(msgspec.json.encode(leaf), type=_Leaf)
        fallback = msgspec.json.decode(shapes.get("metadata", b"{}"), type=_Metadata)
        listed = msgspec.convert(own.metadata.attrs or fallback.attrs or {}, _Settings)
        entries = list(map(_entry, own.ours))
    names = _Settings.__struct_fields__
    settings = {name: getattr(listed, name) or getattr(own, name) for name in names}
    mine = tuple(entry for entry in entries if entry and entry.structure == keys.structure)
    left_out = [
        "an entry for a kernel with other axes or constants" if entry else "a later release's entry"
        for entry in entries
        if entry not in mine
    ]
    return Record(mine, {name: x for name, x in settings.items() if x}), left_out


def tilings(options: Options) -> list[tuple[str, str, str]]:
    """The machine, structure and `dim` of each tuned kernel. It belongs in any key for their code.

    A damaged repository only costs speed here, so it must not stop the user's program.
    """
    path = path_to_read(options)
    if not (options.use_repo and options.schedule) or options.dim or not os.path.exists(path):
        return []
    try:
        with _reading(path):
            content = _computes(path).get(KERNELS, b"{}")
            shapes = msgspec.json.decode(content, type=dict[str, dict[str, _Leaf]])
            entries = [
                _entry(x) for own in shapes.values() for leaf in own.values() for x in leaf.ours
            ]
    except RepositoryError:
        return []
    return [(x.machine, x.structure, x.dim) for x in entries if x and x.dim]


def add_entry(path: Path, keys: Keys, entry: Entry) -> None:
    """Replaces an entry on the same subject. All else in the file stays, known to us or not."""
    with _writers_lock(path):
        read_record(path, keys)  # a damaged file is left as it is
        with _reading(path):
            computes = _parse(_content(path))
            shapes, dtypes, leaf = _levels(computes, keys)
            stored = msgspec.json.decode(leaf.get(_OURS, b"[]"), type=list[msgspec.Raw])
        kept = [raw for raw in stored if not (old := _entry(raw)) or old.subject != entry.subject]
        changed = {**dtypes, keys.dtype: {**leaf, _OURS: [*kept, entry]}}
        whole = {**computes, keys.compute: {**shapes, keys.shape: changed}}
        text = msgspec.json.format(msgspec.json.encode(whole), indent=1) + b"\n"
        if len(text) > FILE_BYTES:
            raise RepositoryError(f"{path} would grow past {FILE_BYTES >> 20} MiB")
        with replacing(path) as file:
            file.write(text)


def require_writable(path: Path) -> None:
    with _writers_lock(path):
        pass


@contextmanager
def _writers_lock(path: Path) -> Iterator[None]:
    try:
        target = real_path(path)
        refuse_read_only(target)
        make_folder(target.parent)
        with locked(target.with_name(f".{target.name}.lock")):
            yield
    except (OSError, ValueError) as error:
        raise FusewrightError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RepositoryError(f"{path}: the tuning repository is damaged: {error}") from None
    except OSError as error:
        raise RepositoryError(f"{path}: cannot read the repository: {error.strerror}") from None


def _levels(computes: _Level, keys: Keys) -> list[_Level]:
    """What lies under the first key, under the first two, and under all three."""
    levels = [computes]
    for key in (keys.compute, keys.shape, keys.dtype):
        levels.append(msgspec.json.decode(levels[-1].get(key, b"{}"), type=_Level))
    return levels[1:]


def _entry(raw: msgspec.Raw) -> Entry | None:
    is_known = msgspec.json.decode(raw, type=_Versioned, strict=False).format <= FORMAT
    return msgspec.json.decode(raw, type=Entry, strict=False) if is_known else None


def _computes(path: Path) -> _Level:
    if not os.path.exists(path):
        return {}
    status = path.stat()
    if time.time() - status.st_ctime < _SETTLED_SECONDS:
        return _parse(_content(path))
    return _settled(path, (status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size))


@functools.lru_cache(maxsize=4)
def _settled(path: Path, version: object) -> _Level:
    return _parse(_content(path))


def _content(path: Path) -> bytes:
    if not os.path.exists(path):
        return b"{}"
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > FILE_BYTES:
        raise RepositoryError(f"{path}: a repository is a file of at most {FILE_BYTES >> 20} MiB")
    return path.read_bytes()


def _parse(content: bytes) -> _Level:
    """Checks the syntax of the whole, and leaves each kernel's part to be read when needed."""
    return msgspec.json.decode(content.decode(json.detect_encoding(content)), type=_Level)
