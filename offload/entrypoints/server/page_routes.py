"""The routes of the built-in page. None of them needs a model."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from offload.entrypoints.protocols.bodies import RequestBody
from offload.entrypoints.server import markdown
from offload.entrypoints.server.service import Service
from offload.entrypoints.server.transport import JsonResponse

_FOLDER = resources.files("offload.entrypoints.server") / "page"
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
PAGE_FILES = {
    "/" if file.name == "index.html" else f"/{file.name}": file
    for file in _FOLDER.iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # A browser may otherwise look up the host of each link in a reply.
    "cache-control": "no-cache",
}
# Parsing holds the GIL, which the engine needs too. While replies are under way it gets this share of the
# time, of which it may save up so many seconds' worth.
_PARSING_SHARE = 0.05
_MAX_SAVED_S = 5.0


class MarkdownBody(RequestBody):
    text: str


class MarkdownRoute:
    """An ASGI application, so that a request keeps its share of memory until the response is sent."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._one_at_a_time = asyncio.Lock()
        self._paid_off_at = 0.0  # when the parsing so far is within its share of the time

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.receive(Request(scope, receive)) as exchange:
            text = (await exchange.translate(MarkdownBody.parse)).text
            async with self._one_at_a_time:
                rest_s = self._paid_off_at - time.monotonic() if self._service.num_requests else 0
                await exchange.pause(rest_s)
                exchange.share.reserve(markdown.PEAK_NBYTES)
                response = await self._service.in_parser_thread(self._respond, text)
                exchange.share.release(markdown.PEAK_NBYTES - len(response.body))
            await response(scope, receive, send)

    def _respond(self, text: str) -> Response:
        start = time.thread_time()
        try:
            return JsonResponse({"blocks": markdown.parse_blocks(text)})
        finally:
            now = time.monotonic()
            owed_from = min(max(self._paid_off_at, now - _MAX_SAVED_S), now)
            self._paid_off_at = owed_from + (time.thread_time() - start) / _PARSING_SHARE


def page_routes(service: Service) -> APIRouter:
    router = APIRouter()
    router.add_route("/markdown", MarkdownRoute(service), ["POST"])  # type: ignore[arg-type]
    for path, file in PAGE_FILES.items():
        media_type = _MEDIA_TYPES[PurePath(file.name).suffix]
        response = Response(file.read_bytes(), media_type=media_type, headers=_HEADERS)
        router.add_api_route(path, _fixed_endpoint(response), methods=["GET", "HEAD"])
    return router


def _fixed_endpoint(response: Response) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return response

    return endpoint
