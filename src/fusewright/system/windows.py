"""`host.System` on Windows."""

from __future__ import annotations

import ctypes
import functools
import msvcrt
import os
import stat
import sys
import time
from collections.abc import Iterator
from ctypes import byref, c_int32, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, BinaryIO

assert sys.platform == "win32"

# Copies of our own, since the attributes of `ctypes.windll` are shared with other libraries.
_KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
_SECURITY = ctypes.WinDLL("advapi32", use_last_error=True)
_KERNEL.TlsGetValue.restype = c_size_t
_KERNEL.GetModuleHandleW.restype = _KERNEL.GetProcAddress.restype = c_void_p
# Where the functions of Python, of C and of Windows are.
_BASE_LIBRARIES = (
    ctypes.pythonapi,
    ctypes.CDLL("ucrtbase"),
    _KERNEL,
    ctypes.WinDLL("api-ms-win-core-synch-l1-2-0"),
)

_THIS_PROCESS = c_void_p(-1)
_CACHE_RELATION, _INSTRUCTION_CACHE = 2, 1
_NO_THREAD_KEY = -1
_LOCK_RETRY_SECONDS = 0.01

_FILE_OBJECT, _OWNER_AND_ACCESS_LIST, _TOKEN_QUERY, _TOKEN_USER = 1, 0x5, 0x8, 1
_ALLOWING_ENTRY, _ONLY_INHERITED = 0, 0x8
# To write, append, delete, delete a child, or change the access list or the owner; and the two
# generic rights that include those.
_WRITING_RIGHTS = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# The system and the administrators, who can write anywhere, and "whoever owns it".
_TRUSTED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-4"}


class _ProcessorPart(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION, as it describes a cache."""

    _fields_ = (
        ("processors", c_uint64),
        ("relation", c_uint32),
        ("padding", c_uint32),
        ("level", c_uint8),
        ("ways_and_line", c_uint8 * 3),
        ("size", c_uint32),
        ("kind", c_int32),
    )


class _AccessEntry(ctypes.Structure):
    """ACCESS_ALLOWED_ACE. The identifier of its user follows it."""

    _fields_ = (("kind", c_uint8), ("flags", c_uint8), ("size", c_uint16), ("rights", c_uint32))


def _checked(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


def cache_sizes() -> dict[int, int]:
    size = c_uint32()
    _KERNEL.GetLogicalProcessorInformation(None, byref(size))
    parts = (_ProcessorPart * (size.value // ctypes.sizeof(_ProcessorPart)))()
    _KERNEL.GetLogicalProcessorInformation(parts, byref(size))
    return {
        part.level: part.size
        for part in parts
        if part.relation == _CACHE_RELATION and part.kind != _INSTRUCTION_CACHE
        if part.processors & 1 and part.size
    }


def usable_cores() -> int:
    own, machine = c_uint64(), c_uint64()
    _checked(_KERNEL.GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(machine)))
    # The mask is empty for a process that spans several groups of 64 cores.
    return own.value.bit_count() or os.cpu_count() or 1


def usable_memory() -> int:
    status = (c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, and then the physical memory
    _checked(_KERNEL.GlobalMemoryStatusEx(status))
    return int(status[1])


def prefer_huge_pages(address: int, size: int) -> None:
    """Windows gives them only to users with a privilege that few have."""


def _spelled(identifier: int | None) -> str:
    text = ctypes.c_wchar_p()
    _checked(_SECURITY.ConvertSidToStringSidW(c_void_p(identifier), byref(text)))
    spelled = text.value or ""
    _KERNEL.LocalFree(text)
    return spelled


@functools.cache
def _user() -> str:
    token, user = c_void_p(), (c_void_p * 16)()
    _checked(_SECURITY.OpenProcessToken(_THIS_PROCESS, _TOKEN_QUERY, byref(token)))
    room = ctypes.sizeof(user), byref(c_uint32())
    _checked(_SECURITY.GetTokenInformation(token, _TOKEN_USER, user, *room))
    _KERNEL.CloseHandle(token)
    return _spelled(user[0])


def release_library(function: int) -> None:
    """Windows takes unused pages out of a working set by itself."""


def release_free_memory() -> None:
    """Windows' heap does so by itself."""


def user_id() -> int:
    return int(_user().rsplit("-", 1)[1])


def is_private(file: Path | int) -> bool:
    subject: Any
    if isinstance(file, int):
        ask, subject = _SECURITY.GetSecurityInfo, c_void_p(msvcrt.get_osfhandle(file))
    elif file.lstat().st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT:
        return False
    else:
        ask, subject = _SECURITY.GetNamedSecurityInfoW, str(file)
    owner, access_list, descriptor = c_void_p(), c_void_p(), c_void_p()
    answers = byref(owner), None, byref(access_list), None, byref(descriptor)
    if error := ask(subject, _FILE_OBJECT, _OWNER_AND_ACCESS_LIST, *answers):
        raise ctypes.WinError(error)
    try:
        # Without a list, everyone may do anything.
        return bool(access_list) and (
            {_spelled(owner.value), *_writers(access_list)} <= {_user(), *_TRUSTED}
        )
    finally:
        _KERNEL.LocalFree(descriptor)


def _writers(access_list: c_void_p) -> Iterator[str]:
    found, k = ctypes.POINTER(_AccessEntry)(), 0
    while _SECURITY.GetAce(access_list, k, byref(found)):
        entry, k = found.contents, k + 1
        applies = entry.kind == _ALLOWING_ENTRY and not entry.flags & _ONLY_INHERITED
        if applies and entry.rights & _WRITING_RIGHTS:
            yield _spelled(ctypes.addressof(entry) + ctypes.sizeof(entry))


def lock(file: BinaryIO) -> None:
    # The call that waits gives up after ten seconds, and ignores Ctrl-C meanwhile.
    while True:
        try:
            return msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            time.sleep(_LOCK_RETRY_SECONDS)


def unlock(file: BinaryIO) -> None:
    msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)


def function_address(name: str, caller: str | None = None) -> int | None:
    # Windows does not search what a library depends on, but a package keeps that in its folder.
    folder = caller and Path(caller).parent
    near = sorted(str(path) for path in mapped_files() if folder in path.parents) if folder else []
    handles = [*map(_KERNEL.GetModuleHandleW, near), *(base._handle for base in _BASE_LIBRARIES)]
    addresses = (_KERNEL.GetProcAddress(c_void_p(handle), name.encode()) for handle in handles)
    return next(filter(None, addresses), None)


def mapped_files() -> set[Path]:
    handles, size = (c_void_p * 4096)(), c_uint32()
    room = ctypes.sizeof(handles), byref(size)
    _checked(_KERNEL.K32EnumProcessModules(_THIS_PROCESS, handles, *room))
    path = ctypes.create_unicode_buffer(1 << 15)
    return {
        Path(path.value)
        for handle in handles[: size.value // ctypes.sizeof(c_void_p)]
        if _KERNEL.GetModuleFileNameW(c_void_p(handle), path, len(path))
    }


def was_forked() -> bool:
    return False


def new_thread_key() -> int:
    key: int = _KERNEL.TlsAlloc()
    _checked(key != _NO_THREAD_KEY)
    return key


def thread_value(key: int) -> int:
    return int(_KERNEL.TlsGetValue(key))


def set_thread_value(key: int, value: int) -> None:
    _checked(_KERNEL.TlsSetValue(key, c_void_p(value)))
