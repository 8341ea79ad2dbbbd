"""The routes that say what is served and how it is doing, and the built-in page."""

from importlib import resources
from typing import Any

from fastapi import APIRouter, Request, Response

from offload.protocol import Refusal
from offload.server.responses import Json
from offload.server.service import Service

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def property_routes(service: Service) -> APIRouter:
    router, tokenizer = APIRouter(), service.tokenizer
    name, context = service.model_name, service.runtime.context
    model: dict[str, Any] = {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "offload",
        "max_model_len": context,
    }

    @router.get("/v1/models")
    async def models() -> Response:
        return Json({"object": "list", "data": [model]})

    @router.get("/v1/models/{any_name:path}")
    async def one_model() -> Response:
        return Json(model)

    @router.get("/v1/internal/model/info")
    async def model_info() -> Response:
        return Json({"model_name": name})

    @router.get("/props")
    async def props() -> Response:
        return Json(
            {
                "chat_template": tokenizer.chat_template or "",
                "default_generation_settings": {"n_ctx": context},
                "total_slots": service.runtime.engine.status.max_running,
            }
        )

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        named = {each: tokenizer.named_tokens.get(each) for each in ("bos_token", "eos_token", "pad_token")}
        return Json(named | {"chat_template": tokenizer.chat_template})

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if trouble := service.worker.trouble:
            raise Refusal(503, trouble)
        return Json({"status": "ok"})

    @router.get("/status")
    async def status() -> Response:
        now = service.runtime.engine.status
        tiers = {
            tier: {
                "budget_bytes": use.budget_nbytes,
                "weight_bytes": use.weight_nbytes,
                "cache_bytes": use.cache_nbytes,
            }
            for tier, use in now.tiers.items()
        }
        return Json(
            {
                "model": name,
                "context": context,
                "running": now.num_running,
                "waiting": now.num_waiting,
                "prefixes": now.num_prefixes,
                "sweeps": now.num_sweeps,
                "read_bytes": now.nbytes_read,
                "tiers": tiers,
            }
        )

    async def page(http: Request) -> Response:
        file_name, media_type = PAGE_FILES[http.scope["path"]]
        content = (resources.files("offload.server") / "page" / file_name).read_bytes()
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)

    for path in PAGE_FILES:
        router.add_api_route(path, page, methods=["GET", "HEAD"])
    return router
