"""The drive's queue gives the file's bytes or an error, by io_uring, by threads and by Python alike."""

import contextlib
import os
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from offload import OffloadError, system
from offload.backends.cpu import drive, read_queue, uring
from offload.backends.cpu.device import CpuDevice
from offload.checkpoint.reader import RawReader
from offload.ops.device import FileSpan
from offload.ops.reads import BY_PYTHON
from offload.trace import Trace

BLOCK = system.IO_ALIGNMENT
DATA = np.random.default_rng(0).integers(0, 256, 400 * BLOCK + 100, np.uint8)


def has_ring():
    try:
        uring.Ring(1).close()
    except OSError:
        return False
    return True


def refuse(*_):
    raise PermissionError


@pytest.fixture(params=["ring", "threads", "python"])
def way(request, monkeypatch):
    if request.param == "ring" and not has_ring():
        pytest.skip("this system has no io_uring")
    if request.param != "ring":
        monkeypatch.setattr(system, "linux_call", refuse)
    if request.param == "python":  # as where direct I/O is refused
        monkeypatch.setattr(RawReader, "descriptor", lambda *_: BY_PYTHON)
    return request.param


@pytest.fixture
def python_offsets(monkeypatch):
    offsets, read_direct = [], RawReader.read_direct

    def read(reader, path, offset, *others):
        offsets.append(offset)
        read_direct(reader, path, offset, *others)

    monkeypatch.setattr(RawReader, "read_direct", read)
    return offsets


@pytest.fixture
def opened(tmp_path, way):
    path = tmp_path / "weights"
    path.write_bytes(DATA)
    os.utime(path, (1e9, 1e9))
    with (
        contextlib.closing(RawReader([path])) as reader,
        contextlib.closing(drive.DriveQueue("test", Trace())) as queue,
    ):
        if way != "python" and reader.descriptor(path, 0, 1) == BY_PYTHON:
            pytest.skip("this file system refuses direct reads")
        memory = CpuDevice(Trace()).arena(401 * BLOCK)
        memory[:] = 0  # or the threads would make every read
        yield queue, reader.file(path), memory


def read_blocks(queue, file, memory, blocks):
    for start in (BLOCK * block for block in blocks):
        queue.copy(
            memory[start : start + BLOCK], FileSpan(file, start, min(BLOCK, len(DATA) - start), "block")
        )
    return queue.record()


def test_more_reads_than_the_ring_holds_and_one_that_ends_with_the_file(opened, way, python_offsets):
    queue, file, memory = opened
    for _ in range(3):
        memory[:] = 0
        events = [read_blocks(queue, file, memory, range(first, 401, 4)) for first in range(4)]
        for event in reversed(events):
            event.synchronize()
        np.testing.assert_array_equal(memory[: len(DATA)], DATA)
    assert queue.nbytes_read == queue.nbytes_by_descriptor + file.reader.nbytes_read == 3 * len(DATA)
    assert len(python_offsets) == (3 * 401 if way == "python" else 0)
    assert bool(queue._block[read_queue.RING]) == (way == "ring")


@pytest.mark.parametrize("way", ["ring"], indirect=True)
def test_the_ring_needs_no_thread_but_leaves_them_new_pages(opened, monkeypatch):
    queue, file, memory = opened
    monkeypatch.setattr(drive, "_NUM_THREADS", 0)
    read_blocks(queue, file, memory, range(9)).synchronize()
    np.testing.assert_array_equal(memory[: 9 * BLOCK], DATA[: 9 * BLOCK])
    event = read_blocks(queue, file, CpuDevice(Trace()).arena(BLOCK), [0])
    assert queue.withdraw(event)


def test_a_long_queue_advances_while_nobody_asks(opened):
    queue, file, memory = opened
    read_blocks(queue, file, memory, range(400))
    for _ in range(9000):
        if np.array_equal(memory[: 400 * BLOCK], DATA[: 400 * BLOCK]):
            return
        threading.Event().wait(0.001)
    pytest.fail("the reads stopped")


def test_python_makes_a_read_whose_system_call_fails(opened, python_offsets, monkeypatch):
    queue, file, memory = opened
    descriptor = RawReader.descriptor
    monkeypatch.setattr(
        RawReader, "descriptor", lambda *span: 1 << 30 if span[2] == 7 * BLOCK else descriptor(*span)
    )
    read_blocks(queue, file, memory, range(401)).synchronize()
    np.testing.assert_array_equal(memory[: len(DATA)], DATA)
    assert 7 * BLOCK in python_offsets


