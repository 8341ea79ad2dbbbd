"""From the events of a request's sequences to chunks, or to one response."""

import codecs
import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from offload.entrypoints.protocols.requests import ParsedRequest
from offload.outputs import (
    Event,
    Finished,
    Logprob,
    Logprobs,
    Part,
    Progress,
    Reasoning,
    Reply,
    Text,
    ToolCall,
)
from offload.tokenizer.tokenizer import Tokenizer

# Telling a client how far its prompt has been read, in the fields that web UIs show.


STATUS_INTERVAL_S = 10  # Open WebUI stores every status with the chat, so a short prefill gets none


class PrefillReport:
    """Gives the extra fields that are due in a chunk: llama.cpp's `prompt_progress`, Open WebUI's `event`."""

    def __init__(self, *, every_step: bool) -> None:
        self._every_step = every_step
        self._latest: Progress | None = None  # while the prompt is being read
        self._num_cached = 0
        self._started_at = self._status_at = 0.0
        self._status_open = False

    def after(self, event: Event) -> dict[str, Any]:
        match event:
            case Progress(stage="prefill"):
                return self._advance(event)
            case Progress() | Logprobs(of_prompt=True):
                return {}
        was_open, self._status_open, self._latest = self._status_open, False, None
        return _status("Read the prompt", done=True) if was_open else {}

    def status(self) -> dict[str, Any]:
        if not self._latest or time.monotonic() - self._status_at < STATUS_INTERVAL_S:
            return {}
        self._status_at, self._status_open = time.monotonic(), True
        return _status(f"Reading the prompt: {self._latest.done} of {self._latest.total} tokens", done=False)

    def _advance(self, progress: Progress) -> dict[str, Any]:
        if not self._latest:
            self._num_cached = progress.done
            self._started_at = self._status_at = time.monotonic()
        self._latest = progress
        figures = {
            "total": progress.total,
            "cache": self._num_cached,
            "processed": progress.done,
            "time_ms": round(1000 * (time.monotonic() - self._started_at)),
        }
        return self.status() | ({"prompt_progress": figures} if self._every_step else {})


def _status(description: str, *, done: bool) -> dict[str, Any]:
    return {"event": {"type": "status", "data": {"description": description, "done": done}}}


# Scores in the two shapes that OpenAI has for them.


_LEAST_LOGPROB = -9999.0  # OpenAI's for minus infinity, which JSON lacks


