"""Carries requests between the event loop and two threads: one parses them, and one steps the engine."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from collections.abc import Sequence as SequenceOf
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from offload.engine.sequence import Sequence
from offload.entrypoints.protocols.bodies import parsed_json
from offload.entrypoints.protocols.builder import ChoiceEvent
from offload.entrypoints.protocols.errors import APIError, template_errors_as_usage
from offload.entrypoints.protocols.intake import (
    MAX_BODY_NBYTES,
    event_nbytes,
    parsing_nbytes,
    translation_nbytes,
)
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.entrypoints.request_memory import MemoryShare, RequestMemory
from offload.entrypoints.reserves import ALLOWANCE_NBYTES, HEADROOM_NBYTES
from offload.entrypoints.server.media import BodyWithoutMedia
from offload.entrypoints.server.models import LoadedModel, ModelSwitcher, OfferedModel, Turn
from offload.entrypoints.server.transport import CLIENT_CLOSED_REQUEST, log_and_convert
from offload.outputs import Event, Progress
from offload.runtime import QueuedRequest
from offload.sizes import MIB, format_size

T = TypeVar("T")

BODY_TIMEOUT_S = 60
MAX_RECEIVED_NBYTES = 256 * MIB  # of a body with its media, which is dropped as it arrives
MAX_UNSENT_NBYTES = 4 * MIB  # of a stream's events that its client has not read
# Each write takes the GIL and a core from the engine, so a fast model's tokens go out a few at a time.
_WRITE_INTERVAL_S = 0.04


class Service:
    """What the routes share: the models, their threads, and the memory for requests."""

    def __init__(self, offered: SequenceOf[OfferedModel], idle_unload_s: float | None = None) -> None:
        self.memory = RequestMemory(ALLOWANCE_NBYTES, context=0, headroom_nbytes=HEADROOM_NBYTES)
        self.models = ModelSwitcher(offered, self.memory, idle_unload_s)
        self.num_requests = 0  # completions that are being read, waiting or running
        self.num_submitted = 0  # completions that have ever reached an engine
        self.num_ended = 0  # of those
        # One thread has one malloc arena, and tokenizes one prompt at a time, as the plan expects.
        self._parser_thread = ThreadPoolExecutor(1, "parser")

    @contextlib.asynccontextmanager
    async def receive(self, http: Request) -> AsyncIterator["Exchange"]:
        """Read a request and choose its model. The block holds the request's memory and its turn."""
        with contextlib.closing(MemoryShare(self.memory)) as share:
            if http.method == "POST":
                body = await self.in_parser_thread(_parse_json, await _receive_body(http, share), share)
            else:
                body = {"model": http.query_params.get("model")}
            with contextlib.closing(Exchange(self, body, share, http.receive)) as exchange:
                del body
                yield exchange

    async def in_parser_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._parser_thread.submit(function, *arguments))

    def close(self) -> None:
        self.models.stop()
        self._parser_thread.shutdown(cancel_futures=True)
        self.models.close()


