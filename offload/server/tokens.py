"""Tokenizing for clients, in the shapes of llama.cpp, vLLM and text-generation-webui at once."""

from collections.abc import Callable
from typing import Any

from fastapi import Request
from starlette.types import Receive, Scope, Send

from offload.errors import UsageError
from offload.plan.ledger import HEAP_NBYTES_PER_TOKEN
from offload.protocol.fields import FLAG, LIST, STRING, Body, checked_body, optional, required
from offload.protocol.memory import TOKEN_NBYTES
from offload.server.memory import Share
from offload.server.responses import Json
from offload.server.service import Service

MIN_TOKEN_LIMIT = 8192  # clients count a text's tokens to learn that it is longer than the context
MAX_EXTRA_TOKENS = 32768  # lm-eval tokenizes a whole document, and then scores it in windows
_NBYTES_PER_BYTE = 16  # of decoded text, which is sent twice and may be escaped


def tokenize(service: Service, body: Body, share: Share) -> Json:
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
    return Json({"tokens": ids, "count": len(ids), "length": len(ids), "max_model_len": context})


def detokenize(service: Service, body: Body, share: Share) -> Json:
    ids = service.runtime.conventions.token_ids("tokens", required(body, "tokens", LIST))
    share.take(sum(TOKEN_NBYTES + _NBYTES_PER_BYTE * len(service.tokenizer.spelling(each)) for each in ids))
    text = service.tokenizer.decode(ids)
    return Json({"prompt": text, "content": text})


class Conversion:
    """An ASGI application, so that a request keeps its share of memory until it has been answered."""

    def __init__(self, service: Service, convert: Callable[[Service, Body, Share], Json]) -> None:
        self._service, self._convert = service, convert

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.reading(Request(scope, receive), self._read) as (response, _):
            await response(scope, receive, send)

    def _read(self, body: Any, share: Share) -> Json:
        return self._convert(self._service, checked_body(body), share)
