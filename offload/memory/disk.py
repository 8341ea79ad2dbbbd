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

# Enough in flight that the drive's own queue stays full while every core computes.
_NUM_THREADS, _PIECE_NBYTES = 8, 32 * MIB
_JOB_NBYTES = 2 * MIB  # smaller copies share a job, since handing one to a thread holds up the compute thread


class Drive(Queue, Protocol):
    nbytes_read: int

    def withdraw(self, event: QueueEvent) -> bool:
        """Drop what has not begun of the transfers that it records. Returns whether there was any."""


class _Transfers:
    def __init__(self, pieces: Sequence[Future[None]]) -> None:
        self._pieces = pieces

    def withdraw(self) -> bool:
        before, self._pieces = self._pieces, [piece for piece in reversed(self._pieces) if not piece.cancel()]
        return len(self._pieces) < len(before)

    def query(self) -> bool:
        return all(piece.done() for piece in self._pieces)

    def synchronize(self) -> None:
        for piece in self._pieces:
            piece.result()


class DriveQueue:
    """Its threads are daemons: an executor's would finish every queued read before Python could exit."""

    def __init__(self, name: str, trace: Trace) -> None:
        self.nbytes_read = 0
        self._name, self._trace = name, trace
        self._lock = threading.Lock()
        self._jobs: SimpleQueue[tuple[Future[None], Callable[[], None]] | None] = SimpleQueue()
        self._unfinished: deque[Future[None]] = deque()
        self._after: list[QueueEvent] = []
        self._unrecorded: list[Future[None]] = []
        self._gathered: list[tuple[Array, Array]] = []
        self._gathered_nbytes = 0
        self._threads: list[threading.Thread] = []

    def copy(self, target: Array, source: Array) -> None:
        """A small one may wait for `record`."""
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
        pieces, self._unrecorded, self._after = self._unrecorded, [], []
        return _Transfers(pieces)

    def withdraw(self, event: QueueEvent) -> bool:
        assert isinstance(event, _Transfers)
        return event.withdraw()

    def drain(self) -> None:
        self.record()
        wait([piece for piece in self._unfinished if not piece.cancel()])

    def traced(self, category: str, name: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()  # each thread records its own pieces

    def close(self) -> None:
        for piece in self._unfinished:
            piece.cancel()
        for _ in self._threads:
            self._jobs.put(None)
        if threading.current_thread() not in self._threads:  # the garbage collector may close it from any
            for thread in self._threads:
                thread.join()

    def _submit(self) -> None:
        self._start_threads()
        while self._unfinished and self._unfinished[0].done():
            self._unfinished.popleft()
        piece, copies, self._gathered, self._gathered_nbytes = Future[None](), self._gathered, [], 0
        self._unfinished.append(piece)
        self._unrecorded.append(piece)
        self._jobs.put((piece, functools.partial(self._perform, copies, (*self._after,))))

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
            del job, piece, perform  # or an idle thread would keep an arena alive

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


# The file that holds KV cache and activations on disk.


_SPARE_NBYTES = 256 * MIB  # a spill never plans on the last of a disk


def spill_room(folder: Path, *, chosen: bool) -> int:
    """How much may be spilled there. A folder that is of no use is an error only if the user chose it."""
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
    """Made at the first write. The system deletes it when the process ends, however that happens."""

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
            file, done = self._open(), 0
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
