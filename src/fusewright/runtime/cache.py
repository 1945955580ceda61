"""Keeps what was compiled, in memory and on disk. No state of the disk ever stops a program."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import mmap
import os
import pickle
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import llvmlite
import numpy as np
import platformdirs

from fusewright.system.frames import with_room_for_frames
from fusewright.system.host import SYSTEM
from fusewright.system.signals import handler_errors_kept

_Artefact = TypeVar("_Artefact")

DISK_BYTES = 512 << 20
WEIGHTS_BYTES = 8 << 30  # besides those, and besides the newest file of weights
MEMORY_BYTES, MEMORY_ENTRIES = 32 << 20, 256

_ENTRY, _PARTIAL, _WEIGHTS = ".entry", ".partial", "weights"
_LEDGER = "written"  # grows by a byte for each block written since the last eviction
_BLOCK = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_recent: OrderedDict[Path, bytes] = OrderedDict()  # each use is one call, and so needs no lock
_begun: WeakValueDictionary[Path, Callable[[], Any]] = WeakValueDictionary()


def _compiler_version() -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {np.__version__}".encode())
    sources = sorted(map(str, Path(__file__).parents[1].rglob("*.py")))
    if not sources:  # as in a zip file or a frozen program; no other process's entries are safe
        digest.update(os.urandom(16))
    for source in sources:
        with suppress(OSError), open(source, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()


# Taken at import, so that it describes the code that runs even if an upgrade follows.
COMPILER_VERSION = _compiler_version()


class Usage(NamedTuple):
    folder: Path
    entries: int
    size: int  # bytes of disk
    limit: int


@handler_errors_kept()
def cached(key_parts: object, make: Callable[[], _Artefact]) -> _Artefact:
    """What `make` returned for an equal key under this compiler. It must pickle.

    A key is made of what JSON holds, bytes, sets and dataclasses. It must cover all that `make`
    depends on, such as the target, the options and the processor.
    """
    path = folder() / _name(key_parts)
    return pickle.loads(payload) if (payload := _found(path)) else _kept(path, make)


@handler_errors_kept()
def cached_later(
    key_parts: object, start: Callable[[], Callable[[], _Artefact]]
) -> Callable[[], _Artefact]:
    """Like `cached`, for work that `start` begins and that the function which it gives ends.

    Until then, callers with an equal key share that work, and its artefact.
    """
    path = folder() / _name(key_parts)
    if payload := _found(path):
        return functools.partial(pickle.loads, payload)
    if not (end := _begun.get(path)):
        keep = functools.partial(_kept, path, with_room_for_frames(start))
        end = _begun[path] = functools.cache(keep)
    return end


def _found(path: Path) -> bytes | None:
    if payload := _recent.pop(path, None) or _read(path):
        _remember(path, payload)
    return payload


@handler_errors_kept()
def _kept(path: Path, end: Callable[[], _Artefact]) -> _Artefact:
    artefact = with_room_for_frames(end)
    payload = pickle.dumps(artefact)
    with suppress(OSError):
        _write(path, payload)
    _remember(path, payload)
    _begun.pop(path, None)
    return artefact


def is_debugging() -> bool:
    """Whether a switch is on that must see each compilation, so that no front end may skip any."""
    return bool(os.environ.get("FUSEWRIGHT_DUMP")) or is_checking()


def is_checking() -> bool:
    return os.environ.get("FUSEWRIGHT_CHECK", "") not in ("", "0")


def mapped(key_parts: object, size: int, make: Callable[[], Iterable[memoryview]]) -> memoryview:
    """The `size` bytes that `make` yielded for an equal key, mapped from a file that all processes
    share. Without a cache to write to, they are kept in memory. They start at a page."""
    home = folder() / _WEIGHTS
    path = home / _name(key_parts)
    if (found := _map(path, size)) is not None:
        return found
    with suppress(OSError):
        if _make_private(home.parent) and _make_private(home):
            _evict(home, keep=max(WEIGHTS_BYTES - size, 0))
            _replace(path, make(), is_synced=True)  # it has no checksum to show a torn write
    if (found := _map(path, size)) is not None:
        return found
    memory = mmap.mmap(-1, size)
    for piece in make():
        memory.write(piece)
    return memoryview(memory).toreadonly()


def folder() -> Path:
    """Each user has a folder of their own, so that the one above it may be shared."""
    try:
        root = os.environ.get("FUSEWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("fusewright")
        return Path(root, f"compiled-{SYSTEM.user_id()}").expanduser()
    except RuntimeError:  # the user has no home, as in some containers
        return Path(os.devnull)


def info() -> Usage:
    files = _files(folder()) + _files(folder() / _WEIGHTS)
    entries = sum(file.path.endswith(_ENTRY) for file in files)
    return Usage(folder(), entries, sum(file.size for file in files), DISK_BYTES + WEIGHTS_BYTES)


def clear() -> None:
    """Removes every entry, and nothing else."""
    _recent.clear()
    _evict(folder(), keep=0)
    _evict(folder() / _WEIGHTS, keep=0)


def _name(key_parts: object) -> str:
    text = json.dumps([COMPILER_VERSION, key_parts], default=_plain)
    return hashlib.sha256(text.encode()).hexdigest() + _ENTRY


def _plain(part: object) -> object:
    if isinstance(part, bytes):
        return {"sha256 of bytes": hashlib.sha256(part).hexdigest()}
    if isinstance(part, set | frozenset):
        return sorted(part)
    if dataclasses.is_dataclass(part):
        values = [getattr(part, field.name) for field in dataclasses.fields(part) if field.compare]
        return {type(part).__name__: values}
    raise TypeError(f"a {type(part).__name__} cannot be part of a cache key")


def _remember(path: Path, payload: bytes) -> None:
    _recent[path] = payload
    with suppress(KeyError, RuntimeError):  # another thread is doing the same
        excess = sum(map(len, _recent.values())) - MEMORY_BYTES
        while excess > 0 or len(_recent) > MEMORY_ENTRIES:
            excess -= len(_recent.popitem(last=False)[1])


def _checksum(path: Path, payload: bytes) -> bytes:
    """It covers the name too, so that no entry passes for another."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    # An entry is code, so it must be one that only this user can have written.
    with suppress(OSError):
        if not SYSTEM.is_private(path.parent):
            return None
        with open(path, "rb", buffering=0) as file:
            content = file.read() if SYSTEM.is_private(file.fileno()) else b""
        payload = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] == _checksum(path, payload):
            with suppress(OSError):
                os.utime(path)  # eviction goes by last use
            return payload
    return None


