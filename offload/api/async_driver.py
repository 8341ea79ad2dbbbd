"""Serves asyncio's requests from one thread, so that they share sweeps and no event loop waits for one."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable

from offload.api.options import CallOptions, ReplyEvents
from offload.api.shared_runtime import SharedRuntime
from offload.engine.input_processor import plain_sequence_nbytes
from offload.engine.sequence import Sequence
from offload.errors import unshared
from offload.outputs import Event, Finished, Progress
from offload.runtime import QueuedRequest, RequestQueue, Runtime, options_nbytes


class _Call:
    """One task's request. The driver's thread sends it events, which the task reads."""

    def __init__(self, options: CallOptions, make: Callable[[Runtime], Sequence], *, stream: bool) -> None:
        self.options = options
        self.make = make
        self.stream = stream
        self.inbox = asyncio.Queue[Event | Exception]()
        self.sequence: Sequence | None = None
        self.is_cancelled = False
        self._loop = asyncio.get_running_loop()

    def send(self, item: Event | Exception) -> None:
        try:
            self._loop.call_soon_threadsafe(self._receive, item)
        except RuntimeError:  # The loop is closed.
            self.cancel()

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.sequence:
            self.sequence.cancelled = True  # This also stops a sweep that serves no other.

    def _receive(self, item: Event | Exception) -> None:
        # A waiting request reports at every sweep, which a reader who is behind has no use for.
        if not (isinstance(item, Progress) and item.stage == "queue" and not self.inbox.empty()):
            self.inbox.put_nowait(item)


class AsyncDriver:
    """Its thread runs only while there are requests, and tokenizes each when the engine has room for it."""

    def __init__(self, shared: SharedRuntime) -> None:
        self._shared = shared
        self._pending: deque[_Call] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    async def events(
        self, options: CallOptions, make: Callable[[Runtime], Sequence], *, stream: bool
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
        while first := self._first_pending():
            try:
                with self._shared.use(needs_grammars=first.options.needs_grammars) as runtime:
                    self._serve(runtime)
            except Exception as error:
                if self._pending and self._pending[0] is first:
                    self._pending.popleft().send(unshared(error))

    def _first_pending(self) -> _Call | None:
        with self._lock:
            while self._pending and self._pending[0].is_cancelled:
                self._pending.popleft()
            if self._pending:
                return self._pending[0]
            self._thread = None
            return None

    def _serve(self, runtime: Runtime) -> None:
        """Step the engine until no request is left, or the next one needs another runtime."""
        with contextlib.closing(RequestQueue[tuple[_Call, ReplyEvents]](runtime, many_clients=True)) as queue:
            try:
                while self._admit(runtime, queue):
                    done = queue.step()
                    for request in (*done, *queue):
                        _forward(request)
            except Exception as error:
                for request in queue:
                    request.tag[0].send(unshared(error))
                raise

    def _admit(self, runtime: Runtime, queue: RequestQueue[tuple[_Call, ReplyEvents]]) -> bool:
        """Drop the cancelled requests and add those that there is room for. Return whether any is open."""
        for request in queue:
            if request.tag[0].is_cancelled:
                queue.remove(request)
        while self._pending and queue.has_room:
            if self._pending[0].options.needs_grammars and not self._shared.add_grammars():
                break
            call = self._pending.popleft()
            if call.is_cancelled:
                continue
            try:
                call.sequence = sequence = call.make(runtime)
                nbytes = plain_sequence_nbytes(len(sequence.prompt_ids)) + options_nbytes(call.options.params)
                tag = call, ReplyEvents(call.options, runtime)
                queue.add(QueuedRequest(tag, [sequence], nbytes, stream=call.stream))
            except Exception as error:
                call.send(error)
        return any(queue)


def _forward(request: QueuedRequest[tuple[_Call, ReplyEvents]]) -> None:
    call, reply_events = request.tag
    try:
        while request.events:
            if event := reply_events.public(request.events.popleft()[1]):
                call.send(event)
    except Exception as error:  # A pydantic class runs the caller's own validators.
        call.send(error)
    if request.error:
        call.send(unshared(request.error))
