"""HTTP on the wire: the listening socket, its connections, and responses that are written in pieces."""

import asyncio
import ipaddress
import json
import logging
import socket
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic_core
from fastapi import Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.reserves import CONNECTION_NBYTES, MAX_CONNECTIONS
from offload.errors import OffloadError, UsageError, cause_of

logger = logging.getLogger(__name__)

LISTEN_BACKLOG = 1024
# A connection that neither sends a request nor reads its response is closed after one or two of these.
STALL_S = 60
RETRY_AFTER_S = 5
CLIENT_CLOSED_REQUEST = 499  # nginx's status code, which only the log sees

# Chunks are ASCII, because some clients also split lines at U+2028.
_encode_chunk = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket, on IPv4 if possible. Clients wait on it until a server accepts them."""
    try:
        candidates = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(candidates, key=lambda info: info[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=LISTEN_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = cause_of(error).partition(" (while")[0]
        advice = "Choose another --host or --port."
        raise UsageError(f"Cannot listen on {host}:{port}: {cause}. {advice}") from None
    # asyncio turns Nagle's delay off only on sockets that name their protocol.
    return socket.socket(family, kind, protocol, listener.detach())


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Connection(H11Protocol):
    """Limits the number of connections, and closes those that stall.

    uvicorn's options cannot do this. `limit_concurrency` answers in plain text, without `Retry-After`, and
    closes no silent connection. `timeout_keep_alive` runs only from a response to the next byte, so it
    misses a client that never sends a whole request, and one that stops reading.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(CONNECTION_NBYTES)
        self._abort_if_stalled(None)
        if len(self.connections) > 2 * MAX_CONNECTIONS:
            transport.abort()
        elif len(self.connections) > MAX_CONNECTIONS:
            error = APIError(503, f"The server has {MAX_CONNECTIONS} connections open. Try again shortly.")
            self.app = ErrorResponse(error, {"connection": "close"})

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._timer.cancel()
        self._abort_if_stalled(None)
        super().resume_writing()

    def _abort_if_stalled(self, previous_wait: Any) -> None:
        """Abort if the connection waits for the client just as it did at the last check, and check again."""
        awaits_client = not self.cycle or self.cycle.response_complete or self.flow.write_paused
        wait = (self.cycle, self.flow.write_paused) if awaits_client else None
        if wait and wait == previous_wait:
            self.transport.abort()
        self._timer = self.loop.call_later(STALL_S, self._abort_if_stalled, wait)


class JsonResponse(Response):
    """A response that is written in pieces, so that it returns only once the client has read most of it."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return pydantic_core.to_json(content)  # This needs a fraction of the standard encoder's memory.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await write_body(send, self.body, last=True)


class ErrorResponse(Response):
    """An error, in the shape of the protocol that the request's path belongs to."""

    def __init__(self, error: APIError, headers: Mapping[str, str] | None = None) -> None:
        retry_headers = {}
        if error.status in (429, 503):
            retry_headers = {"retry-after": str(RETRY_AFTER_S)}
        elif error.status == 500:  # The official clients would wait through the same failure twice more.
            retry_headers = {"x-should-retry": "false"}
        self._error = error
        self._given_headers = {**retry_headers, **(headers or {})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._error
        if scope["path"].startswith("/v1/messages"):
            body = error.anthropic_body
        elif scope["path"] in ("/completion", "/completions"):
            body = error.llama_cpp_body
        else:
            body = error.body
        await JsonResponse(body, error.status, self._given_headers)(scope, receive, send)


def log_and_convert(error: BaseException) -> APIError:
    """Return the error as the client will see it. If the server is at fault, log the details."""
    api_error = APIError.from_exception(error)
    if api_error is not error and api_error.status >= 500:
        log_error(error)
    return api_error


def log_error(error: BaseException, preface: str = "") -> None:
    text = str(error) if isinstance(error, OffloadError) else "".join(traceback.format_exception(error))
    logger.error("error: %s%s", preface, text.rstrip())


def encode_sse(chunks: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(map(_server_sent_event, chunks)).encode()


def _server_sent_event(chunk: Mapping[str, Any]) -> str:
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    return f"{name}data: {_encode_chunk(chunk)}\n\n"


async def write_body(send: Send, data: bytes | memoryview, *, last: bool = False) -> None:
    for start in range(0, max(len(data), 1), CONNECTION_NBYTES):
        end = start + CONNECTION_NBYTES
        more_body = not last or end < len(data)
        await send({"type": "http.response.body", "body": data[start:end], "more_body": more_body})
