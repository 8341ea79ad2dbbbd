"""The routes: completions, tokenizing, and information about the server."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from offload.engine.input_processor import TOKEN_NBYTES
from offload.engine.sequence import Sequence
from offload.entrypoints.protocols.bodies import DetokenizeBody, TokenizeBody
from offload.entrypoints.protocols.builder import ResponseBuilder
from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.intake import create_sequences
from offload.entrypoints.protocols.messages.request import messages_request
from offload.entrypoints.protocols.reasoning import with_reasoning
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.entrypoints.request_memory import MemoryShare
from offload.entrypoints.server.service import ActiveRequest, Service
from offload.entrypoints.server.status import status_report
from offload.entrypoints.server.transport import CLIENT_CLOSED_REQUEST, JsonResponse, encode_sse, write_body
from offload.errors import PromptTooLongError
from offload.planner.ledger import HEAP_NBYTES_PER_TOKEN
from offload.tokenizer.tokenizer import Tokenizer

R = TypeVar("R", bound=ParsedRequest)

MAX_REQUESTS = 128
KEEP_ALIVE_S = 3.0
MIN_TOKEN_LIMIT = 8192  # Clients count a text's tokens to learn that it is longer than the context.
MAX_EXTRA_TOKENS = 32768  # lm-eval tokenizes a whole document, and then scores it in windows.
_NBYTES_PER_DECODED_BYTE = 16  # Decoded text is sent twice, and may be escaped.

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx holds the chunks back.
]


class CompletionsRoute(Generic[R]):
    """An ASGI application in which one task owns a request, from its body to the last byte of the response.

    It leaves a summary for the log in the scope's `outcome`.
    """

    def __init__(
        self,
        service: Service,
        parse: Callable[[Any, Iterable[int]], R],
        new_builder: Callable[[R, list[list[int]], Tokenizer, str], ResponseBuilder],
    ) -> None:
        self._service = service
        self._parse = parse
        self._new_builder = new_builder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        if service.num_requests >= MAX_REQUESTS:
            raise APIError(429, f"The queue is full, with {MAX_REQUESTS} requests. Try again shortly.")
        service.num_requests += 1
        try:
            async with service.parse_request(Request(scope, receive), self._prepare) as (prepared, share):
                request, sequences, builder = prepared
                await self._run(ActiveRequest(request, sequences, share), builder, scope, receive, send)
        finally:
            service.num_requests -= 1

    def _prepare(self, body: Any, share: MemoryShare) -> tuple[R, list[Sequence], ResponseBuilder]:
        service = self._service
        request = self._parse(body, service.runtime.input_processor.end_ids)
        sequences = create_sequences(service.runtime, request, share.reserve)
        if request.is_chat:  # The memory for its translated messages is released on return.
            request = replace(request, prompts=())
        prompt_ids = [sequence.prompt_ids for sequence in sequences]
        return (
            request,
            sequences,
            self._new_builder(request, prompt_ids, service.tokenizer, service.model_name),
        )

    async def _run(
        self, active: ActiveRequest, builder: ResponseBuilder, scope: Scope, receive: Receive, send: Send
    ) -> None:
        watcher = asyncio.create_task(_fail_on_disconnect(receive, active))
        try:
            self._service.submit(active)
            if active.stream:
                await _stream(active, builder, send)
            else:
                await active.wait()
                if active.error:
                    raise active.error
                await JsonResponse(builder.full_response(active.events))(scope, receive, send)
        finally:
            watcher.cancel()
            self._service.queue.remove(active)
            scope["state"]["outcome"] = _outcome(active, builder)


async def _fail_on_disconnect(receive: Receive, active: ActiveRequest) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    active.fail(APIError(CLIENT_CLOSED_REQUEST, "The client left."))


async def _stream(active: ActiveRequest, builder: ResponseBuilder, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await write_body(send, encode_sse(builder.first_chunks()))
    loop = asyncio.get_running_loop()
    keep_alive_at = loop.time() + KEEP_ALIVE_S
    while not builder.finished:
        events = await active.next_events(keep_alive_at)
        if active.error and not events:
            await write_body(send, encode_sse(builder.error_chunks(active.error)))
            break
        data = encode_sse(builder.chunks(events))
        if data or loop.time() >= keep_alive_at:
            await write_body(send, data or encode_sse([builder.keep_alive_chunk()]))
            keep_alive_at = loop.time() + KEEP_ALIVE_S
        active.mark_sent(events)
    await write_body(send, builder.stream_end, last=True)


def _outcome(active: ActiveRequest, builder: ResponseBuilder) -> str:
    if not builder.finished:
        return str(active.error or "")
    timings = builder.timings()
    speed = f" at {timings['predicted_per_second']:.3g}/s" if timings["predicted_per_second"] else ""
    return (
        f"prompt {timings['cache_n'] + timings['prompt_n']} tokens ({timings['cache_n']} cached) "
        f"in {timings['prompt_ms'] / 1000:.1f} s, reply {timings['predicted_n']} tokens{speed}"
    )


class TokenizerRoute:
    """An ASGI application, so that a request keeps its share of memory until the response is sent."""

    def __init__(self, service: Service, handle: Callable[[Service, object, MemoryShare], Response]) -> None:
        self._service = service
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.parse_request(Request(scope, receive), self._respond) as (response, _):
            await response(scope, receive, send)

    def _respond(self, body: Any, share: MemoryShare) -> Response:
        return self._handle(self._service, body, share)


def tokenize(service: Service, body: object, share: MemoryShare) -> JsonResponse:
    """Accept and answer in the shapes of llama.cpp, vLLM and text-generation-webui at once."""
    request = TokenizeBody.parse(body)
    ids = _encode_past_context(
        service,
        share,
        lambda limit: service.tokenizer.encode(request.source, max_tokens=limit, add_bos=request.add_bos),
    )
    context = service.runtime.context
    return JsonResponse({"tokens": ids, "count": len(ids), "length": len(ids), "max_model_len": context})


def count_tokens(service: Service, body: object, share: MemoryShare) -> JsonResponse:
    model = service.runtime.input_processor
    request = with_reasoning(messages_request(body, model.end_ids), model)
    messages: Any = request.prompts[0]
    tools = request.params.get("tools") or ()
    variables = request.params.get("chat_template_kwargs")

    def encode(limit: int) -> list[int]:
        return service.tokenizer.encode_chat(messages, max_tokens=limit, tools=tools, variables=variables)[0]

    return JsonResponse({"input_tokens": len(_encode_past_context(service, share, encode))})


def _encode_past_context(
    service: Service, share: MemoryShare, encode: Callable[[int], list[int]]
) -> list[int]:
    limit = max(service.runtime.context, MIN_TOKEN_LIMIT)
    try:
        return encode(limit)
    except (
        PromptTooLongError
    ):  # The text is longer than the plan has room for, so the request pays for the rest.
        share.reserve(MAX_EXTRA_TOKENS * HEAP_NBYTES_PER_TOKEN)
        return encode(limit + MAX_EXTRA_TOKENS)


def detokenize(service: Service, body: object, share: MemoryShare) -> JsonResponse:
    ids = service.runtime.input_processor.token_ids("tokens", DetokenizeBody.parse(body).tokens)
    num_bytes = sum(len(service.tokenizer.token_to_piece(token_id)) for token_id in ids)
    share.reserve(TOKEN_NBYTES * len(ids) + _NBYTES_PER_DECODED_BYTE * num_bytes)
    text = service.tokenizer.decode(ids)
    return JsonResponse({"prompt": text, "content": text})


def info_routes(service: Service) -> APIRouter:
    router = APIRouter()
    tokenizer = service.tokenizer
    context = service.runtime.context
    model: dict[str, Any] = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "offload",
        "max_model_len": context,
    }
    named_tokens = {
        name: tokenizer.named_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token")
    }
    fixed_answers = {
        "/v1/models": {"object": "list", "data": [model]},
        "/v1/models/{any_name:path}": model,
        "/v1/internal/model/info": {"model_name": service.model_name},
        "/tokenizer_info": named_tokens | {"chat_template": tokenizer.chat_template},
        "/props": {
            "chat_template": tokenizer.chat_template or "",
            "default_generation_settings": {"n_ctx": context},
            "total_slots": service.runtime.engine.max_running,
        },
    }
    for path, answer in fixed_answers.items():
        router.add_api_route(path, _fixed_endpoint(JsonResponse(answer)))

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if error := service.health_error:
            raise APIError(503, error)
        return JsonResponse({"status": "ok"})

    @router.get("/status")
    async def status() -> Response:
        return JsonResponse(status_report(service.runtime, service.model_name))

    return router


def _fixed_endpoint(response: Response) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return response

    return endpoint
