"""The disk tier: a queue of reads and writes that threads carry out, and the file that memory spills to."""

import contextlib
import errno
import functools
import io
import shutil
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

from offload import system
from offload.errors import OffloadError, UsageError, cause_of
from offload.ops.device import Array, FileSpan, Queue, QueueEvent
from offload.sizes import MIB
from offload.trace import Trace

# This much in flight keeps the drive's own queue full while every core computes.
_NUM_THREADS = 8
_PIECE_NBYTES = 32 * MIB
_JOB_NBYTES = 2 * MIB  # Smaller copies share a job, since handing one to a thread holds up the computing.
_SPARE_NBYTES = 256 * MIB  # A plan never spills into the last of a disk's room.


class Drive(Queue, Protocol):
    nbytes_read: int

    def withdraw(self, event: QueueEvent) -> bool:
        """Cancel those of the event's transfers that have not begun, and return whether there were any."""


class _Transfers:
    def __init__(self, pieces: Sequence[Future[None]]) -> None:
        self._pieces = pieces

    def withdraw(self) -> bool:
        num_before = len(self._pieces)
        self._pieces = [piece for piece in reversed(self._pieces) if not piece.cancel()]
        return len(self._pieces) < num_before

    def query(self) -> bool:
        return all(piece.done() for piece in self._pieces)

    def synchronize(self) -> None:
        for piece in self._pieces:
            piece.result()


class DriveQueue:
    """Threads start its transfers in order. They are daemons, so that exiting does not wait for the reads."""

    def __init__(self, name: str, trace: Trace) -> None:
        self.nbytes_read = 0
        self._name = name
        self._trace = trace
        self._lock = threading.Lock()
        self._jobs: SimpleQueue[tuple[Future[None], Callable[[], None]] | None] = SimpleQueue()
        self._unfinished: deque[Future[None]] = deque()
        self._after: list[QueueEvent] = []
        self._unrecorded: list[Future[None]] = []
        self._gathered: list[tuple[Array, Array]] = []
        self._gathered_nbytes = 0
        self._threads: list[threading.Thread] = []

    def copy(self, target: Array, source: Array) -> None:
        """A small copy may not start until `record` is called."""
        if len(source) > _PIECE_NBYTES:
            for start in range(0, len(source), _PIECE_NBYTES):
                self.copy(target[start : start + _PIECE_NBYTES], source[start : start + _PIECE_NBYTES])
            return
        self._gathered.append((target, source))
        self._gathered_nbytes += len(source)
        if self._gathered_nbytes >= min(_JOB_NBYTES, _PIECE_NBYTES):
            self._submit()

    def wait(self, event: QueueEvent) -> None:
        self._after.append(event)

    def record(self) -> QueueEvent:
        if self._gathered:
            self._submit()
        event = _Transfers(self._unrecorded)
        self._unrecorded = []
        self._after = []
        return event

    def withdraw(self, event: QueueEvent) -> bool:
        assert isinstance(event, _Transfers)
        return event.withdraw()

    def drain(self) -> None:
        self.record()
        wait([piece for piece in self._unfinished if not piece.cancel()])

    def traced(self, category: str, name: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()  # Each thread records its own pieces.

    def close(self) -> None:
        for piece in self._unfinished:
            piece.cancel()
        for _ in self._threads:
            self._jobs.put(None)
        if threading.current_thread() not in self._threads:  # The garbage collector may run on any thread.
            for thread in self._threads:
                thread.join()

    def _submit(self) -> None:
        self._start_threads()
        while self._unfinished and self._unfinished[0].done():
            self._unfinished.popleft()
        piece = Future[None]()
        self._unfinished.append(piece)
        self._unrecorded.append(piece)
        self._jobs.put((piece, functools.partial(self._perform, self._gathered, (*self._after,))))
        self._gathered = []
        self._gathered_nbytes = 0

    def _start_threads(self) -> None:
        while len(self._threads) < _NUM_THREADS:
            name = f"offload-{self._name}-{len(self._threads)}"
            thread = threading.Thread(target=self._serve, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        while job := self._jobs.get():
            piece, perform = job
            if piece.set_running_or_notify_cancel():
                try:
                    perform()
                except Exception as error:
                    piece.set_exception(error)
                else:
                    piece.set_result(None)
            del job, piece, perform  # An idle thread must not keep an arena alive.

    def _perform(self, copies: Sequence[tuple[Array, Array]], after: Sequence[QueueEvent]) -> None:
        for event in after:
            event.synchronize()
        for target, source in copies:
            self._move(target, source)

    def _move(self, target: Array, source: Array) -> None:
        if isinstance(source, FileSpan):
            with self._trace.span("read", source.name, bytes=len(source)):
                source.file.read(source.offset, memoryview(target), len(source))
            with self._lock:
                self.nbytes_read += len(source)
        else:
            with self._trace.span("write", target.name, bytes=len(source)):
                target.file.write(target.offset, memoryview(source))


def spill_room(folder: Path, *, chosen: bool) -> int:
    """Return how much may be spilled to a folder. An unusable one is an error only if the user chose it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        system.open_temporary(folder).close()
        if system.mount_of(folder)[1] not in ("tmpfs", "ramfs", "devtmpfs"):
            return max(shutil.disk_usage(folder).free - _SPARE_NBYTES, 0)
        cause = "its files are kept in RAM"
    except (OSError, ValueError) as error:
        cause = cause_of(error)
    if chosen:
        raise UsageError(f"Cannot offload to {folder}: {cause}. Give --offload-dir a folder on a drive.")
    return 0


class SpillFile:
    """Holds KV cache and activations. It is made on first use, and deleted however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: io.FileIO | None = None
        self._direct = False
        self._lock = threading.Lock()

    def read(self, offset: int, target: memoryview, nbytes: int) -> None:
        self._transfer(system.read_at, offset, target[:nbytes])

    def write(self, offset: int, source: memoryview) -> None:
        self._transfer(system.write_at, offset, source)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _transfer(
        self, call: Callable[[io.FileIO, int, memoryview], int], offset: int, memory: memoryview
    ) -> None:
        try:
            file = self._open()
            done = 0
            while done < len(memory):
                was_direct = self._direct
                try:
                    count = call(file, offset + done, memory[done:])
                except OSError as error:
                    if error.errno != errno.EINVAL or not was_direct:
                        raise
                    system.set_direct(file, False)
                    self._direct = False
                    continue
                if count == 0:
                    raise OSError(errno.EIO, "it was cut short")
                done += count
            if not self._direct:
                system.drop_page_cache(file, offset, len(memory))
        except OSError as error:
            raise OffloadError(
                f"The spill file in {self._folder} failed: {error.strerror}. Make room on that drive, "
                "choose another with --offload-dir, or allow more memory."
            ) from error

    def _open(self) -> io.FileIO:
        with self._lock:
            if self._file is None:
                self._file = system.open_temporary(self._folder)
                with contextlib.suppress(OSError):
                    system.set_direct(self._file, True)
                    self._direct = True
            return self._file
