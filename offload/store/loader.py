"""The threads that read units from disk, in the order asked."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from queue import SimpleQueue

from offload.checkpoint import Reader
from offload.device import Array, Device, Event
from offload.sizes import MIB
from offload.spec.model import Unit
from offload.spec.placement import extent
from offload.spec.tensors import TensorInfo
from offload.trace import Trace

# Enough in flight that the drive's queue stays full while every core computes.
_NUM_THREADS, _READ_NBYTES = 8, 32 * MIB
_ASSUMED_BYTES_PER_S = 1e9  # until a read has been timed


@dataclass(frozen=True)
class Load:
    """A unit on its way into memory."""

    data: tuple[Array, ...]  # each matrix's bytes, as [rows, bytes of a row]
    reads: list[Future[None]]

    @property
    def complete(self) -> bool:
        return all(read.done() and not read.cancelled() and not read.exception() for read in self.reads)

    def ready(self, timeout_s: float) -> bool:
        """Whether `wait` would now return, or raise, at once."""
        return not wait(self.reads, timeout_s).not_done

    def wait(self) -> None:
        """Raises what a reader thread met."""
        for read in self.reads:
            read.result()


class Loader:
    """Its threads are daemons: an executor's would finish every queued read before Python could exit."""

    def __init__(self, reader: Reader, device: Device, trace: Trace) -> None:
        self.nbytes_read = 0
        self._reader, self._device, self._trace = reader, device, trace
        self._lock = threading.Lock()
        self._num_reading = 0
        self._busy_s = self._counted_to = 0.0
        self._queue: SimpleQueue[tuple[Future[None], Callable[[], None]] | None] = SimpleQueue()
        self._unfinished: deque[Future[None]] = deque()
        self._threads = [
            threading.Thread(target=self._serve, name=f"offload-read-{n}", daemon=True)
            for n in range(_NUM_THREADS)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def bytes_per_s(self) -> float:
        """Over the time that any read was under way."""
        with self._lock:
            return (
                self.nbytes_read / self._busy_s if self.nbytes_read and self._busy_s else _ASSUMED_BYTES_PER_S
            )

    def load(self, unit: Unit, target: Array, after: Event) -> Load:
        """Start reading `unit` into the start of `target`, which is in use until `after`."""
        while self._unfinished and self._unfinished[0].done():
            self._unfinished.popleft()
        data, reads = [], []
        for tensor in (linear.weight for linear in unit.linears):
            blocks = extent(tensor)
            span, target = target[: len(blocks)], target[len(blocks) :]
            data.append(span[tensor.offset - blocks.start :][: tensor.nbytes].reshape(tensor.shape[0], -1))
            for start in range(0, len(blocks), _READ_NBYTES):
                read, piece = Future[None](), span[start : start + _READ_NBYTES]
                reads.append(read)
                self._unfinished.append(read)
                self._queue.put(
                    (read, functools.partial(self._read, tensor, blocks.start + start, piece, after))
                )
        return Load(tuple(data), reads)

    def drain(self) -> None:
        """Drop the reads that have not begun and wait for the others. Afterwards nothing writes to memory."""
        wait([read for read in self._unfinished if not read.cancel()])

    def close(self) -> None:
        for read in self._unfinished:
            read.cancel()
        for _ in self._threads:
            self._queue.put(None)
        if threading.current_thread() not in self._threads:  # the garbage collector may close it from any
            for thread in self._threads:
                thread.join()

    def _serve(self) -> None:
        while job := self._queue.get():
            read, perform = job
            if read.set_running_or_notify_cancel():
                try:
                    perform()
                except Exception as error:
                    read.set_exception(error)
                else:
                    read.set_result(None)

    def _read(self, tensor: TensorInfo, offset: int, piece: Array, after: Event) -> None:
        self._device.wait(after)
        nbytes, start = min(len(piece), tensor.offset + tensor.nbytes - offset), time.perf_counter()
        self._account(num_reading=+1)
        try:
            self._reader.read_direct(tensor.path, offset, memoryview(piece), nbytes)
        finally:
            self._account(num_reading=-1, nbytes=nbytes)
        self._trace.add("read", tensor.name, start, bytes=nbytes)

    def _account(self, num_reading: int, nbytes: int = 0) -> None:
        with self._lock:
            now = time.perf_counter()
            if self._num_reading:
                self._busy_s += now - self._counted_to
            self._counted_to = now
            self._num_reading += num_reading
            self.nbytes_read += nbytes
