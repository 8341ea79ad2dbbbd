"""What the routes share: the model, its threads, and the room for requests."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request

from offload.entrypoints.protocols.errors import APIError, blaming_the_request
from offload.entrypoints.protocols.intake import MAX_BODY_NBYTES, parsing_nbytes
from offload.entrypoints.protocols.requests import parsed_json
from offload.entrypoints.server.jobs import EngineThread
from offload.entrypoints.server.memory import MemoryShare, RequestMemory
from offload.runtime import Runtime
from offload.sizes import format_size

T = TypeVar("T")

BODY_TIMEOUT_S = 60


class Service:
    def __init__(self, runtime: Runtime, model_name: str) -> None:
        self.runtime, self.started_at = runtime, int(time.time())
        self.model_name = model_name.encode(errors="replace").decode()
        self.tokenizer = runtime.input_processor.tokenizer
        self.worker = EngineThread(runtime.engine)
        self.allowance = RequestMemory(runtime.context)
        self.num_requests = 0  # for replies: being read, waiting or running
        # One thread has one malloc arena, and tokenizes one prompt at a time, as the plan expects.
        self._reader = ThreadPoolExecutor(1, "reader")

    @contextlib.asynccontextmanager
    async def reading(
        self, http: Request, read: Callable[[Any, MemoryShare], T]
    ) -> AsyncIterator[tuple[T, MemoryShare]]:
        """What `read` makes of the JSON body, away from the event loop, and the memory that it holds."""
        with contextlib.closing(MemoryShare(self.allowance)) as share:
            body = await _body(http, share)
            yield await asyncio.wrap_future(self._reader.submit(_parsed, body, share, read)), share

    def close(self) -> None:
        self.worker.stop()
        self._reader.shutdown(cancel_futures=True)
        self.worker.join()


async def _body(http: Request, share: MemoryShare) -> bytearray:
    _check_size(int(http.headers.get("content-length", 0)))  # h11 has seen that it is a number
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for piece in http.stream():
                _check_size(len(body) + len(piece))
                share.take(2 * len(piece))  # and its copy for the parser
                body += piece
    except TimeoutError:
        raise APIError(408, f"The request's body took over {BODY_TIMEOUT_S} s to arrive.") from None
    return body


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_BODY_NBYTES:
        raise APIError(
            413,
            f"The request's body is over {format_size(MAX_BODY_NBYTES)}. "
            "Send less text, and no images, which are not supported.",
        )


def _parsed(body: bytearray, share: MemoryShare, read: Callable[[Any, MemoryShare], T]) -> T:
    share.take(parsing_nbytes(body))
    parsed = parsed_json(body, "The request's body")
    share.give_back(2 * len(body))
    body.clear()
    with blaming_the_request():
        return read(parsed, share)
