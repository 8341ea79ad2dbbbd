"""The routes: completions, tokenizing, and information about the server."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from offload.engine.input_processor import TOKEN_NBYTES
from offload.engine.sequence import Sequence
from offload.entrypoints.protocols.bodies import DetokenizeBody, TokenizeBody
from offload.entrypoints.protocols.builder import Chunk, ResponseBuilder
from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.intake import create_sequences
from offload.entrypoints.protocols.messages.request import messages_request
from offload.entrypoints.protocols.reasoning import with_reasoning
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.entrypoints.request_memory import MemoryShare
from offload.entrypoints.server.models import LoadedModel, ModelFacts, OfferedModel
from offload.entrypoints.server.service import ActiveRequest, Exchange, Service, client_left
from offload.entrypoints.server.status import status_report
from offload.entrypoints.server.transport import JsonResponse, encode_sse, log_and_convert, write_body
from offload.errors import PromptTooLongError
from offload.planner.ledger import HEAP_NBYTES_PER_TOKEN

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
        new_builder: Callable[[R, str], ResponseBuilder],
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
            async with service.receive(Request(scope, receive)) as exchange:
                await self._answer(exchange, scope, receive, send)
        finally:
            service.num_requests -= 1

    async def _answer(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _EventStream(send)
        builder = None
        try:
            if exchange.take_free_turn():
                request, sequences = await self._prepare(exchange)
                builder = self._new_builder(request, exchange.offered.name)
            else:
                request = await exchange.check(lambda body: _without_messages(self._parse(body, ())))
                builder = self._new_builder(request, exchange.offered.name)
                keep_alive = functools.partial(_keep_alive, request, builder, stream)
                while not await exchange.wait_for_model(KEEP_ALIVE_S):
                    await keep_alive()
                request, sequences = await self._prepare_when_there_is_room(exchange, keep_alive)
            builder.start([sequence.prompt_ids for sequence in sequences], exchange.model.tokenizer)
            active = ActiveRequest(request, sequences, exchange.share)
            self._service.models.submit(exchange.model, active)
        except Exception as error:
            if not (builder and stream.has_begun):
                raise
            refusal = log_and_convert(error)
            scope["state"]["outcome"] = f"ended with error {refusal.status}"  # Its text may quote the prompt.
            await stream.write(builder.error_chunks(refusal))
            await stream.end(builder)
            return
        self._service.num_submitted += 1
        exchange.disconnect.add_done_callback(lambda _: active.fail(client_left()))
        try:
            if active.stream:
                await _stream(active, builder, stream)
            else:
                await active.wait()
                if active.error:
                    raise active.error
                await JsonResponse(builder.full_response(active.events))(scope, receive, send)
        finally:
            self._service.num_ended += 1
            exchange.model.queue.remove(active)
            scope["state"]["outcome"] = _outcome(active, builder)

    async def _prepare(self, exchange: Exchange) -> tuple[R, list[Sequence]]:
        model = exchange.model

        def translate(body: Any) -> tuple[R, list[Sequence]]:
            request = cast(R, model.defaults.apply(self._parse(body, model.runtime.input_processor.end_ids)))
            sequences = create_sequences(model.runtime, request, exchange.share.reserve)
            return _without_messages(request), sequences

        return await exchange.translate(translate)

    async def _prepare_when_there_is_room(
        self, exchange: Exchange, keep_alive: Callable[[], Awaitable[None]]
    ) -> tuple[R, list[Sequence]]:
        """Wait for the memory of replies under way, where `_prepare` would raise a 429.

        The requests that waited for a load all need theirs at once, and no client retries a stream's error.
        """
        service = self._service
        while True:
            num_ended = service.num_ended
            try:
                return await self._prepare(exchange)
            except APIError as error:
                if error.status != 429 or service.num_submitted == num_ended:
                    raise
            while service.num_ended == num_ended:
                await keep_alive()
                await exchange.pause(KEEP_ALIVE_S)


def _without_messages(request: R) -> R:
    """Drop a chat's translated messages, whose memory is reserved only while the request is parsed."""
    return replace(request, prompts=()) if request.is_chat else request


