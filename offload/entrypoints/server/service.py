"""Carries requests between the event loop and two threads: one parses them, and one steps the engine."""

import asyncio
import contextlib
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request

from offload import system
from offload.engine.engine import Engine
from offload.engine.sequence import Sequence
from offload.entrypoints.protocols.errors import APIError, template_errors_as_usage, without_folders
from offload.entrypoints.protocols.intake import MAX_BODY_NBYTES, event_nbytes, parsing_nbytes
from offload.entrypoints.protocols.requests import ParsedRequest, parsed_json
from offload.entrypoints.protocols.responses import ChoiceEvent
from offload.entrypoints.server.memory import MemoryShare, RequestMemory
from offload.errors import OffloadError
from offload.outputs import Event, Finished, Logprobs, Progress
from offload.runtime import Runtime
from offload.sizes import MIB, format_size

logger = logging.getLogger(__name__)

T = TypeVar("T")

BODY_TIMEOUT_S = 60
MAX_UNSENT_NBYTES = 4 * MIB  # of a stream's events that its client has not read
# Each write takes the GIL and a core from the engine, so a fast model's tokens go out a few at a time.
_WRITE_INTERVAL_S = 0.04
_TRIM_AFTER_IDLE_S = 1.0


class Service:
    """What the routes share: the model, its threads, and the memory for requests."""

    def __init__(self, runtime: Runtime, model_name: str) -> None:
        self.runtime = runtime
        self.started_at = int(time.time())
        self.model_name = model_name.encode(errors="replace").decode()
        self.tokenizer = runtime.input_processor.tokenizer
        self.engine_thread = EngineThread(runtime.engine)
        self.memory = RequestMemory(runtime.context)
        self.num_requests = 0  # completions that are being read, waiting or running
        # One thread has one malloc arena, and tokenizes one prompt at a time, as the plan expects.
        self._parser_thread = ThreadPoolExecutor(1, "reader")

    @contextlib.asynccontextmanager
    async def parse_request(
        self, http: Request, parse: Callable[[Any, MemoryShare], T]
    ) -> AsyncIterator[tuple[T, MemoryShare]]:
        """Run `parse` on the JSON body, off the event loop. Yield its result and the request's memory."""
        with contextlib.closing(MemoryShare(self.memory)) as share:
            body = await _receive_body(http, share)
            parsing = self._parser_thread.submit(_parse_body, body, share, parse)
            yield await asyncio.wrap_future(parsing), share

    def close(self) -> None:
        self.engine_thread.stop()
        self._parser_thread.shutdown(cancel_futures=True)
        self.engine_thread.join()


class ActiveRequest:
    """A request in the engine. The engine's thread leaves its events here, and the event loop takes them."""

    def __init__(self, request: ParsedRequest, sequences: list[Sequence], share: MemoryShare) -> None:
        self.sequences = sequences
        self.error: APIError | None = None
        self._request = request
        self._share = share
        self._inbox: deque[ChoiceEvent] = deque()
        self._num_unfinished = len(sequences)
        self._delivered_nbytes = 0  # Only the engine's thread writes this.
        self._sent_nbytes = 0  # Only the event loop writes this.
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._is_listening = False
        self._taken_at = 0.0

    @property
    def is_done(self) -> bool:
        return self.error is not None or not self._num_unfinished

    def collect(self) -> None:
        """Move the sequences' new events to the inbox, on the engine's thread. Never wait for the client."""
        events: list[ChoiceEvent] = []
        failure = None
        for index, sequence in enumerate(self.sequences):
            while sequence.outbox:
                event = sequence.outbox.popleft()
                if isinstance(event, Exception):
                    failure = event
                elif self._wants(event):
                    events.append((index, event))
        try:
            if events and not self.error:
                self._deliver(events)
        except APIError as error:
            failure = error
        if failure:
            self.fail(log_and_convert(failure))

    def fail(self, error: APIError) -> None:
        """End the request with this error, unless it has already ended. Any thread may call this."""
        if not self.is_done:
            self.error = error
            self._wake()

    async def next_events(self, timeout_s: float) -> list[ChoiceEvent]:
        """Wait for new events. The list is empty if time ran out or the request is done."""
        await self._sleep(self._taken_at + _WRITE_INTERVAL_S)
        self._is_listening = True
        await self._sleep(self._loop.time() + timeout_s)
        self._is_listening = False
        self._taken_at = self._loop.time()
        return self._drain()

    async def all_events(self) -> list[ChoiceEvent]:
        while not self.is_done:
            await self._woken.wait()
            self._woken.clear()
        if self.error:
            raise self.error
        return self._drain()

    def mark_sent(self, events: list[ChoiceEvent]) -> None:
        nbytes = self._nbytes(events)
        self._sent_nbytes += nbytes
        self._share.release(nbytes)

    def _wants(self, event: Event) -> bool:
        if not self._request.stream:
            return isinstance(event, Logprobs | Finished)
        return not isinstance(event, Progress) or event.stage == "prefill"

    def _deliver(self, events: list[ChoiceEvent]) -> None:
        if self._request.stream and self._delivered_nbytes - self._sent_nbytes > MAX_UNSENT_NBYTES:
            raise APIError(408, "The stream was not read as fast as it was written, and has been ended.")
        nbytes = self._nbytes(events)
        self._share.reserve(nbytes, use_headroom=True)
        self._delivered_nbytes += nbytes
        self._inbox += events
        self._num_unfinished -= sum(isinstance(event, Finished) for _, event in events)
        if self._is_listening or self.is_done:
            self._wake()

    def _nbytes(self, events: list[ChoiceEvent]) -> int:
        return sum(event_nbytes(self._request, event) for _, event in events)

    def _drain(self) -> list[ChoiceEvent]:
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def _wake(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._woken.set)

    async def _sleep(self, deadline: float) -> None:
        while not (self.is_done or (self._is_listening and self._inbox)) and self._loop.time() < deadline:
            timer = self._loop.call_at(deadline, self._woken.set)
            await self._woken.wait()
            self._woken.clear()
            timer.cancel()


