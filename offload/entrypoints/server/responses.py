"""JSON on the wire."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic_core
from fastapi import Response
from starlette.types import Receive, Scope, Send

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.server.memory import CONNECTION_NBYTES

RETRY_AFTER_S = 5
CLIENT_LEFT = 499  # nginx's status, which only the log sees

# Chunks are ASCII, since some clients split lines at U+2028 too.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class JsonResponse(Response):
    """Written in pieces, so that it is done only when the client has taken nearly all of it."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return pydantic_core.to_json(content)  # in a fraction of the standard encoder's memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await write(send, self.body, last=True)


def refused(refusal: APIError, headers: Mapping[str, str] | None = None) -> JsonResponse:
    advice = {}
    if refusal.status in (429, 503):
        advice = {"retry-after": str(RETRY_AFTER_S)}
    elif refusal.status == 500:  # OpenAI's clients would wait through the same failure twice more
        advice = {"x-should-retry": "false"}
    return JsonResponse(refusal.body, refusal.status, {**advice, **(headers or {})})


def server_sent(chunks: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(f"data: {_encode(chunk)}\n\n" for chunk in chunks).encode()


async def write(send: Send, data: bytes | memoryview, *, last: bool = False) -> None:
    for start in range(0, len(data), CONNECTION_NBYTES):
        end = start + CONNECTION_NBYTES
        await send(
            {"type": "http.response.body", "body": data[start:end], "more_body": not last or end < len(data)}
        )
