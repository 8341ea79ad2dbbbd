"""The routes and what stands around them."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offload.protocol import Refusal, chat_request, completion_request
from offload.server.access import Access, SourceGuard
from offload.server.completions import Completions
from offload.server.jobs import reported
from offload.server.metrics import Recorded, registry_of
from offload.server.properties import PAGE_FILES, property_routes
from offload.server.responses import refused
from offload.server.service import Service
from offload.server.tokens import Conversion, detokenize, tokenize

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
        return refused(Refusal(error.status_code, message), error.headers)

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