def chat_logprobs(tokenizer: Tokenizer, scores: Iterable[Logprob]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        spelling = tokenizer.spelling(token_id)
        return {"token": _name(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}

    content = [
        entry(token_id, logprob) | {"top_logprobs": [entry(*each) for each in top]}
        for token_id, logprob, top in scores
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """The columns of one completion, a run of tokens at a time. Offsets count into the choice's text."""

    def __init__(self, tokenizer: Tokenizer, echoed_text: str, echoed_ids: Sequence[int]) -> None:
        self._tokenizer, self._echoed_text, self._echoed_ids = tokenizer, echoed_text, echoed_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._num_tokens = self._offset = 0

    def columns(self, scores: Iterable[Logprob]) -> dict[str, list[Any]]:
        rows = (
            [] if self._num_tokens or not self._echoed_ids else [self._row(self._echoed_ids[0], None, None)]
        )
        for token_id, logprob, top in scores:
            likeliest: dict[str, float] = {}
            for each, value in (*top, (token_id, logprob)):
                likeliest.setdefault(_name(self._tokenizer.spelling(each)), _finite(value))
            rows.append(self._row(token_id, _finite(logprob), likeliest))
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _row(self, token_id: int, logprob: float | None, top: dict[str, float] | None) -> tuple[Any, ...]:
        spelling, offset = self._tokenizer.spelling(token_id), self._offset
        self._num_tokens += 1
        if self._num_tokens > len(self._echoed_ids):
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        elif self._num_tokens == len(self._echoed_ids):
            self._offset = len(self._echoed_text)
            self._decoder.reset()
        else:  # the text lacks what the tokenizer added: BOS, or a first space
            piece = self._decoder.decode(spelling)
            found = (each for each in (piece, piece[1:]) if self._echoed_text.startswith(each, offset))
            self._offset += len(next(found, ""))
        return _name(spelling), logprob, top, offset


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


# One reply as an item of `choices`: in pieces for a stream, or whole.


class Choice(ABC):
    def __init__(self, index: int, request: ParsedRequest, tokenizer: Tokenizer) -> None:
        self._index, self._request, self._tokenizer = index, request, tokenizer
        self.scores: list[Logprob] = []  # not yet reported
        self.reply: Reply | None = None

    @abstractmethod
    def opening(self) -> dict[str, Any]: ...

    @abstractmethod
    def piece(self, part: Part | None = None) -> dict[str, Any]:
        """With the scores so far, and the finish reason once there is one."""

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, scores: list[Logprob]) -> dict[str, Any]: ...

    def _item(self, **content: Any) -> dict[str, Any]:
        scores, self.scores = self.scores, []
        reason: str | None = None
        if self.reply:
            reason = self.reply.finish_reason
            reason = "tool_calls" if reason == "stop" and self.reply.tool_calls else reason
        logprobs = self._logprobs(scores) if scores else None
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": reason}


class ChatChoice(Choice):
    _num_calls = 0

    def opening(self) -> dict[str, Any]:
        return self._item(delta={"role": "assistant", "content": ""})

    def piece(self, part: Part | None = None) -> dict[str, Any]:
        match part:
            case Text(text):
                return self._item(delta={"content": text})
            case Reasoning(text):
                return self._item(delta={"reasoning_content": text})
            case ToolCall() if self._request.parallel_calls or not self._num_calls:
                self._num_calls += 1
                return self._item(delta={"tool_calls": [{"index": self._num_calls - 1, **_call(part)}]})
        return self._item(delta={})

    def whole(self) -> dict[str, Any]:
        assert self.reply
        message: dict[str, Any] = {"role": "assistant", "content": self.reply.text}
        if self.reply.reasoning:
            message["reasoning_content"] = self.reply.reasoning
        if calls := self.reply.tool_calls[: None if self._request.parallel_calls else 1]:
            message |= {"content": self.reply.text or None, "tool_calls": [_call(each) for each in calls]}
        return self._item(message=message)

    def _logprobs(self, scores: list[Logprob]) -> dict[str, Any]:
        return chat_logprobs(self._tokenizer, scores)


class TextChoice(Choice):
    def __init__(
        self, index: int, request: ParsedRequest, tokenizer: Tokenizer, prompt_ids: Sequence[int]
    ) -> None:
        super().__init__(index, request, tokenizer)
        prompt, self._echoed = request.prompts[index // request.count], ""
        if request.echo:
            self._echoed = prompt if isinstance(prompt, str) else tokenizer.decode(prompt_ids)
        self._columns = TextLogprobs(tokenizer, self._echoed, prompt_ids if request.echo else ())
        # Nothing predicts a prompt's first token, so it has a row but no score.
        self._first_row_due = request.extras.score_prompt

    def opening(self) -> dict[str, Any]:
        return self._item(text=self._echoed)

    def piece(self, part: Part | None = None) -> dict[str, Any]:
        return self._item(text=part.text if isinstance(part, Text) else "")

    def whole(self) -> dict[str, Any]:
        assert self.reply
        return self._item(text=self._echoed + self.reply.text)

    def _item(self, **content: Any) -> dict[str, Any]:
        item = super()._item(**content)
        if self._first_row_due and not item["logprobs"]:
            item["logprobs"] = self._logprobs([])
        self._first_row_due = False
        return item

    def _logprobs(self, scores: list[Logprob]) -> dict[str, Any]:
        return self._columns.columns(scores)


def _call(call: ToolCall) -> dict[str, Any]:
    # Mistral's templates refuse any other form of id.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


Events = Iterable[tuple[int, Event]]  # each with the index of its choice


class ResponseBuilder:
    """Either `opening` and then `chunks` as events come, or `whole`, which needs only scores and ends."""

    def __init__(
        self, request: ParsedRequest, prompt_ids: Sequence[Sequence[int]], tokenizer: Tokenizer, model: str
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
            elif isinstance(event, Logprobs) and event.of_prompt:  # a reply's go with its text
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
        if isinstance(event, Logprobs) and (event.of_prompt or not self._request.prompt_only):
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
