"""Assembles the routes and their middleware, and runs them on uvicorn."""

import asyncio
import functools
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from offload.entrypoints.protocols.bodies import DetokenizeBody, TokenizeBody
from offload.entrypoints.protocols.completions import CompletionsBuilder
from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.llama_cpp import LlamaCppBuilder, llama_cpp_request
from offload.entrypoints.protocols.messages.output import MessagesBuilder
from offload.entrypoints.protocols.messages.request import messages_request
from offload.entrypoints.protocols.requests import chat_request, completion_request
from offload.entrypoints.protocols.responses.output import ResponsesBuilder
from offload.entrypoints.protocols.responses.request import responses_request
from offload.entrypoints.reserves import CONNECTION_NBYTES
from offload.entrypoints.server import routes
from offload.entrypoints.server.access import AccessControl, AccessMiddleware
from offload.entrypoints.server.metrics import MetricsMiddleware, build_registry
from offload.entrypoints.server.page_routes import PAGE_FILES, page_routes
from offload.entrypoints.server.service import Service
from offload.entrypoints.server.transport import (
    LISTEN_BACKLOG,
    STALL_S,
    Connection,
    ErrorResponse,
    log_and_convert,
)
from offload.errors import OffloadError

_PATHS_WITHOUT_KEY = {*PAGE_FILES, "/health"}
_SHUTDOWN_GRACE_S = 2  # time for clients to read how their streams ended


class Server(uvicorn.Server):
    """A server whose `run` returns after SIGTERM or Ctrl-C. `signal` then tells which it was."""

    def __init__(self, service: Service, access: AccessControl) -> None:
        config = uvicorn.Config(
            build_app(service, access),
            http=Connection,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=LISTEN_BACKLOG,
            timeout_keep_alive=STALL_S,
            h11_max_incomplete_event_size=CONNECTION_NBYTES,
        )
        super().__init__(config)
        self._service = service
        self.signal: int | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.signal = self.signal or sig
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.models.stop()
        # uvicorn's `timeout_graceful_shutdown` would log a traceback for each client that does not read.
        timer = asyncio.get_running_loop().call_later(_SHUTDOWN_GRACE_S, self._abort_connections)
        await super().shutdown(sockets)
        timer.cancel()

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def build_app(service: Service, access: AccessControl) -> ASGIApp:
    # FastAPI's documentation pages would load scripts from other sites.
    api = FastAPI(openapi_url=None, redirect_slashes=False)
    registry = build_registry(service)
    thinks_unasked = service.models.offered[0].defaults.turns_reasoning_on
    parse_message = functools.partial(messages_request, thinks_unasked=thinks_unasked)
    tokenize = routes.TokenizerRoute(service, lambda body: TokenizeBody.parse(body).source, routes.tokenize)
    llama_cpp = routes.CompletionsRoute(service, llama_cpp_request, LlamaCppBuilder)
    post_routes = {
        "/v1/chat/completions": routes.CompletionsRoute(service, chat_request, CompletionsBuilder),
        "/v1/completions": routes.CompletionsRoute(service, completion_request, CompletionsBuilder),
        "/v1/responses": routes.CompletionsRoute(service, responses_request, ResponsesBuilder),
        "/v1/messages": routes.CompletionsRoute(service, parse_message, MessagesBuilder),
        "/v1/messages/count_tokens": routes.TokenizerRoute(
            service, lambda body: messages_request(body, ()), routes.count_tokens
        ),
        "/completion": llama_cpp,
        "/completions": llama_cpp,
        "/tokenize": tokenize,
        "/v1/internal/encode": tokenize,
        "/detokenize": routes.TokenizerRoute(service, DetokenizeBody.parse, routes.detokenize),
    }
    for path, endpoint in post_routes.items():
        api.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]  # It takes ASGI applications too.
    api.include_router(routes.info_routes(service))
    api.include_router(page_routes(service))

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @api.exception_handler(HTTPException)
    async def no_such_route(http: Request, error: HTTPException) -> Response:
        cause = f"{error.detail}: {http.method:.20} {http.scope['path']:.100}"
        message = f"{cause}. OpenAI's routes are under /v1, and Anthropic's clients add /v1 themselves."
        return ErrorResponse(APIError(error.status_code, message), error.headers)

    @api.exception_handler(OffloadError)
    async def known_error(_: Request, error: OffloadError) -> Response:
        return ErrorResponse(log_and_convert(error))

    @api.exception_handler(Exception)  # Starlette raises it again, so uvicorn logs the traceback.
    async def unexpected_error(_: Request, error: Exception) -> Response:
        return ErrorResponse(APIError.from_exception(error), {"connection": "close"})

    # A browser sends its preflight request without the key, so CORS must answer before the key is checked.
    app: ASGIApp = AccessMiddleware(api, access.check_key, _PATHS_WITHOUT_KEY)
    if access.origins:
        app = CORSMiddleware(
            app, sorted(access.origins), allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    return MetricsMiddleware(AccessMiddleware(app, access.check_source), registry)
