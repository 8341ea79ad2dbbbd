"""The threads that read units from disk, in the order asked."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

from offload.checkpoint import Reader
from offload.device import Array, Device, Event
from offload.sizes import MIB
from offload.spec.model import Unit
from offload.spec.placement import extent
from offload.spec.tensors import TensorInfo
from offload.trace import Trace

# Enough in flight that the drive's queue stays full while every core computes.
_NUM_THREADS, _READ_NBYTES = 4, 32 * MIB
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
    def __init__(self, reader: Reader, device: Device, trace: Trace) -> None:
        self.nbytes_read = 0
        self._reader, self._device, self._trace = reader, device, trace
        self._threads: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()
        self._num_reading = 0
        self._busy_s = self._counted_to = 0.0

    @property
    def bytes_per_s(self) -> float:
        """Over the time that any read was under way."""
        with self._lock:
            return (
                self.nbytes_read / self._busy_s if self.nbytes_read and self._busy_s else _ASSUMED_BYTES_PER_S
            )

    def load(self, unit: Unit, target: Array, after: Event) -> Load:
        """Start reading `unit` into the start of `target`, which is in use until `after`."""
        if self._threads is None:
            self._threads = ThreadPoolExecutor(_NUM_THREADS, "offload-read")
        data, reads = [], []
        for tensor in (linear.weight for linear in unit.linears):
            blocks = extent(tensor)
            span, target = target[: len(blocks)], target[len(blocks) :]
            data.append(span[tensor.offset - blocks.start :][: tensor.nbytes].reshape(tensor.shape[0], -1))
            for start in range(0, len(blocks), _READ_NBYTES):
                piece = span[start : start + _READ_NBYTES]
                reads.append(self._threads.submit(self._read, tensor, blocks.start + start, piece, after))
        return Load(tuple(data), reads)

    def drain(self) -> None:
        """Drop the reads that have not begun and wait for the others. Afterwards nothing writes to memory."""
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)
            self._threads = None

    def _read(self, tensor: TensorInfo, offset: int, piece: Array, after: Event) -> None:
        self._device.wait(after)
        nbytes, start = min(len(piece), tensor.offset + tensor.nbytes - offset), time.perf_counter()
        with self._timed():
            self._reader.read_direct(tensor.path, offset, memoryview(piece), nbytes)
        with self._lock:
            self.nbytes_read += nbytes
        self._trace.add("read", tensor.name, start, bytes=nbytes)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._count_readers(+1)
        try:
            yield
        finally:
            self._count_readers(-1)

    def _count_readers(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            if self._num_reading:
                self._busy_s += now - self._counted_to
            self._counted_to = now
            self._num_reading += change
