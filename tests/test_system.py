"""The Windows and macOS forms, run against stand-ins for those systems' calls."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from offload import system
from tests import tiny
from tests.rig import run_logits, streaming

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other tests run the real forms there")


@pytest.fixture
def windows(monkeypatch):
    flags = []

    def create_file(name, access, share, security, disposition, attributes, template):
        flags.append(attributes)
        return os.open(name, os.O_RDONLY)

    monkeypatch.setattr(system, "_PLATFORM", "win32")
    monkeypatch.setattr("ctypes.WinDLL", lambda _: SimpleNamespace(CreateFileW=create_file), raising=False)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(open_osfhandle=lambda handle, _: handle))
    for name in ("preadv", "posix_fadvise", "O_DIRECT", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    return flags


def test_windows_streams_the_same_logits(llama_folder, request):
    expected = run_logits(llama_folder, tiny.random_ids(20))
    flags = request.getfixturevalue("windows")
    np.testing.assert_array_equal(
        run_logits(llama_folder, tiny.random_ids(20), change=streaming(range(7), 2)), expected
    )
    assert flags == [0x20000000]  # FILE_FLAG_NO_BUFFERING
    assert system.usable_cores() >= 1


def test_windows_threads_share_a_file_without_pread(windows, tmp_path):
    (tmp_path / "file").write_bytes(np.arange(5000, dtype=np.int64).tobytes())

    def read(index):
        system.read_at(file, 8 * index, memoryview(target := bytearray(8)))
        return int.from_bytes(target, "little")

    with system.open_direct(tmp_path / "file") as file, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(read, range(5000))) == list(range(5000))


def test_macos_turns_caching_off(monkeypatch, tmp_path):
    calls = []
    (tmp_path / "file").write_bytes(b"abc")
    monkeypatch.setattr(system, "_PLATFORM", "darwin")
    monkeypatch.setattr("fcntl.fcntl", lambda _, *arguments: calls.append(arguments))
    with system.open_direct(tmp_path / "file") as file:
        assert file.read() == b"abc" and calls == [(48, 1)]  # F_NOCACHE
