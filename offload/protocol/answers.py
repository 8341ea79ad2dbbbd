"""From the events of a request's sequences to chunks, or to one response."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from offload.events import Event, Finished, Part, Reply, Scores
from offload.protocol.choices import ChatChoice, Choice, TextChoice
from offload.protocol.prefill import PrefillReport
from offload.protocol.requests import Request
from offload.text import Tokenizer

Events = Iterable[tuple[int, Event]]  # each with the index of its choice


class Answer:
    """Either `opening` and then `chunks` as events come, or `whole`, which needs only scores and ends."""

    def __init__(
        self, request: Request, prompt_ids: Sequence[Sequence[int]], tokenizer: Tokenizer, model: str
    ) -> None:
        """`prompt_ids` has each choice's."""
        self._request = request
        self._choices: list[Choice] = [
            ChatChoice(index, request, tokenizer)
            if request.is_chat
            else TextChoice(index, request, tokenizer, token_ids)
            for index, token_ids in enumerate(prompt_ids)
        ]
        self._prefill = PrefillReport(every_step=request.return_progress)  # of the first choice
        prefix, kind = ("chatcmpl", "chat.completion") if request.is_chat else ("cmpl", "text_completion")
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": f"{kind}.chunk" if request.is_chat and request.stream else kind,
            "created": int(time.time()),
            "model": model,
        }

    @property
    def finished(self) -> bool:
        return all(choice.reply for choice in self._choices)

    def opening(self) -> list[dict[str, Any]]:
        return [self._chunk(choice.opening()) for choice in self._choices]

    def keep_alive(self) -> dict[str, Any]:
        choice = next(choice for choice in self._choices if not choice.reply)
        return self._chunk(choice.piece()) | self._prefill.status()

    def chunks(self, events: Events) -> Iterator[dict[str, Any]]:
        for index, event in events:
            choice = self._choices[index]
            if not index and (fields := self._prefill.after(event)):
                yield self._chunk(choice.piece()) | fields
            self._note(choice, event)
            if isinstance(event, Finished):
                yield from self._closing(choice)
            elif isinstance(event, Scores) and event.of_prompt:  # a reply's go with its text
                yield self._chunk(choice.piece())
            elif isinstance(event, Part) and not self._request.prompt_only:
                yield self._chunk(choice.piece(event))

    def whole(self, events: Events) -> dict[str, Any]:
        for index, event in events:
            self._note(self._choices[index], event)
        return self._head | {"choices": [choice.whole() for choice in self._choices]} | self.figures()

    def figures(self) -> dict[str, Any]:
        """OpenAI's `usage` and llama.cpp's `timings`. A prompt counts once, however many replies it has."""
        replies = [choice.reply for choice in self._choices if choice.reply]
        count = self._request.count
        groups = [replies[start : start + count] for start in range(0, len(replies), count)]
        num_prompt = sum(group[0].usage.prompt_tokens for group in groups)
        num_cached = sum(min(reply.usage.cached_tokens for reply in group) for group in groups)
        num_generated = sum(reply.usage.completion_tokens for reply in replies)
        prefill_s = max(reply.stats.prefill_s for reply in replies)
        decode_s = max(reply.stats.decode_s for reply in replies)
        usage = {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_generated,
            "total_tokens": num_prompt + num_generated,
            "prompt_tokens_details": {"cached_tokens": num_cached},
        }
        timings = {
            "cache_n": num_cached,
            "prompt_n": num_prompt - num_cached,
            "prompt_ms": 1000 * prefill_s,
            "prompt_per_second": (num_prompt - num_cached) / prefill_s if prefill_s else 0.0,
            "predicted_n": num_generated,
            "predicted_ms": 1000 * decode_s,
            # A reply's first token comes with its prefill.
            "predicted_per_second": (num_generated - len(replies)) / decode_s if decode_s else 0.0,
        }
        return {"usage": usage, "timings": timings}

    def _note(self, choice: Choice, event: Event) -> None:
        if isinstance(event, Scores) and (event.of_prompt or not self._request.prompt_only):
            choice.scores += event.scores
        elif isinstance(event, Finished):
            choice.reply = _emptied(event.reply) if self._request.prompt_only else event.reply

    def _closing(self, choice: Choice) -> Iterator[dict[str, Any]]:
        chunk = self._chunk(choice.piece())
        if not self.finished:
            yield chunk
        elif self._request.include_usage:
            yield chunk
            yield self._head | {"choices": []} | self.figures()
        else:
            yield chunk | {"timings": self.figures()["timings"]}

    def _chunk(self, item: dict[str, Any]) -> dict[str, Any]:
        return self._head | {"choices": [item]}


def _emptied(reply: Reply) -> Reply:
    return replace(reply, text="", finish_reason="length", usage=replace(reply.usage, completion_tokens=0))
