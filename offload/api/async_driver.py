"""Serves asyncio's requests from one thread, so that they share sweeps and no event loop waits for one."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable

from offload.api.options import CallOptions, ReplyEvents
from offload.api.runtime import ApiRuntime
from offload.engine.input_processor import plain_sequence_nbytes
from offload.engine.sequence import Sequence
from offload.errors import OffloadError, unshared
from offload.outputs import Event, Finished, Progress
from offload.runtime import QueuedRequest, RequestQueue, options_nbytes


class _Call:
    """One task's request. The driver's thread sends it events, which the task reads."""

    def __init__(self, options: CallOptions, make: Callable[[], Sequence], *, stream: bool) -> None:
        self.options = options
        self.needs_grammars = options.needs_grammars  # This raises in the task if a tool is invalid.
        self.make = make
        self.stream = stream
        self.inbox = asyncio.Queue[Event | Exception]()
        self.sequence: Sequence | None = None
        self._is_cancelled = False
        self._loop = asyncio.get_running_loop()

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled or self._loop.is_closed()

    def send(self, item: Event | Exception) -> None:
        try:
            self._loop.call_soon_threadsafe(self._receive, item)
        except RuntimeError:  # The loop is closed.
            self.cancel()

    def fail(self, error: BaseException) -> None:
        self.send(
            unshared(error)
            if isinstance(error, Exception)
            else OffloadError(f"The reply was interrupted by {error!r}.")
        )

    def cancel(self) -> None:
        self._is_cancelled = True
        if self.sequence:
            self.sequence.cancelled = True  # This also stops a sweep that serves no other.

    def _receive(self, item: Event | Exception) -> None:
        # A waiting request reports at every sweep, which a reader who is behind has no use for.
        if not (isinstance(item, Progress) and item.stage == "queue" and not self.inbox.empty()):
            self.inbox.put_nowait(item)


class AsyncDriver:
    """Runs a thread while there are requests, and tokenizes each once the engine has room for it."""

    def __init__(self, runtime: ApiRuntime) -> None:
        self._runtime = runtime
        self._pending: deque[_Call] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    async def events(
        self, options: CallOptions, make: Callable[[], Sequence], *, stream: bool
    ) -> AsyncGenerator[Event, None]:
        """Yield the events of the sequence that `make` returns. Without `stream`, that is only `Finished`."""
        call = _Call(options, make, stream=stream)
        try:
            self._submit(call)
            while True:
                item = await call.inbox.get()
                if isinstance(item, Exception):
                    raise item
                yield item
                if isinstance(item, Finished):
                    return
        finally:
            call.cancel()

    def join(self) -> None:
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _submit(self, call: _Call) -> None:
        with self._lock:
            self._pending.append(call)
            if not (self._thread and self._thread.is_alive()):  # No thread survives a fork.
                self._thread = threading.Thread(target=self._run, name="offload-async")
                self._thread.start()

    def _run(self) -> None:
        queue = RequestQueue[tuple[_Call, ReplyEvents]](self._runtime, many_clients=True)
        while self._has_work(queue):
            try:
                self._admit(queue)
                done = queue.step()
                for request in (*done, *queue):
                    _forward(request)
            except BaseException as error:  # If this thread ended, every task would wait for ever.
                for request in queue:
                    request.tag[0].fail(error)
                queue.close()

    def _has_work(self, queue: RequestQueue[tuple[_Call, ReplyEvents]]) -> bool:
        with self._lock:
            if self._pending or any(queue):
                return True
            self._thread = None
            return False

    def _admit(self, queue: RequestQueue[tuple[_Call, ReplyEvents]]) -> None:
        """Drop the cancelled requests, and add those that there is room for."""
        for request in queue:
            if request.tag[0].is_cancelled:
                queue.remove(request)
        while self._pending and queue.has_room:
            call = self._pending[0]
            if call.needs_grammars and any(queue) and not self._runtime.has_room_for_grammars:
                break  # Making room would finish the open requests without sending their events.
            self._pending.popleft()
            if call.is_cancelled:
                continue
            try:
                call.sequence = sequence = call.make()
                nbytes = plain_sequence_nbytes(len(sequence.prompt_ids)) + options_nbytes(call.options.params)
                tag = call, ReplyEvents(call.options, self._runtime)
                queue.add(QueuedRequest(tag, [sequence], nbytes, stream=call.stream))
            except BaseException as error:
                call.fail(error)


def _forward(request: QueuedRequest[tuple[_Call, ReplyEvents]]) -> None:
    call, reply_events = request.tag
    try:
        while request.events:
            if event := reply_events.public(request.events.popleft()[1]):
                call.send(event)
    except BaseException as error:  # A pydantic class runs the caller's own validators.
        call.fail(error)
    if request.error:
        call.fail(request.error)
