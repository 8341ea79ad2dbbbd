"""The calls of Windows' file API that Python does not wrap. `system.py` chooses them on Windows.

Files are opened for overlapped I/O, because Windows makes the transfers of any other handle one at a time.
Even small reads are unbuffered, because a file system may run a file's unbuffered reads one at a time while
any part of that file is in its cache.

Constants and structures have the names that they have in Windows' headers.
"""

import contextlib
import ctypes
import functools
import io
import os
from collections.abc import Callable, Iterator
from ctypes import c_int32, c_int64, c_ssize_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from pathlib import Path
from typing import Any

GENERIC_READ = 0x80000000
GENERIC_WRITE = 0x40000000
FILE_READ_ATTRIBUTES = 0x80
FILE_SHARE_READ = 1
FILE_SHARE_WRITE = 2
FILE_SHARE_DELETE = 4
CREATE_NEW = 1
OPEN_EXISTING = 3
FILE_FLAG_OVERLAPPED = 0x40000000
FILE_FLAG_NO_BUFFERING = 0x20000000
FILE_FLAG_DELETE_ON_CLOSE = 0x04000000
FSCTL_SET_SPARSE = 0x900C4
ERROR_HANDLE_EOF = 38
ERROR_IO_PENDING = 997
FileBasicInfo = 0

_INVALID_HANDLE = -1
_SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE
_SECTOR_NBYTES = 4096  # a multiple of any drive's sector
_BOUNCE_NBYTES = 256 << 10
_MAX_TRANSFER_NBYTES = 1 << 30  # A count has 32 bits.
_TICK_NS = 100
_TICKS_BEFORE_1970 = 11_644_473_600 * 10**7  # Windows counts from 1601.

_HANDLE = c_ssize_t
_TRANSFER = c_int32, _HANDLE, c_void_p, c_uint32, c_void_p, c_void_p
_SIGNATURES: dict[str, tuple[type, ...]] = {  # the result, and then the arguments
    "CloseHandle": (c_int32, _HANDLE),
    "CreateEventW": (_HANDLE, c_void_p, c_int32, c_int32, c_wchar_p),
    "CreateFileW": (_HANDLE, c_wchar_p, c_uint32, c_uint32, c_void_p, c_uint32, c_uint32, _HANDLE),
    "DeviceIoControl": (c_int32, _HANDLE, c_uint32, *(c_void_p, c_uint32) * 2, c_void_p, c_void_p),
    "GetFileInformationByHandleEx": (c_int32, _HANDLE, c_int32, c_void_p, c_uint32),
    "GetOverlappedResult": (c_int32, _HANDLE, c_void_p, c_void_p, c_int32),
    "ReOpenFile": (_HANDLE, _HANDLE, c_uint32, c_uint32, c_uint32),
    "ReadFile": _TRANSFER,
    "WriteFile": _TRANSFER,
}

_ctypes: Any = ctypes  # Type checkers on other systems do not know its functions for Windows.


class OVERLAPPED(ctypes.Structure):
    _fields_ = (
        ("Internal", c_uint64),
        ("InternalHigh", c_uint64),
        ("Offset", c_uint64),  # with `OffsetHigh`
        ("hEvent", _HANDLE),
    )


class FILE_BASIC_INFO(ctypes.Structure):
    _fields_ = (
        ("CreationTime", c_int64),
        ("LastAccessTime", c_int64),
        ("LastWriteTime", c_int64),
        ("ChangeTime", c_int64),
        ("FileAttributes", c_uint32),
    )


class UnbufferedFile(io.FileIO):
    """A file that bypasses the cache. It has no position, so only `read_at` and `write_at` work on it."""


@functools.cache
def kernel32() -> Any:
    library = _ctypes.WinDLL("kernel32", use_last_error=True)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
    return library


def handle_of(descriptor: int) -> int:
    return int(_msvcrt().get_osfhandle(descriptor))


def open_unbuffered(path: Path) -> UnbufferedFile:
    """Open a file for reading. Other programs may rename or delete it meanwhile, but not write to it.

    A write could go unseen, since Windows need not update a file's time until the writer closes it.
    """
    share = FILE_SHARE_READ | FILE_SHARE_DELETE
    handle = _create(path, GENERIC_READ, share, OPEN_EXISTING, FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING)
    return UnbufferedFile(_msvcrt().open_osfhandle(handle, os.O_RDONLY))


def create_temporary(path: Path) -> UnbufferedFile:
    flags = FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING | FILE_FLAG_DELETE_ON_CLOSE
    handle = _create(path, GENERIC_READ | GENERIC_WRITE, _SHARE_ALL, CREATE_NEW, flags)
    file = UnbufferedFile(_msvcrt().open_osfhandle(handle, os.O_RDWR), "r+")
    # Unless the file is sparse, a write far past its end first fills the gap with zeros. FAT has no choice.
    with contextlib.suppress(OSError):
        _complete(kernel32().DeviceIoControl, handle, FSCTL_SET_SPARSE, None, 0, None, 0)
    return file


