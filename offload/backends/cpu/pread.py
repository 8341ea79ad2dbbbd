"""A read at an offset, for compiled code: POSIX's `pread`, or an overlapped `ReadFile` on Windows.

Each thread that reads has a block of int64 of its own, which it knows by address.
"""

import contextlib
import ctypes
from collections.abc import Iterator

import numpy as np

from offload import system, win32
from offload.backends.cpu.atomics import call_c, word_pointer
from offload.backends.cpu.jit import native
from offload.win32 import ERROR_IO_PENDING

# The fields of a thread's block. POSIX needs only the first.
_READ, _GET_LAST_ERROR, _GET_OVERLAPPED_RESULT, _OVERLAPPED, _COUNT = range(5)
_OFFSET_IN_OVERLAPPED = win32.OVERLAPPED.Offset.offset


@contextlib.contextmanager
def thread_block() -> Iterator[int]:
    block = np.zeros(_COUNT + 1, np.int64)
    with contextlib.ExitStack() as resources:
        if system.IS_WINDOWS:
            overlapped = resources.enter_context(win32.new_overlapped())
            block[_READ] = system.c_function("ReadFile")
            block[_GET_LAST_ERROR] = system.c_function("GetLastError")
            block[_GET_OVERLAPPED_RESULT] = system.c_function("GetOverlappedResult")
            block[_OVERLAPPED] = ctypes.addressof(overlapped)
        else:
            block[_READ] = system.c_function("pread")
        yield block.ctypes.data


def _read_on_posix(thread: int, descriptor: int, address: int, nbytes: int, offset: int) -> int:
    return int(call_c(word_pointer(thread)[_READ], descriptor, address, nbytes, offset))


def _read_on_windows(thread: int, handle: int, address: int, nbytes: int, offset: int) -> int:
    block = word_pointer(thread)
    overlapped = block[_OVERLAPPED]
    word_pointer(overlapped + _OFFSET_IN_OVERLAPPED)[0] = offset
    has_ended = call_c(block[_READ], handle, address, nbytes, 0, overlapped)
    if not has_ended and call_c(block[_GET_LAST_ERROR]) != ERROR_IO_PENDING:
        return -1
    # The count has 32 bits, and the other half of its word stays 0.
    if not call_c(block[_GET_OVERLAPPED_RESULT], handle, overlapped, thread + 8 * _COUNT, 1):
        return -1
    return int(block[_COUNT])


# This takes a descriptor from `system.native_descriptor`, and returns the count of bytes, or -1.
pread = native(_read_on_windows if system.IS_WINDOWS else _read_on_posix)
