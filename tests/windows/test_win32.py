"""Files through Windows' own calls.

Wine accepts unbuffered transfers that are not aligned, so these tests check the alignment themselves.
"""

import contextlib
import ctypes
import errno
import io
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import psutil
import pytest

from offload import OffloadError, system, win32
from offload.checkpoint.reader import RawReader
from offload.memory.disk import SpillFile

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it calls Win32")

BLOCK = system.IO_ALIGNMENT
DATA = np.random.default_rng(0).bytes(200 * BLOCK + 123)
# These are from the driver kit's ntifs.h.
FILE_MODE_INFORMATION = 16
NO_INTERMEDIATE_BUFFERING, SYNCHRONOUS_IO = 0x8, 0x30


def mode_of(handle):
    """Ask the kernel how a handle was opened."""
    status, mode = (ctypes.c_uint64 * 2)(), ctypes.c_uint32()
    query = ctypes.WinDLL("ntdll").NtQueryInformationFile
    assert query(ctypes.c_void_p(handle), status, ctypes.byref(mode), 4, FILE_MODE_INFORMATION) == 0
    return mode.value & (NO_INTERMEDIATE_BUFFERING | SYNCHRONOUS_IO)


@pytest.fixture(autouse=True)
def aligned_transfers(monkeypatch):
    def transfer(function, handle, *numbers, transfer=win32._transfer):
        assert not (mode_of(handle) & NO_INTERMEDIATE_BUFFERING and any(each % BLOCK for each in numbers))
        return transfer(function, handle, *numbers)

    monkeypatch.setattr(win32, "_transfer", transfer)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "poids é 模型").write_bytes(DATA)
    return path


def read(file, offset, nbytes):
    target = memoryview(system.map_memory(nbytes))
    return bytes(target[: system.read_at(file, offset, target)])


def read_all(reader, path):
    target = memoryview(bytearray(len(DATA)))
    reader.read(path, 0, target)
    return target


def test_every_handle_is_unbuffered_and_takes_transfers_in_parallel(path):
    for file in system.open_direct(path), system.open_random_access(path), system.open_temporary(path.parent):
        with file:
            assert mode_of(system.native_descriptor(file)) == NO_INTERMEDIATE_BUFFERING
    with io.FileIO(path) as file:
        assert mode_of(system.native_descriptor(file)) & SYNCHRONOUS_IO


@pytest.mark.parametrize("offset", [0, 1, BLOCK, 70 * BLOCK - 1, len(DATA) - 1, len(DATA), 300 * BLOCK])
def test_a_read_of_any_size_from_any_offset(path, offset):
    with system.open_random_access(path) as file:
        for nbytes in 1, BLOCK, BLOCK + 1, 130 * BLOCK + 7, 256 * BLOCK:
            assert read(file, offset, nbytes) == DATA[offset : offset + nbytes]


def test_threads_share_a_file(path):
    offsets = range(0, len(DATA), 1001)
    with system.open_direct(path) as file, ThreadPoolExecutor(8) as threads:
        assert b"".join(threads.map(lambda offset: read(file, offset, 1001), offsets)) == DATA


def test_an_interrupted_read_ends_before_its_memory_is_freed(path, monkeypatch):
    def interrupt(*arguments):
        is_pending.append(not start(*arguments))
        raise KeyboardInterrupt

    def wait(*arguments):
        waits.append(get_result(*arguments))

    is_pending, waits = [], []
    start, get_result = win32.kernel32().ReadFile, win32.kernel32().GetOverlappedResult
    monkeypatch.setattr(win32.kernel32(), "ReadFile", interrupt)
    monkeypatch.setattr(win32.kernel32(), "GetOverlappedResult", wait)
    with system.open_direct(path) as file, pytest.raises(KeyboardInterrupt):
        read(file, 0, BLOCK)
    assert list(map(bool, waits)) == [True] * is_pending[0]


@pytest.mark.parametrize(("offset", "nbytes"), [(0, BLOCK), (5 << 30, 2 * BLOCK), (700, 900)])
def test_the_spill_file_keeps_what_was_written_and_leaves_nothing(tmp_path, offset, nbytes):
    memory = memoryview(system.map_memory(nbytes))
    with contextlib.closing(SpillFile(tmp_path)) as file:
        for data in DATA[:nbytes], DATA[-nbytes:]:
            memory[:] = data
            file.write(offset, memory)
            memory[:] = bytes(nbytes)
            file.read(offset, memory, nbytes)
            assert memory == data
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", ["renamed", "deleted"])
def test_an_open_file_may_give_its_name_to_another(path, how):
    with contextlib.closing(RawReader([path])) as reader:
        stamps = dict(reader._stamps)
        path.rename(path.with_name("old")) if how == "renamed" else system.delete_file(path)
        path.write_bytes(bytes(len(DATA)))
        os.utime(path, ns=(stamps[path].mtime_ns,) * 2)
        assert read_all(reader, path) == DATA
        with pytest.raises(OffloadError, match="was changed"):  # Only its file id tells it from the old one.
            RawReader([path], stamps)
    assert {each.name for each in path.parent.iterdir()} - {"old"} == {path.name}


def test_an_open_file_cannot_be_written_to(path):
    with contextlib.closing(RawReader([path])) as reader:
        with pytest.raises(PermissionError):
            path.open("r+b")
        assert read_all(reader, path) == DATA
    with path.open("r+b"), pytest.raises(OffloadError, match=r"Cannot open .*poids é.*: \w"):
        RawReader([path])


def test_errors_have_pythons_types(path):
    with pytest.raises(FileNotFoundError) as raised:
        system.open_direct(path.with_name("gone"))
    assert raised.value.errno == errno.ENOENT and raised.value.filename.endswith("gone")
    with pytest.raises(PermissionError):
        system.open_direct(path.parent)
    with pytest.raises(OSError, match="weights"):
        system.open_temporary(path.parent / "weights?")


def test_the_time_of_change_follows_a_write_that_hides_itself(path):
    before, status = system.change_time_ns(path), path.stat()
    assert abs(before / 1e9 - time.time()) < 60
    time.sleep(0.05)
    path.write_bytes(DATA[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with system.open_direct(path) as file:
        assert system.change_time_ns(file.fileno()) == system.change_time_ns(path) > before


def test_no_handle_is_left_open(path):
    def use():
        with system.open_temporary(path.parent) as file:
            system.write_at(file, 1, memoryview(b"abc"))
            assert read(file, 2, 9) == b"bc" and system.change_time_ns(path)

    def free_handle():
        with win32.new_overlapped() as overlapped:
            return overlapped.hEvent

    use()
    first = free_handle()
    for _ in range(200):
        use()
    assert free_handle() < first + 400  # Handles are multiples of 4, and freed ones are given out again.


def test_a_pipe_whose_reader_has_gone():
    reading, writing = os.pipe()
    os.close(reading)
    with io.FileIO(writing, "w") as pipe, pytest.raises(OSError) as raised:
        pipe.write(b"x")
    assert system.is_broken_pipe(raised.value)


def test_dates_and_memory():
    assert system.format_time(datetime(2025, 3, 7), "%-d %%-d %Y") == "7 %-d 2025"
    assert 10 << 20 < system.resident_nbytes() <= system.peak_resident_nbytes() + (1 << 20)
    assert system.max_pinned_nbytes() < psutil.virtual_memory().total / 2
    assert 1 <= system.usable_cores() <= os.cpu_count()