class EngineThread(threading.Thread):
    def __init__(self, engine: Engine) -> None:
        super().__init__(name="engine", daemon=True)
        self._engine = engine
        self._requests: set[ActiveRequest] = set()
        self._woken = threading.Event()
        self._stop_reason: str | None = None
        self.start()

    @property
    def health_error(self) -> str | None:
        failure = self._engine.status.failure
        return self._stop_reason or (failure and without_folders(failure))

    def submit(self, request: ActiveRequest) -> None:
        self._requests.add(request)  # Add it first, so that a concurrent `stop` cannot miss it.
        if self._stop_reason:
            raise APIError(503, self._stop_reason)
        for sequence in request.sequences:
            self._engine.submit(sequence)
        self._woken.set()

    def remove(self, request: ActiveRequest) -> None:
        """Forget the request and cancel what is left of it. Every request leaves this way."""
        self._requests.discard(request)
        self._cancel(request)

    def stop(self, reason: str = "The server is shutting down.") -> None:
        """Fail every request, and accept no more. A running sweep stops at its next unit."""
        self._stop_reason = self._stop_reason or reason
        for request in self._requests.copy():
            request.fail(APIError(503, self._stop_reason))
            self._cancel(request)
        self._woken.set()

    def run(self) -> None:
        try:
            while not self._stop_reason:
                if self._engine.idle:
                    self._wait_for_work()
                else:
                    self._step()
        except Exception as error:
            self.stop(f"The engine has stopped, and the server must be restarted: {log_and_convert(error)}")

    def _cancel(self, request: ActiveRequest) -> None:
        for sequence in request.sequences:
            self._engine.cancel(sequence)

    def _step(self) -> None:
        self._engine.step()
        for request in self._requests.copy():
            request.collect()
            if request.error:  # Its own task may be stuck behind a client that does not read.
                self.remove(request)

    def _wait_for_work(self) -> None:
        if not self._woken.wait(_TRIM_AFTER_IDLE_S):
            system.trim_heap()  # Each thread has a malloc arena, which would otherwise stay at its peak.
            self._woken.wait()
        self._woken.clear()


def log_and_convert(error: Exception) -> APIError:
    """Return the error as the client will see it. If the server is at fault, log the details."""
    api_error = APIError.from_exception(error)
    if api_error is not error and api_error.status >= 500:
        text = str(error) if isinstance(error, OffloadError) else "".join(traceback.format_exception(error))
        logger.error("error: %s", text.rstrip())
    return api_error


async def _receive_body(http: Request, share: MemoryShare) -> bytearray:
    _check_body_size(int(http.headers.get("content-length", 0)))  # h11 has checked that it is a number.
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for piece in http.stream():
                _check_body_size(len(body) + len(piece))
                share.reserve(2 * len(piece))  # The parser makes a copy.
                body += piece
    except TimeoutError:
        raise APIError(408, f"The request's body took over {BODY_TIMEOUT_S} s to arrive.") from None
    return body


def _check_body_size(nbytes: int) -> None:
    if nbytes > MAX_BODY_NBYTES:
        advice = "Send less text, and no images, which are not supported."
        raise APIError(413, f"The request's body is over {format_size(MAX_BODY_NBYTES)}. {advice}")


def _parse_body(body: bytearray, share: MemoryShare, parse: Callable[[Any, MemoryShare], T]) -> T:
    share.reserve(parsing_nbytes(body))
    fields = parsed_json(body, "The request's body")
    share.release(2 * len(body))
    body.clear()
    with template_errors_as_usage():
        return parse(fields, share)
