"""The routes and what stands around them."""

import asyncio
import ipaddress
import socket
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.requests import chat_request, completion_request
from offload.entrypoints.server.access import Access, SourceGuard
from offload.entrypoints.server.completions import Completions
from offload.entrypoints.server.jobs import reported
from offload.entrypoints.server.memory import CONNECTION_NBYTES, MAX_CONNECTIONS
from offload.entrypoints.server.metrics import Recorded, registry_of
from offload.entrypoints.server.responses import refused
from offload.entrypoints.server.routes import PAGE_FILES, Conversion, detokenize, property_routes, tokenize
from offload.entrypoints.server.service import Service
from offload.errors import UsageError, cause_of

_WITHOUT_KEY = {*PAGE_FILES, "/health"}


def build_app(service: Service, access: Access) -> ASGIApp:
    # FastAPI's documentation pages would load scripts from elsewhere.
    api, registry = FastAPI(openapi_url=None, redirect_slashes=False), registry_of(service)
    posts = {
        "/v1/chat/completions": Completions(service, chat_request),
        "/v1/completions": Completions(service, completion_request),
        "/tokenize": Conversion(service, tokenize),
        "/v1/internal/encode": Conversion(service, tokenize),
        "/detokenize": Conversion(service, detokenize),
    }
    for path, endpoint in posts.items():
        api.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]  # it takes ASGI applications too
    api.include_router(property_routes(service))

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @api.exception_handler(HTTPException)
    async def no_such_route(http: Request, error: HTTPException) -> Response:
        message = (
            f"{error.detail}: {http.method:.20} {http.scope['path']:.100}. OpenAI's routes are under /v1."
        )
        return refused(APIError(error.status_code, message), error.headers)

    api.add_middleware(_Keyed, access=access)  # older starlettes take only keywords
    app: ASGIApp = api
    if access.origins:
        app = CORSMiddleware(
            app, sorted(access.origins), allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    return Recorded(SourceGuard(app, access), registry)


class _Keyed:
    """Asks for the key, and gives whatever is raised below it OpenAI's shape."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def noting(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            if scope["path"] not in _WITHOUT_KEY:
                self._access.check_key(Headers(scope=scope))
            await self._app(scope, receive, noting)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            await refused(reported(error))(scope, receive, send)


# The socket and its connections.


STALL_S = 60  # a connection that neither sends a request nor takes its response is closed after 1-2 of these
_LAST_WORDS_S = 2  # for clients to read how their streams ended
_BACKLOG = 1024


def listen(host: str, port: int) -> socket.socket:
    """Until a server takes the socket, its clients wait."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = cause_of(error).partition(" (while")[0]
        raise UsageError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from None
    # asyncio turns Nagle's delay off only on sockets that name their protocol.
    return socket.socket(family, kind, protocol, listener.detach())


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """`run` returns after SIGTERM or Ctrl-C, and `signal` tells which it was."""

    def __init__(self, service: Service, access: Access) -> None:
        config = uvicorn.Config(
            build_app(service, access),
            http=_Connection,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=STALL_S,
            h11_max_incomplete_event_size=CONNECTION_NBYTES,
        )
        super().__init__(config)
        self._service = service
        self.signal: int | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.signal, self.should_exit = self.signal or sig, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.worker.stop()
        timer = asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._hang_up)
        await super().shutdown(sockets)
        timer.cancel()

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class _Connection(H11Protocol):
    """uvicorn's own limit answers in plain text, and it would wait for ever on a silent client."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(CONNECTION_NBYTES)
        self._check_progress(None)
        if len(self.connections) > 2 * MAX_CONNECTIONS:
            transport.abort()
        elif len(self.connections) > MAX_CONNECTIONS:
            refusal = APIError(503, f"The server has {MAX_CONNECTIONS} connections open. Try again shortly.")
            self.app = refused(refusal, {"connection": "close"})

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._timer.cancel()
        self._check_progress(None)
        super().resume_writing()

    def _check_progress(self, stalled_at: Any) -> None:
        is_stalled = not self.cycle or self.cycle.response_complete or self.flow.write_paused
        place = (self.cycle, self.flow.write_paused) if is_stalled else None
        if place and place == stalled_at:
            self.transport.abort()
        self._timer = self.loop.call_later(STALL_S, self._check_progress, place)
