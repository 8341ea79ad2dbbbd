"""The disk's queue of reads and writes, as Python sees it. `read_queue.py` carries them out."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

from offload.backends.cpu import pread, read_queue
from offload.backends.cpu.uring import Ring
from offload.ops import reads
from offload.ops.device import Array, FileSpan, QueueEvent
from offload.ops.reads import BY_PYTHON, PythonRead, ReadTable
from offload.sizes import MIB
from offload.trace import Trace

# This much in flight keeps the drive's own queue full while every core computes.
_NUM_THREADS = 8
_PIECE_NBYTES = 32 * MIB
# Python makes smaller copies together, since each turn takes the GIL from the sweep.
_SHARED_NBYTES = 2 * MIB

_Copy = tuple[Array, Array]  # a target and a source


class _Transfers:
    """The event at the end of some copies. Each row of its table makes one part of them."""

    def __init__(self, table: ReadTable, spans: Sequence[FileSpan], wait: Callable[..., bool]) -> None:
        self.table = table
        self.is_withdrawn = False
        self.files = {span.file for span in spans}  # those that are read by descriptor
        self._wait = wait
        self._has_ended = not len(table.rows)
        self._has_succeeded = self._has_ended

    def query(self) -> bool:
        self._has_ended = self._has_ended or self._wait(self.table, blocks=False)
        return self._has_ended

    def synchronize(self) -> None:
        if self._has_succeeded:
            return
        table = self.table
        while not self._has_ended:
            self._has_ended = self._wait(table, blocks=True)
        if table.error:
            raise table.error
        if not self.is_withdrawn and table.rows[:, reads.STATE].any():
            raise CancelledError
        for file in self.files:
            file.check_unchanged()
        self._has_succeeded = True


class DriveQueue:
    """Starts its transfers in order. Its threads are daemons, so that exiting does not wait for the reads."""

    def __init__(self, name: str, trace: Trace) -> None:
        self._name = name
        self._trace = trace
        self._calls = read_queue.queue_calls()
        self._block = read_queue.new_queue()
        self._address: int = self._block.ctypes.data
        self._process_id = os.getpid()
        self._ring: Ring | None = None
        self._has_tried_ring = False
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._nbytes_by_python = 0
        # The queue has bare addresses of these tables, and of the arrays that their functions refer to.
        self._tables: dict[int, tuple[ReadTable, PythonRead]] = {}
        self._unfinished: deque[_Transfers] = deque()
        self._after: list[QueueEvent] = []
        self._copies: list[_Copy] = []

    @property
    def nbytes_read(self) -> int:
        return self._nbytes_by_python + self.nbytes_by_descriptor

    @property
    def nbytes_by_descriptor(self) -> int:
        return int(self._block[read_queue.NBYTES_READ])

    def copy(self, target: Array, source: Array) -> None:
        """The copy starts when `record` is called."""
        if len(source) <= _PIECE_NBYTES:
            self._copies.append((target, source))
            return
        for start in range(0, len(source), _PIECE_NBYTES):
            self.copy(target[start : start + _PIECE_NBYTES], source[start : start + _PIECE_NBYTES])

    def wait(self, event: QueueEvent) -> None:
        # A read by descriptor needs a thread if it fails, so the threads must not all be waiting for one.
        if (isinstance(event, _Transfers) and event.files) or event.query():
            event.synchronize()
        else:
            self._after.append(event)

    def record(self) -> QueueEvent:
        copies, self._copies = self._copies, []
        after, self._after = self._after, []
        parts = self._divide(copies, is_plain=not after and not self._trace.enabled)
        table = ReadTable(len(parts))
        spans = []
        for row, (descriptor, own_copies) in zip(table.rows, parts, strict=True):
            row[reads.DESCRIPTOR] = descriptor
            if descriptor != BY_PYTHON:
                ((target, source),) = own_copies
                row[reads.OFFSET] = source.offset
                row[reads.ADDRESS] = target.ctypes.data
                row[reads.NBYTES] = len(source)
                spans.append(source)
        event = _Transfers(table, spans, self._wait_for)
        if parts:
            while self._unfinished and self._unfinished[0].query():
                del self._tables[self._unfinished.popleft().table.owner]
            self._tables[table.owner] = table, lambda row: self._perform(parts[row][1], after)
            self._unfinished.append(event)
            self._start(wants_ring=bool(spans))
            self._calls.add(self._address, table.address, len(parts))
        return event

    def attach(self, table: ReadTable, read: PythonRead) -> int:
        self._tables[table.owner] = table, read
        self._start(wants_ring=True)
        return self._address

    def withdraw(self, event: QueueEvent) -> bool:
        assert isinstance(event, _Transfers)
        table = event.table
        if self._calls.withdraw(self._address, table.address, len(table.rows)):
            event.is_withdrawn = True
        return event.is_withdrawn

    def drain(self) -> None:
        self._copies = []
        self._after = []
        while not self._calls.drain(self._address):
            pass

    def traced(self, category: str, name: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()  # Each thread records its own pieces.

    def close(self) -> None:
        if os.getpid() != self._process_id:  # A child would collect the results of its parent's reads.
            return
        if threading.current_thread() in self._threads:  # The garbage collector may run on any thread.
            threading.Thread(target=self.close, name=f"offload-{self._name}-closer", daemon=True).start()
            return
        self._calls.close(self._address)  # At exit, a daemon thread may still be adding reads.
        self.drain()
        for thread in self._threads:
            thread.join()
        if self._ring:
            self._ring.close()
        self._tables.clear()
        self._unfinished.clear()

    def _divide(self, copies: Sequence[_Copy], *, is_plain: bool) -> list[tuple[int, list[_Copy]]]:
        """Return each read's descriptor and its copies. Only a read that Python makes has several."""
        parts: list[tuple[int, list[_Copy]]] = []
        shared_nbytes = 0
        for target, source in copies:
            descriptor = BY_PYTHON
            if is_plain and isinstance(source, FileSpan):
                descriptor = source.file.descriptor(source.offset, len(source))
            if parts and descriptor == parts[-1][0] == BY_PYTHON and shared_nbytes < _SHARED_NBYTES:
                parts[-1][1].append((target, source))
                shared_nbytes += len(source)
            else:
                parts.append((descriptor, [(target, source)]))
                shared_nbytes = len(source)
        return parts

    def _wait_for(self, table: ReadTable, *, blocks: bool) -> bool:
        return self._calls.wait(self._address, table.address, len(table.rows), blocks)

    def _start(self, *, wants_ring: bool) -> None:
        if wants_ring and not self._has_tried_ring:
            self._has_tried_ring = True
            with contextlib.suppress(OSError):
                self._ring = Ring(read_queue.TIMEOUT_US)
                self._block[read_queue.RING] = self._ring.address
        while len(self._threads) < _NUM_THREADS:
            name = f"offload-{self._name}-{len(self._threads)}"
            thread = threading.Thread(target=self._serve, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        read = 0
        has_failed = False
        with pread.thread_block() as thread:
            while read := self._calls.serve(self._address, thread, read, has_failed):
                has_failed = not self._read_in_python(read)

    def _read_in_python(self, read: int) -> bool:
        table, read_row = self._tables[read_queue.owner_of(read)]
        try:
            read_row((read - table.address) // read_queue.ROW_NBYTES)
        except Exception as error:
            table.error = table.error or error
            return False
        return True

    def _perform(self, copies: Sequence[_Copy], after: Sequence[QueueEvent]) -> None:
        for event in after:
            event.synchronize()
        for target, source in copies:
            if isinstance(source, FileSpan):
                with self._trace.span("read", source.name, bytes=len(source)):
                    source.file.read(source.offset, memoryview(target), len(source))
                with self._lock:
                    self._nbytes_by_python += len(source)
            else:
                with self._trace.span("write", target.name, bytes=len(source)):
                    target.file.write(target.offset, memoryview(source))
