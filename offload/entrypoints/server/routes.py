"""The routes that say what is served and how it is doing, and the built-in page."""

from collections.abc import Callable
from importlib import resources
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.intake import TOKEN_NBYTES
from offload.entrypoints.protocols.requests import FLAG, LIST, STRING, Body, checked_body, optional, required
from offload.entrypoints.server.memory import MemoryShare
from offload.entrypoints.server.responses import JsonResponse
from offload.entrypoints.server.service import Service
from offload.errors import UsageError
from offload.planner.ledger import HEAP_NBYTES_PER_TOKEN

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
        return JsonResponse({"object": "list", "data": [model]})

    @router.get("/v1/models/{any_name:path}")
    async def one_model() -> Response:
        return JsonResponse(model)

    @router.get("/v1/internal/model/info")
    async def model_info() -> Response:
        return JsonResponse({"model_name": name})

    @router.get("/props")
    async def props() -> Response:
        return JsonResponse(
            {
                "chat_template": tokenizer.chat_template or "",
                "default_generation_settings": {"n_ctx": context},
                "total_slots": service.runtime.engine.status.max_running,
            }
        )

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        named = {each: tokenizer.named_tokens.get(each) for each in ("bos_token", "eos_token", "pad_token")}
        return JsonResponse(named | {"chat_template": tokenizer.chat_template})

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if trouble := service.worker.trouble:
            raise APIError(503, trouble)
        return JsonResponse({"status": "ok"})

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
        return JsonResponse(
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
        content = (resources.files("offload.entrypoints.server") / "page" / file_name).read_bytes()
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)

    for path in PAGE_FILES:
        router.add_api_route(path, page, methods=["GET", "HEAD"])
    return router


# Tokenizing for clients, in the shapes of llama.cpp, vLLM and text-generation-webui at once.


MIN_TOKEN_LIMIT = 8192  # clients count a text's tokens to learn that it is longer than the context
MAX_EXTRA_TOKENS = 32768  # lm-eval tokenizes a whole document, and then scores it in windows
_NBYTES_PER_BYTE = 16  # of decoded text, which is sent twice and may be escaped


def tokenize(service: Service, body: Body, share: MemoryShare) -> JsonResponse:
    name = next((name for name in ("content", "text") if body.get(name) is not None), "prompt")
    # vLLM's `prompt` gets a BOS unless told otherwise, and llama.cpp's `content` does not.
    add_bos = optional(body, "add_special", FLAG, name == "prompt")
    add_bos = optional(body, "add_special_tokens", FLAG, add_bos)
    context = service.runtime.context
    text, limit = required(body, name, STRING), max(context, MIN_TOKEN_LIMIT)
    try:
        ids = service.tokenizer.encode(text, max_tokens=limit, add_bos=add_bos)
    except UsageError:  # longer than the plan has room for, so the request pays for the rest
        share.take(MAX_EXTRA_TOKENS * HEAP_NBYTES_PER_TOKEN)
        ids = service.tokenizer.encode(text, max_tokens=limit + MAX_EXTRA_TOKENS, add_bos=add_bos)
    return JsonResponse({"tokens": ids, "count": len(ids), "length": len(ids), "max_model_len": context})


def detokenize(service: Service, body: Body, share: MemoryShare) -> JsonResponse:
    ids = service.runtime.input_processor.token_ids("tokens", required(body, "tokens", LIST))
    share.take(sum(TOKEN_NBYTES + _NBYTES_PER_BYTE * len(service.tokenizer.spelling(each)) for each in ids))
    text = service.tokenizer.decode(ids)
    return JsonResponse({"prompt": text, "content": text})


class Conversion:
    """An ASGI application, so that a request keeps its share of memory until it has been answered."""

    def __init__(
        self, service: Service, convert: Callable[[Service, Body, MemoryShare], JsonResponse]
    ) -> None:
        self._service, self._convert = service, convert

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.reading(Request(scope, receive), self._read) as (response, _):
            await response(scope, receive, send)

    def _read(self, body: Any, share: MemoryShare) -> JsonResponse:
        return self._convert(self._service, checked_body(body), share)