class _EventStream:
    """A response of server-sent events, whose headers go out with the first of them."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_begun = False

    async def write(self, chunks: Iterable[Chunk]) -> bool:
        """Send the chunks, and return whether there were any."""
        if not self.has_begun:
            self.has_begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if data := encode_sse(chunks):
            await write_body(self._send, data)
        return bool(data)

    async def end(self, builder: ResponseBuilder) -> None:
        await write_body(self._send, builder.stream_end, last=True)


async def _keep_alive(request: ParsedRequest, builder: ResponseBuilder, stream: _EventStream) -> None:
    if request.stream:
        await stream.write(builder.waiting_chunks())


async def _stream(active: ActiveRequest, builder: ResponseBuilder, stream: _EventStream) -> None:
    await stream.write(builder.first_chunks())
    loop = asyncio.get_running_loop()
    keep_alive_at = loop.time() + KEEP_ALIVE_S
    while not builder.finished:
        events = await active.next_events(keep_alive_at)
        if active.error and not events:
            await stream.write(builder.error_chunks(active.error))
            break
        has_written = await stream.write(builder.chunks(events))
        if not has_written and loop.time() >= keep_alive_at:
            has_written = await stream.write([builder.keep_alive_chunk()])
        if has_written:
            keep_alive_at = loop.time() + KEEP_ALIVE_S
        active.mark_sent(events)
    await stream.end(builder)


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

    def __init__(
        self,
        service: Service,
        check: Callable[[object], object],
        handle: Callable[[LoadedModel, MemoryShare, object], Response],
    ) -> None:
        self._service = service
        self._check = check
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.receive(Request(scope, receive)) as exchange:
            if not exchange.take_free_turn():
                await exchange.check(self._check)
                await exchange.wait_for_model()
            response = await exchange.translate(
                lambda body: self._handle(exchange.model, exchange.share, body)
            )
            await response(scope, receive, send)


def tokenize(model: LoadedModel, share: MemoryShare, body: object) -> JsonResponse:
    """Accept and answer in the shapes of llama.cpp, vLLM and text-generation-webui at once."""
    request = TokenizeBody.parse(body)
    ids = _encode_past_context(
        model,
        share,
        lambda limit: model.tokenizer.encode(request.source, max_tokens=limit, add_bos=request.add_bos),
    )
    context = model.runtime.context
    return JsonResponse({"tokens": ids, "count": len(ids), "length": len(ids), "max_model_len": context})


def count_tokens(model: LoadedModel, share: MemoryShare, body: object) -> JsonResponse:
    processor = model.runtime.input_processor
    parsed = messages_request(
        body, processor.end_ids, thinks_unasked=model.offered.defaults.turns_reasoning_on
    )
    request = with_reasoning(model.defaults.apply(parsed), processor)
    messages: Any = request.prompts[0]
    tools = request.params.get("tools") or ()
    variables = processor.with_think_as_variables(request.params).get("chat_template_kwargs")

    def encode(limit: int) -> list[int]:
        return model.tokenizer.encode_chat(messages, max_tokens=limit, tools=tools, variables=variables)[0]

    return JsonResponse({"input_tokens": len(_encode_past_context(model, share, encode))})


def _encode_past_context(
    model: LoadedModel, share: MemoryShare, encode: Callable[[int], list[int]]
) -> list[int]:
    limit = max(model.runtime.context, MIN_TOKEN_LIMIT)
    try:
        return encode(limit)
    except PromptTooLongError:
        # The text is longer than the plan has room for, so the request pays for the rest.
        share.reserve(MAX_EXTRA_TOKENS * HEAP_NBYTES_PER_TOKEN)
        return encode(limit + MAX_EXTRA_TOKENS)


def detokenize(model: LoadedModel, share: MemoryShare, body: object) -> JsonResponse:
    ids = model.runtime.input_processor.token_ids("tokens", DetokenizeBody.parse(body).tokens)
    num_bytes = sum(len(model.tokenizer.token_to_piece(token_id)) for token_id in ids)
    share.reserve(TOKEN_NBYTES * len(ids) + _NBYTES_PER_DECODED_BYTE * num_bytes)
    text = model.tokenizer.decode(ids)
    return JsonResponse({"prompt": text, "content": text})


def info_routes(service: Service) -> APIRouter:
    router = APIRouter()
    models = service.models
    started_at = int(time.time())

    def describe(offered: OfferedModel) -> dict[str, Any]:
        with models.snapshot() as now:
            is_loaded = now.state == "ready" and now.name == offered.name
        return {
            "id": offered.name,
            "object": "model",
            "created": started_at,
            "owned_by": "offload",
            "max_model_len": offered.facts.context if offered.facts else None,
            "loaded": is_loaded,
        }

    async def facts_for(http: Request) -> ModelFacts:
        """Return the facts of the model in the query. It is loaded only if it has never been."""
        async with service.receive(http) as exchange:
            if not exchange.offered.facts:
                await exchange.wait_for_model()
            assert exchange.offered.facts
            return exchange.offered.facts

    @router.get("/v1/models")
    async def list_models() -> Response:
        return JsonResponse({"object": "list", "data": list(map(describe, models.offered))})

    @router.get("/v1/models/{any_name:path}")
    async def one_model(any_name: str) -> Response:
        return JsonResponse(describe(models.find(any_name)))

    @router.get("/v1/internal/model/info")
    async def model_info() -> Response:
        return JsonResponse({"model_name": models.find(None).name})

    @router.get("/tokenizer_info")
    async def tokenizer_info(http: Request) -> Response:
        facts = await facts_for(http)
        tokens = {name: facts.named_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token")}
        return JsonResponse(tokens | {"chat_template": facts.chat_template})

    @router.get("/props")
    async def props(http: Request) -> Response:
        facts = await facts_for(http)
        return JsonResponse(
            {
                "chat_template": facts.chat_template or "",
                "default_generation_settings": {"n_ctx": facts.context},
                "total_slots": facts.max_running,
            }
        )

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if error := models.health_error:
            raise APIError(503, error)
        return JsonResponse({"status": "ok"})

    @router.get("/status")
    async def status() -> Response:
        with models.snapshot() as now:
            report: dict[str, Any] = {"model": now.name, "running": 0, "waiting": 0, "tiers": {}}
            if now.runtime and now.name:
                report = status_report(now.runtime, now.name)
            return JsonResponse(report | {"state": now.state, "waiting_for_model": models.num_waiting})

    return router