@pytest.mark.skipif(system.IS_WINDOWS, reason="Windows refuses the write")
@pytest.mark.parametrize("harm", ["cut short", "changed"])
def test_a_file_that_was_harmed_is_named(opened, harm):
    queue, file, memory = opened
    with file.path.open("r+b") as stream:
        stream.truncate(5 * BLOCK + 9) if harm == "cut short" else stream.write(b"x")
    event = read_blocks(queue, file, memory, range(3, 9))
    for _ in range(2):
        with pytest.raises(OffloadError, match=f"weights was {harm}"):
            event.synchronize()


def test_reads_outlast_the_thread_that_began_them(opened):
    queue, file, memory = opened
    events = []
    thread = threading.Thread(target=lambda: events.append(read_blocks(queue, file, memory, range(401))))
    thread.start()
    thread.join()
    events[0].synchronize()
    np.testing.assert_array_equal(memory[: len(DATA)], DATA)


class SlowFile:
    def __init__(self):
        self.offsets, self.has_begun, self.may_end = [], threading.Event(), threading.Event()

    def descriptor(self, offset, nbytes):
        return BY_PYTHON

    def read(self, offset, target, nbytes):
        self.has_begun.set()
        assert self.may_end.wait(9)
        self.offsets.append(offset)


@pytest.fixture
def three_slow_reads(monkeypatch):
    """The first has begun."""
    monkeypatch.setattr(drive, "_NUM_THREADS", 1)
    file, events = SlowFile(), []
    with contextlib.closing(drive.DriveQueue("test", Trace())) as queue:
        for offset in range(3):
            queue.copy(np.empty(1, np.uint8), FileSpan(file, offset, 1, "test"))
            events.append(queue.record())
        assert file.has_begun.wait(9)
        yield queue, file, events


def test_a_read_that_has_not_begun_can_be_withdrawn(three_slow_reads):
    queue, file, events = three_slow_reads
    assert [queue.withdraw(event) for event in events[:2]] == [False, True]
    assert [event.query() for event in events] == [False, True, False]
    file.may_end.set()
    for event in events:
        event.synchronize()
    assert file.offsets == [0, 2]


def test_a_copy_is_not_withdrawn_while_part_of_it_is_in_flight(monkeypatch):
    monkeypatch.setattr(drive, "_NUM_THREADS", 1)
    monkeypatch.setattr(drive, "_SHARED_NBYTES", 1)
    file = SlowFile()
    with contextlib.closing(drive.DriveQueue("test", Trace())) as queue:
        for offset in range(2):
            queue.copy(np.empty(1, np.uint8), FileSpan(file, offset, 1, "test"))
        event = queue.record()
        assert file.has_begun.wait(9) and not queue.withdraw(event)
        file.may_end.set()
        event.synchronize()
    assert file.offsets == [0, 1]


def test_no_thread_waits_for_a_read_that_may_need_one(opened, monkeypatch):
    queue, file, memory = opened
    monkeypatch.setattr(drive, "_NUM_THREADS", 1)
    for _ in range(50):
        queue.copy(memory[:BLOCK], FileSpan(file, 401 * BLOCK, BLOCK, "past the end"))
        first = queue.record()
        with pytest.raises(OffloadError, match="cut short"):
            queue.wait(first)
            read_blocks(queue, file, memory, [0]).synchronize()


def test_a_closed_queue_starts_no_read(opened):
    """At exit, a daemon thread's sweep may go on after its ring has been unmapped."""
    queue, file, memory = opened
    read_blocks(queue, file, memory, [1]).synchronize()
    queue.close()
    assert not read_blocks(queue, file, memory, [0]).query() and not memory[:BLOCK].any()


def test_draining_waits_for_what_has_begun_and_drops_the_rest(three_slow_reads):
    queue, file, events = three_slow_reads
    threading.Timer(0.05, file.may_end.set).start()
    queue.drain()
    assert file.offsets == [0]
    events[0].synchronize()
    with pytest.raises(CancelledError):
        events[1].synchronize()


def test_a_read_follows_the_event_that_it_waited_for(opened, three_slow_reads):
    queue, file, memory = opened
    _, slow_file, (first, *_) = three_slow_reads
    queue.wait(first)
    event = read_blocks(queue, file, memory, [0])
    threading.Event().wait(0.02)
    assert not event.query() and not memory.any()
    slow_file.may_end.set()
    event.synchronize()
    np.testing.assert_array_equal(memory[:BLOCK], DATA[:BLOCK])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_closes_the_queue_takes_no_result_from_its_parent(opened):
    queue, file, memory = opened
    event = read_blocks(queue, file, memory, range(401))
    if not (child := os.fork()):
        queue.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    event.synchronize()
    assert queue.nbytes_read == len(DATA)
