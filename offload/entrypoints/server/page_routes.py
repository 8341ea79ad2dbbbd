"""The routes of the built-in page. None of them needs a model."""

from collections.abc import Awaitable, Callable
from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, Response

_FOLDER = resources.files("offload.entrypoints.server") / "page"
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
PAGE_FILES = {
    "/" if file.name == "index.html" else f"/{file.name}": file
    for file in _FOLDER.iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter()
    for path, file in PAGE_FILES.items():
        media_type = _MEDIA_TYPES[PurePath(file.name).suffix]
        response = Response(file.read_bytes(), media_type=media_type, headers=_HEADERS)
        router.add_api_route(path, _fixed_endpoint(response), methods=["GET", "HEAD"])
    return router


def _fixed_endpoint(response: Response) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return response

    return endpoint