def read_at(file: io.FileIO, offset: int, target: memoryview) -> int:
    """Read into `target`, which need not be aligned, and return the count."""
    handle = handle_of(file.fileno())
    address = _address_of(target)
    if not isinstance(file, UnbufferedFile) or _is_aligned(offset, address, target.nbytes):
        return _transfer(kernel32().ReadFile, handle, offset, address, target.nbytes)
    memory = ctypes.create_string_buffer(min(target.nbytes, _BOUNCE_NBYTES) + 3 * _SECTOR_NBYTES)
    bounce = _round_up(ctypes.addressof(memory))
    done = 0
    while done < target.nbytes:
        shift = (offset + done) % _SECTOR_NBYTES
        wanted = min(target.nbytes - done, _BOUNCE_NBYTES - shift)
        nbytes = _transfer(
            kernel32().ReadFile, handle, offset + done - shift, bounce, _round_up(shift + wanted)
        )
        count = min(max(nbytes - shift, 0), wanted)
        ctypes.memmove(address + done, bounce + shift, count)
        done += count
        if count < wanted:
            break
    return done


def write_at(file: io.FileIO, offset: int, source: memoryview) -> int:
    """Write from `source`, and return the count. What is not aligned goes through the cache."""
    handle = handle_of(file.fileno())
    address = _address_of(source)
    if not isinstance(file, UnbufferedFile) or _is_aligned(offset, address, source.nbytes):
        return _transfer(kernel32().WriteFile, handle, offset, address, source.nbytes)
    with _closing(kernel32().ReOpenFile(handle, GENERIC_WRITE, _SHARE_ALL, 0)) as buffered:
        return _transfer(kernel32().WriteFile, buffered, offset, address, source.nbytes)


def change_time_ns(file: Path | int) -> int:
    """Return what POSIX calls a file's ctime. On Windows, `os.stat` gives the time of creation for that."""
    information = FILE_BASIC_INFO()
    with contextlib.ExitStack() as handles:
        if isinstance(file, int):
            handle = handle_of(file)
        else:
            handle = _create(file, FILE_READ_ATTRIBUTES, _SHARE_ALL, OPEN_EXISTING, 0)
            handles.enter_context(_closing(handle))
        if not kernel32().GetFileInformationByHandleEx(
            handle, FileBasicInfo, ctypes.byref(information), ctypes.sizeof(information)
        ):
            raise _last_error()
    ticks: int = information.ChangeTime or information.LastWriteTime  # FAT keeps no time of change.
    return (ticks - _TICKS_BEFORE_1970) * _TICK_NS


@contextlib.contextmanager
def new_overlapped() -> Iterator[OVERLAPPED]:
    """Yield the record for one transfer at a time. Its own event tells that from the handle's others."""
    with _closing(kernel32().CreateEventW(None, True, False, None)) as event:
        yield OVERLAPPED(hEvent=event)


def _transfer(function: Callable[..., int], handle: int, offset: int, address: int, nbytes: int) -> int:
    return _complete(function, handle, address, min(nbytes, _MAX_TRANSFER_NBYTES), offset=offset)


def _complete(function: Callable[..., int], handle: int, *arguments: object, offset: int = 0) -> int:
    """Start an overlapped call, wait for its end, and return its count of bytes."""
    count = c_uint32()
    with new_overlapped() as overlapped:
        overlapped.Offset = offset
        record = ctypes.byref(overlapped)
        wait = functools.partial(kernel32().GetOverlappedResult, handle, record, ctypes.byref(count), True)
        _ctypes.set_last_error(0)
        try:
            has_begun = function(handle, *arguments, None, record) or _is_pending()
            if has_begun and wait():
                return count.value
        except BaseException:
            if _is_pending():  # After Ctrl-C, the system would go on writing to memory that has been freed.
                wait()
            raise
        if _ctypes.get_last_error() == ERROR_HANDLE_EOF:
            return 0
        raise _last_error()


def _is_pending() -> bool:
    return bool(_ctypes.get_last_error() == ERROR_IO_PENDING)


def _create(path: Path, access: int, share: int, disposition: int, flags: int) -> int:
    if "\0" in str(path):  # ctypes may end the name there.
        raise ValueError("embedded null character")
    handle: int = kernel32().CreateFileW(str(path), access, share, None, disposition, flags, 0)
    if handle == _INVALID_HANDLE:
        raise _last_error(path)
    return handle


@contextlib.contextmanager
def _closing(handle: int) -> Iterator[int]:
    """Close a new handle after the block, or raise the error of the call that failed to make it."""
    if handle in (0, _INVALID_HANDLE):
        raise _last_error()
    try:
        yield handle
    finally:
        kernel32().CloseHandle(handle)


def _last_error(path: Path | None = None) -> OSError:
    code = _ctypes.get_last_error()
    cause = _ctypes.FormatError(code).rstrip(". \r\n")  # Python's own errors have no full stop either.
    return OSError(0, cause, path and str(path), code)  # Python derives the errno and the subclass.


def _address_of(memory: memoryview) -> int:
    import numpy as np  # ctypes refuses memory that is read-only, and `offload --help` needs no numpy.

    return int(np.frombuffer(memory, np.uint8).ctypes.data)


def _is_aligned(*numbers: int) -> bool:
    return not any(number % _SECTOR_NBYTES for number in numbers)


def _round_up(number: int) -> int:
    return number + -number % _SECTOR_NBYTES


def _msvcrt() -> Any:
    import msvcrt

    return msvcrt