def _write(path: Path, payload: bytes) -> None:
    home, slack = path.parent, DISK_BYTES // 8
    if not _make_private(home):
        return
    with open(home / _LEDGER, "ab", 0, opener=functools.partial(os.open, mode=0o600)) as ledger:
        ledger.write(bytes(_blocks(_CHECKSUM_BYTES + len(payload))))
        is_due = ledger.tell() * _BLOCK > slack
        if is_due:
            ledger.truncate(0)
    _replace(path, [_checksum(path, payload), payload])
    if is_due:
        _evict(home, keep=DISK_BYTES - slack)


def _make_private(home: Path) -> bool:
    for level in (home.parent, home):
        level.mkdir(mode=0o700, parents=True, exist_ok=True)
    return SYSTEM.is_private(home)


def _replace(path: Path, pieces: Iterable[bytes | memoryview], is_synced: bool = False) -> None:
    descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
            if is_synced:
                file.flush()
                os.fsync(descriptor)
        os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def _map(path: Path, size: int) -> memoryview | None:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        is_ours = all(map(SYSTEM.is_private, path.parents[:2])) and SYSTEM.is_private(file.fileno())
        if is_ours and os.fstat(file.fileno()).st_size == size:
            with suppress(OSError):
                os.utime(path)
            return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
    return None


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


class _File(NamedTuple):
    used: int
    size: int
    path: str


def _files(home: Path) -> list[_File]:
    """The entries, and what killed writers have left."""
    files = []
    with suppress(OSError):
        for file in list(os.scandir(home)) if SYSTEM.is_private(home) else ():
            with suppress(OSError):  # another process has removed it
                if file.name.endswith((_ENTRY, _PARTIAL)):
                    status = file.stat()
                    size = max(1, _blocks(status.st_size)) * _BLOCK
                    files.append(_File(status.st_mtime_ns, size, file.path))
    return files


def _evict(home: Path, keep: int) -> None:
    """Keeps the most recently used files, up to `keep` bytes."""
    for file in sorted(_files(home), reverse=True):
        if file.size <= keep:
            keep -= file.size
        else:
            with suppress(OSError):
                os.unlink(file.path)