class Exchange:
    """A request from the arrival of its body to the end of its response."""

    def __init__(self, service: Service, body: Any, share: MemoryShare, receive: Receive) -> None:
        self._service = service
        self._body = body
        self.share = share
        self.offered = service.models.find(body.get("model") if isinstance(body, dict) else None)
        self.disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        self._turn: Turn | None = None
        self._decided: asyncio.Future[APIError | None] | None = None  # if the turn was not free

    def take_free_turn(self) -> bool:
        """Take the request's turn if it need not wait for it, and return whether it has."""
        self._turn = self._service.models.take_free_turn(self.offered)
        return self._turn is not None

    async def check(self, parse: Callable[[Any], T]) -> T:
        """Parse the body as far as is possible without the model, so that a bad request loads nothing."""
        return await self._service.in_parser_thread(_translate, self._body, self.share, parse)

    async def wait_for_model(self, timeout_s: float | None = None) -> bool:
        """Wait for a turn that was not free, and return whether it has come. Raise if it never will."""
        if not self._decided:
            if self.disconnect.done():
                raise client_left()
            self._turn = self._service.models.take_turn(self.offered)
            self._decided = asyncio.wrap_future(self._turn.decided)
        awaited: list[asyncio.Future[Any]] = [self._decided, self.disconnect]
        await asyncio.wait(awaited, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if self.disconnect.done():
            raise client_left()
        if self._decided.done() and (refusal := self._decided.result()):
            raise refusal
        return self._decided.done()

    async def pause(self, seconds: float) -> None:
        """Sleep, but raise as soon as the client leaves."""
        await asyncio.wait([self.disconnect], timeout=seconds)
        if self.disconnect.done():
            raise client_left()

    @property
    def model(self) -> LoadedModel:
        assert self._turn and self._turn.model
        return self._turn.model

    async def translate(self, translate: Callable[[Any], T]) -> T:
        """Run `translate` on the body, off the event loop, and drop the body if that succeeds."""
        translated = await self.check(translate)
        self._body = None
        return translated

    def close(self) -> None:
        self.disconnect.cancel()
        if self._turn:
            self._service.models.end_turn(self._turn)


class ActiveRequest(QueuedRequest[None]):
    """A request whose events the engine's thread delivers and the event loop takes."""

    error: APIError | None

    def __init__(self, request: ParsedRequest, sequences: list[Sequence], share: MemoryShare) -> None:
        super().__init__(None, sequences, stream=request.stream)
        self._request = request
        self._share = share
        self._prompt_nbytes = share.nbytes  # The share grows from here by the events that are not yet sent.
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._is_listening = False
        self._taken_at = 0.0

    def deliver(self, events: list[ChoiceEvent]) -> None:
        """Reserve memory for the events and keep them. The engine's thread never waits for a client."""
        if self.stream and self._share.nbytes - self._prompt_nbytes > MAX_UNSENT_NBYTES:
            raise APIError(408, "The stream was not read as fast as it was written, and has been ended.")
        events = [(index, event) for index, event in events if _is_for_client(event)]
        self._share.reserve(self._events_nbytes(events), use_headroom=True)
        super().deliver(events)
        if self.is_done or (self._is_listening and events):
            self._wake()

    def fail(self, error: Exception) -> None:
        super().fail(log_and_convert(error))
        self._wake()

    async def next_events(self, deadline: float) -> list[ChoiceEvent]:
        """Wait for new events. The list is empty if the deadline has passed or the request is done."""
        await self.wait(self._taken_at + _WRITE_INTERVAL_S)
        self._is_listening = True
        await self.wait(deadline)
        self._is_listening = False
        self._taken_at = self._loop.time()
        return [self.events.popleft() for _ in range(len(self.events))]

    async def wait(self, deadline: float | None = None) -> None:
        """Wait until the request is done, the deadline passes, or an event comes for `next_events`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while not (self.is_done or (self._is_listening and self.events)):
                    await self._woken.wait()
                    self._woken.clear()

    def mark_sent(self, events: list[ChoiceEvent]) -> None:
        self._share.release(self._events_nbytes(events))

    def _events_nbytes(self, events: list[ChoiceEvent]) -> int:
        return sum(event_nbytes(self._request, event) for _, event in events)

    def _wake(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._woken.set)


def client_left() -> APIError:
    return APIError(CLIENT_CLOSED_REQUEST, "The client left.")


def _is_for_client(event: Event) -> bool:
    return not isinstance(event, Progress) or event.stage == "prefill"


async def _receive_body(http: Request, share: MemoryShare) -> bytearray:
    _check_body_size(int(http.headers.get("content-length", 0)), 0)  # h11 has checked that it is a number.
    body = BodyWithoutMedia()
    num_received = 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for piece in http.stream():
                num_received += len(piece)
                share.reserve(2 * len(piece))  # The parser makes a copy.
                body.append(piece)
                share.release(share.nbytes - 2 * len(body.data))
                _check_body_size(num_received, len(body.data))
    except TimeoutError:
        raise APIError(408, f"The request's body took over {BODY_TIMEOUT_S} s to arrive.") from None
    except ClientDisconnect:
        raise client_left() from None
    return body.data


def _check_body_size(num_received: int, num_kept: int) -> None:
    if num_received > MAX_RECEIVED_NBYTES:
        advice = "Leave out images and files, which the model cannot read."
        raise APIError(413, f"The request's body is over {format_size(MAX_RECEIVED_NBYTES)}. {advice}")
    if num_kept > MAX_BODY_NBYTES:
        raise APIError(413, f"The request's text is over {format_size(MAX_BODY_NBYTES)}. Send less.")


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _parse_json(data: bytearray, share: MemoryShare) -> Any:
    share.reserve(parsing_nbytes(data))
    body = parsed_json(data, "The request's body")
    share.release(2 * len(data))
    data.clear()
    return body


def _translate(body: Any, share: MemoryShare, translate: Callable[[Any], T]) -> T:
    body_nbytes = share.nbytes
    copies_nbytes = translation_nbytes(body)
    share.reserve(copies_nbytes)
    try:
        with template_errors_as_usage():
            translated = translate(body)
    except APIError:
        share.release(share.nbytes - body_nbytes)  # The request may be tried again.
        raise
    share.release(copies_nbytes)
    return translated
