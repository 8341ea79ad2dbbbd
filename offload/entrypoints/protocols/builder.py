"""What every protocol needs to turn the events of a request's sequences into a response."""

import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.outputs import Event, Finished, Logprobs, Progress, Reply, Usage
from offload.tokenizer.tokenizer import Tokenizer

STATUS_INTERVAL_S = 10  # Open WebUI stores every status with the chat, so a short prefill gets none.

ChoiceEvent = tuple[int, Event]  # an event with the index of its choice
Chunk = dict[str, Any]  # the data of a server-sent event. If it has a `type`, the event has that name.


class ResponseBuilder(ABC):
    """Builds a stream with `first_chunks` and then `chunks`, or a whole reply with `full_response`.

    Both need `start`. Until the model is loaded, a stream can have only `waiting_chunks` and `error_chunks`.
    """

    stream_end = b""

    def __init__(self, request: ParsedRequest, model: str) -> None:
        self._request = request
        self._model = model
        self._replies: list[Reply | None] = [None]

    def start(self, prompt_ids: Sequence[Sequence[int]], tokenizer: Tokenizer) -> None:
        self._prompt_ids = prompt_ids
        self._tokenizer = tokenizer
        self._replies = [None] * len(prompt_ids)

    def waiting_chunks(self) -> list[Chunk]:
        """Keep a stream alive before `start`."""
        return [self.keep_alive_chunk()]

    @abstractmethod
    def first_chunks(self) -> list[Chunk]: ...

    @abstractmethod
    def keep_alive_chunk(self) -> Chunk: ...

    @abstractmethod
    def chunks(self, events: Iterable[ChoiceEvent]) -> Iterator[Chunk]: ...

    @abstractmethod
    def error_chunks(self, error: APIError) -> list[Chunk]:
        """End a stream that has begun."""

    @abstractmethod
    def full_response(self, events: Iterable[ChoiceEvent]) -> Any:
        """Return the whole response. It needs only the `Logprobs` and `Finished` events."""

    @property
    def finished(self) -> bool:
        return all(self._replies)

    def usage(self) -> Usage:
        """Return the counts of all replies together. A prompt counts once, whatever `n` is."""
        replies = list(filter(None, self._replies))
        count = self._request.count
        groups = [replies[start : start + count] for start in range(0, len(replies), count)]
        return Usage(
            prompt_tokens=sum(group[0].usage.prompt_tokens for group in groups),
            completion_tokens=sum(reply.usage.completion_tokens for reply in replies),
            cached_tokens=sum(min(reply.usage.cached_tokens for reply in group) for group in groups),
        )

    def timings(self) -> dict[str, Any]:
        return timings_of(list(filter(None, self._replies)), self.usage())

    def _finish(self, index: int, event: Finished) -> Reply:
        reply = event.reply
        if self._request.prompt_only:
            usage = replace(reply.usage, completion_tokens=0)
            reply = replace(reply, text="", reasoning="", tool_calls=(), token_ids=[])
            reply = replace(reply, finish_reason="length", usage=usage)
        self._replies[index] = reply
        return reply

    def _has_filled_context(self, reply: Reply) -> bool:
        """Return whether the reply was cut off before it reached the request's own limit."""
        if reply.finish_reason != "length" or self._request.prompt_only:
            return False
        return reply.usage.completion_tokens != self._request.params.get("max_tokens")

    def _stop_string(self, reply: Reply) -> str | None:
        """Return the request's stop string that the reply's last token completed, if any."""
        if reply.finish_reason != "stop":
            return None
        stops = self._request.params.get("stop") or ()
        *earlier, last = map(self._tokenizer.token_to_piece, reply.token_ids)
        if reply.token_ids[-1] in self._tokenizer.control_ids:  # Only its whole spelling stops a reply.
            return next((stop for stop in stops if stop.encode() == last), None)
        before = b"".join(earlier)
        text = before + last
        starts = {
            stop: text.find(stop.encode(), max(len(before) - len(stop.encode()) + 1, 0)) for stop in stops
        }
        return min((stop for stop in starts if starts[stop] >= 0), key=starts.__getitem__, default=None)


def timings_of(replies: Sequence[Reply], usage: Usage) -> dict[str, Any]:
    """Return llama.cpp's `timings`."""
    num_computed = usage.prompt_tokens - usage.cached_tokens
    prefill_s = max(reply.stats.prefill_s for reply in replies)
    decode_s = max(reply.stats.decode_s for reply in replies)
    num_decoded = usage.completion_tokens - len(replies)  # A reply's first token comes with its prefill.
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": num_computed,
        "prompt_ms": 1000 * prefill_s,
        "prompt_per_token_ms": 1000 * prefill_s / num_computed if num_computed else 0.0,
        "prompt_per_second": num_computed / prefill_s if prefill_s else 0.0,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": 1000 * decode_s,
        "predicted_per_token_ms": 1000 * decode_s / num_decoded if num_decoded > 0 else 0.0,
        "predicted_per_second": num_decoded / decode_s if decode_s else 0.0,
    }


def malformed_call_error(name: str) -> APIError:
    """End a stream in which a call broke. Some clients would otherwise repair its JSON, and run it.

    The stream also leaves out all that follows the break. Agents would keep the broken markup as the model's
    own words, and teach it the slip. pi retries only if the message says "server error".
    """
    return APIError(500, f"Server error: the model wrote a malformed call of {name:.80}. Retry the request.")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def new_call_id() -> str:
    # Mistral's templates refuse any other form of id.
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class PrefillReporter:
    """Reports prefill progress in a chunk's fields: llama.cpp's `prompt_progress`, Open WebUI's `event`."""

    def __init__(self, *, every_step: bool) -> None:
        self._every_step = every_step
        self._progress: Progress | None = None  # It is None outside prefill.
        self._num_cached = 0
        self._started_at = self._status_at = 0.0
        self._is_status_open = False

    def update(self, event: Event) -> dict[str, Any]:
        match event:
            case Progress(stage="prefill"):
                return self._advance(event)
            case Progress() | Logprobs(is_prompt=True):
                return {}
        was_open, self._is_status_open = self._is_status_open, False
        self._progress = None
        return _status_event("Read the prompt", done=True) if was_open else {}

    def status(self) -> dict[str, Any]:
        if not self._progress or time.monotonic() - self._status_at < STATUS_INTERVAL_S:
            return {}
        self._status_at = time.monotonic()
        self._is_status_open = True
        description = f"Reading the prompt: {self._progress.done} of {self._progress.total} tokens"
        return _status_event(description, done=False)

    def _advance(self, progress: Progress) -> dict[str, Any]:
        if not self._progress:
            self._num_cached = progress.done
            self._started_at = self._status_at = time.monotonic()
        self._progress = progress
        prompt_progress = {
            "total": progress.total,
            "cache": self._num_cached,
            "processed": progress.done,
            "time_ms": round(1000 * (time.monotonic() - self._started_at)),
        }
        return self.status() | ({"prompt_progress": prompt_progress} if self._every_step else {})


def _status_event(description: str, *, done: bool) -> dict[str, Any]:
    return {"event": {"type": "status", "data": {"description": description, "done": done}}}
