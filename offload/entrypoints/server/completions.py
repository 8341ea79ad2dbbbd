"""The two routes that generate. One task owns a request, from its body to its last byte."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import fastapi
from starlette.types import Receive, Scope, Send

from offload.engine.sequence import Sequence
from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.intake import take_in
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.entrypoints.protocols.responses import ResponseBuilder
from offload.entrypoints.server.jobs import ActiveRequest
from offload.entrypoints.server.memory import MemoryShare
from offload.entrypoints.server.responses import CLIENT_LEFT, JsonResponse, server_sent, write
from offload.entrypoints.server.service import Service

MAX_REQUESTS = 128
KEEP_ALIVE_S = 3.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


class Completions:
    """An ASGI application. It leaves its figures for the log in the scope's `outcome`."""

    def __init__(self, service: Service, parse: Callable[[Any, Iterable[int]], ParsedRequest]) -> None:
        self._service, self._parse = service, parse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        if service.num_requests >= MAX_REQUESTS:
            raise APIError(429, f"The queue is full, with {MAX_REQUESTS} requests. Try again shortly.")
        service.num_requests += 1
        try:
            async with service.reading(fastapi.Request(scope, receive), self._prepare) as (prepared, share):
                request, sequences, answer = prepared
                job = ActiveRequest(request, sequences, share)
                watching = asyncio.create_task(_watch(receive, job))
                try:
                    service.worker.submit(job)
                    if request.stream:
                        await _stream(job, answer, send)
                    else:
                        await JsonResponse(answer.whole(await job.all_events()))(scope, receive, send)
                finally:
                    watching.cancel()
                    service.worker.withdraw(job)
                    scope["state"]["outcome"] = _outcome(job, answer)
        finally:
            service.num_requests -= 1

    def _prepare(
        self, body: Any, share: MemoryShare
    ) -> tuple[ParsedRequest, list[Sequence], ResponseBuilder]:
        runtime = self._service.runtime
        request = self._parse(body, runtime.input_processor.end_ids)
        return request, *take_in(runtime, request, self._service.model_name, share.take)


async def _watch(receive: Receive, job: ActiveRequest) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(APIError(CLIENT_LEFT, "The client left."))


async def _stream(job: ActiveRequest, answer: ResponseBuilder, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await write(send, server_sent(answer.opening()))
    loop = asyncio.get_running_loop()
    due = loop.time() + KEEP_ALIVE_S
    while not answer.finished:
        events = await job.next_events(due - loop.time())
        if job.failure and not events:
            await write(send, server_sent([job.failure.body]))
            break
        data = server_sent(answer.chunks(events))
        if data or loop.time() >= due:
            await write(send, data or server_sent([answer.keep_alive()]))
            due = loop.time() + KEEP_ALIVE_S
        job.sent(events)
    await write(send, b"data: [DONE]\n\n", last=True)


def _outcome(job: ActiveRequest, answer: ResponseBuilder) -> str:
    if not answer.finished:
        return str(job.failure or "")
    timings = answer.figures()["timings"]
    speed = f" at {timings['predicted_per_second']:.3g}/s" if timings["predicted_per_second"] else ""
    return (
        f"prompt {timings['cache_n'] + timings['prompt_n']} tokens ({timings['cache_n']} cached) "
        f"in {timings['prompt_ms'] / 1000:.1f} s, reply {timings['predicted_n']} tokens{speed}"
    )
