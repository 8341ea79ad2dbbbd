import contextlib
import errno
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from offload import ModelError, OffloadError, system
from offload.backends.cpu.device import CpuDevice
from offload.checkpoint.reader import Reader
from offload.trace import Trace

CONTENT = np.random.default_rng(0).bytes(3 * 4096 + 123)  # ends off the block size


@pytest.fixture
def path(tmp_path):
    (tmp_path / "weights").write_bytes(CONTENT)
    return tmp_path / "weights"


def read_tail(path, offset=4096, nbytes=2 * 4096 + 123, times=1):
    with contextlib.closing(Reader([path])) as reader:
        for _ in range(times):
            target = CpuDevice(Trace()).arena(3 * 4096)
            reader.read_direct(path, offset, memoryview(target), nbytes)
    return target[:nbytes].tobytes()


def refuse(*_):
    raise OSError(errno.EINVAL, "Invalid argument")


def test_reads_to_an_unaligned_end(path):
    assert read_tail(path) == CONTENT[4096:]


def test_offsets_past_4_gib(path):
    with path.open("r+b") as file:
        file.seek(5 << 30)
        file.write(CONTENT)
    assert read_tail(path, (5 << 30) + 4096) == CONTENT[4096:]


@pytest.mark.parametrize("when", ["open", "read"])
def test_refused_direct_io_falls_back_with_one_notice(path, monkeypatch, caplog, when):
    read_at, direct = system.read_at, []

    def open_direct(path):
        direct.append(system.open_random_access(path))
        return direct[-1]

    monkeypatch.setattr(system, "open_direct", refuse if when == "open" else open_direct)
    monkeypatch.setattr(
        system, "read_at", lambda file, *rest: (refuse if file in direct else read_at)(file, *rest)
    )
    assert read_tail(path, times=3) == CONTENT[4096:]
    assert len(caplog.messages) == 1 and "plain reads" in caplog.text


def test_short_reads_are_continued(path, monkeypatch):
    read_at = system.read_at
    monkeypatch.setattr(
        system, "read_at", lambda file, offset, target: min(read_at(file, offset, target), 1000)
    )
    assert read_tail(path) == CONTENT[4096:]


def test_a_failing_drive_is_an_error_not_a_fallback(path, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with (
        contextlib.closing(Reader([path])) as reader,
        pytest.raises(OffloadError, match="weights failed: Input/output"),
    ):
        caplog.clear()
        monkeypatch.setattr(system, "read_at", fail)
        reader.read_direct(path, 0, memoryview(CpuDevice(Trace()).arena(4096)), 4096)
    assert not caplog.messages


def test_a_file_that_shrank_or_vanished_is_named(path):
    os.truncate(path, 5000)
    with pytest.raises(OffloadError, match="weights was cut short"):
        read_tail(path)
    with pytest.raises(ModelError, match=r"Cannot open .*gone"):
        Reader([path, path.with_name("gone")])


def test_rows_are_whole_despite_short_reads_and_a_missing_one_is_an_error(path, monkeypatch):
    read_at = system.read_at
    monkeypatch.setattr(system, "read_at", lambda file, offset, target: read_at(file, offset, target[:7]))
    rows = [bytearray(50) for _ in range(3)]
    with contextlib.closing(Reader([path])) as reader:
        reader.read_rows(path, [9000, 3, 9000], [*map(memoryview, rows)])
        assert rows == [CONTENT[9000:9050], CONTENT[3:53], CONTENT[9000:9050]] and reader.nbytes_read == 150
        with pytest.raises(OffloadError, match="weights"):
            reader.read_rows(path, [3, 3, len(CONTENT) - 20], [*map(memoryview, rows)])
        if not system.IS_WINDOWS:  # which refuses the write
            os.truncate(path, 9020)
            with pytest.raises(OffloadError, match="weights"):
                reader.read_rows(path, [3, 3, 9000], [*map(memoryview, rows)])


_MANY_SHARDS = """
import logging, resource, sys
from pathlib import Path
from offload import ModelError, system
from offload.checkpoint.reader import Reader

logging.basicConfig()
system.open_direct = system.open_random_access  # so that it is the same on any file system
folder, soft, hard = sys.argv[1], *map(int, sys.argv[2:])
paths = sorted(Path(folder).iterdir())
resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
try:
    reader = Reader(paths)
except ModelError as error:
    sys.exit(str(error))
others = [paths[0].open() for _ in range(40)]
target = memoryview(bytearray(4096))
for path in paths:
    reader.read_direct(path, 0, target, 3)
    assert target[:3] == path.name.encode()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
@pytest.mark.parametrize(
    ("soft", "hard", "status", "message"),
    [
        (256, 1024, 0, "^$"),
        (256, 256, 0, "131 files with plain reads"),
        (128, 128, 1, "131 files.*ulimit -n"),
    ],
)
def test_more_shards_than_half_the_limit_on_open_files(tmp_path, soft, hard, status, message):
    for number in range(131):
        (tmp_path / f"{number:03}").write_text(f"{number:03}")
    command = [sys.executable, "-c", _MANY_SHARDS, tmp_path, str(soft), str(hard)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status and re.search(message, result.stderr), result.stderr
