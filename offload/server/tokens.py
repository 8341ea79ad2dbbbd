"""The tokenizer's routes, in the shapes of llama.cpp, vLLM and text-generation-webui at once."""

from typing import Any

from fastapi import APIRouter, Request, Response

from offload.protocol.fields import FLAG, LIST, STRING, checked_body, optional, required
from offload.server.memory import Share
from offload.server.responses import Json
from offload.server.service import Service

MIN_TOKEN_LIMIT = 8192  # clients count a text's tokens to learn that it is longer than the context
_NBYTES_PER_TOKEN = 96


def token_routes(service: Service) -> APIRouter:
    router, tokenizer, context = APIRouter(), service.tokenizer, service.runtime.context

    def encode(body: Any, share: Share) -> Response:
        body = checked_body(body)
        name = next((name for name in ("content", "text") if body.get(name) is not None), "prompt")
        # vLLM's `prompt` gets a BOS unless told otherwise, and llama.cpp's `content` does not.
        add_bos = optional(
            body, "add_special_tokens", FLAG, optional(body, "add_special", FLAG, name == "prompt")
        )
        limit = max(context, MIN_TOKEN_LIMIT)
        ids = tokenizer.encode(required(body, name, STRING), max_tokens=limit, add_bos=add_bos)
        return Json({"tokens": ids, "count": len(ids), "length": len(ids), "max_model_len": context})

    def decode(body: Any, share: Share) -> Response:
        ids = required(checked_body(body), "tokens", LIST)
        ids = service.runtime.conventions.token_ids("tokens", ids)
        share.take(sum(_NBYTES_PER_TOKEN + 16 * len(tokenizer.spelling(each)) for each in ids))
        text = tokenizer.decode(ids)
        return Json({"prompt": text, "content": text})

    @router.post("/tokenize")
    @router.post("/v1/internal/encode")
    async def tokenize(http: Request) -> Response:
        async with service.reading(http, encode) as (response, _):
            return response

    @router.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        async with service.reading(http, decode) as (response, _):
            return response

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        named = {name: tokenizer.named_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token")}
        return Json(named | {"chat_template": tokenizer.chat_template})

    return router
