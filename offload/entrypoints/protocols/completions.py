"""Words replies as OpenAI's chat and text completions, whole or in chunks."""

import codecs
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from offload.entrypoints.protocols.builder import (
    ChoiceEvent,
    Chunk,
    PrefillReporter,
    ResponseBuilder,
    malformed_call_error,
    new_call_id,
    new_id,
)
from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.outputs import (
    Event,
    Finished,
    Logprob,
    Logprobs,
    Reasoning,
    Reply,
    ReplyPart,
    Text,
    ToolCall,
    ToolCallAbandoned,
    ToolCallDelta,
)
from offload.tokenizer.tokenizer import Tokenizer

_FIRST_DELTA = {"role": "assistant", "content": ""}
_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class CompletionsBuilder(ResponseBuilder):
    stream_end = b"data: [DONE]\n\n"

    def __init__(self, request: ParsedRequest, model: str) -> None:
        super().__init__(request, model)
        self._has_waited = False
        self._prefill = PrefillReporter(every_step=request.return_progress)  # It follows the first choice.
        prefix, kind = ("chatcmpl-", "chat.completion") if request.is_chat else ("cmpl-", "text_completion")
        self._common_fields = {
            "id": new_id(prefix),
            "object": f"{kind}.chunk" if request.is_chat and request.stream else kind,
            "created": int(time.time()),
            "model": model,
        }

    def start(self, prompt_ids: Sequence[Sequence[int]], tokenizer: Tokenizer) -> None:
        super().start(prompt_ids, tokenizer)
        self._choices: list[Choice] = [
            ChatChoice(index, self._request, tokenizer)
            if self._request.is_chat
            else TextChoice(index, self._request, tokenizer, token_ids)
            for index, token_ids in enumerate(prompt_ids)
        ]

    def waiting_chunks(self) -> list[Chunk]:
        content: dict[str, Any] = {"text": ""}
        if self._request.is_chat:
            content = {"delta": {} if self._has_waited else _FIRST_DELTA}
        self._has_waited = True
        return [self._chunk({"index": 0, **content, "logprobs": None, "finish_reason": None})]

    def first_chunks(self) -> list[Chunk]:
        has_role = self._has_waited and self._request.is_chat  # OpenAI's client would join a second to it.
        choices = self._choices[1:] if has_role else self._choices
        return [self._chunk(choice.first_delta()) for choice in choices]

    def keep_alive_chunk(self) -> Chunk:
        choice = next(choice for choice in self._choices if not choice.reply)
        return self._chunk(choice.delta()) | self._prefill.status()

    def chunks(self, events: Iterable[ChoiceEvent]) -> Iterator[Chunk]:
        for index, event in events:
            choice = self._choices[index]
            if index == 0 and (fields := self._prefill.update(event)):
                yield self._chunk(choice.delta()) | fields
            self._record(index, event)
            if choice.broken_call and not isinstance(event, Finished):
                continue
            if isinstance(event, ToolCallAbandoned):
                choice.broken_call = event.name
            elif isinstance(event, Finished) and choice.broken_call and event.reply.finish_reason == "stop":
                yield from self.error_chunks(malformed_call_error(choice.broken_call))
            elif isinstance(event, Finished):
                yield from self._last_chunks(choice)
            elif isinstance(event, Logprobs) and event.is_prompt:  # A reply's go out with its text.
                yield self._chunk(choice.delta())
            elif isinstance(event, Text | Reasoning | ToolCallDelta) and not self._request.prompt_only:
                yield self._chunk(choice.delta(event))

    def error_chunks(self, error: APIError) -> list[Chunk]:
        return [error.body]

    def full_response(self, events: Iterable[ChoiceEvent]) -> dict[str, Any]:
        for index, event in events:
            self._record(index, event)
        choices = [choice.full() for choice in self._choices]
        return self._common_fields | {"choices": choices} | self._usage_and_timings()

    def _usage_and_timings(self) -> dict[str, Any]:
        total = self.usage()
        usage = {
            "prompt_tokens": total.prompt_tokens,
            "completion_tokens": total.completion_tokens,
            "total_tokens": total.prompt_tokens + total.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
        }
        return {"usage": usage, "timings": self.timings()}

    def _record(self, index: int, event: Event) -> None:
        choice = self._choices[index]
        if isinstance(event, Logprobs) and (event.is_prompt or not self._request.prompt_only):
            choice.pending_logprobs += event.logprobs
        elif isinstance(event, Finished):
            choice.reply = self._finish(index, event)

    def _last_chunks(self, choice: "Choice") -> Iterator[Chunk]:
        chunk = self._chunk(choice.delta())
        if not self.finished:
            yield chunk
        elif self._request.include_usage:
            yield chunk
            yield self._common_fields | {"choices": []} | self._usage_and_timings()
        else:
            yield chunk | {"timings": self.timings()}

    def _chunk(self, item: dict[str, Any]) -> dict[str, Any]:
        return self._common_fields | {"choices": [item]}


class Choice(ABC):
    """Formats one reply as an item of `choices`: in deltas for a stream, or in full."""

    def __init__(self, index: int, request: ParsedRequest, tokenizer: Tokenizer) -> None:
        self._index = index
        self._request = request
        self._tokenizer = tokenizer
        self.pending_logprobs: list[Logprob] = []
        self.reply: Reply | None = None
        self.broken_call = ""  # the name in a streamed call that was never completed

    @abstractmethod
    def first_delta(self) -> dict[str, Any]: ...

    @abstractmethod
    def delta(self, part: ReplyPart | None = None) -> dict[str, Any]:
        """Format a part of the reply, with the pending logprobs and any finish reason."""

    @abstractmethod
    def full(self) -> dict[str, Any]: ...

    @abstractmethod
    def _format_logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]: ...

    def _item(self, **content: Any) -> dict[str, Any]:
        logprobs, self.pending_logprobs = self.pending_logprobs, []
        reason: str | None = None
        if self.reply:
            reason = self.reply.finish_reason
            if reason == "stop" and self.reply.tool_calls:
                reason = "function_call" if self._request.function_calls else "tool_calls"
        formatted = self._format_logprobs(logprobs) if logprobs else None
        return {"index": self._index, **content, "logprobs": formatted, "finish_reason": reason}


class ChatChoice(Choice):
    _num_calls = 0

    def first_delta(self) -> dict[str, Any]:
        return self._item(delta=_FIRST_DELTA)

    def delta(self, part: ReplyPart | None = None) -> dict[str, Any]:
        match part:
            case Text(text):
                return self._item(delta={"content": text})
            case Reasoning(text):
                return self._item(delta={"reasoning_content": text})
            case ToolCallDelta(_, arguments, False):
                return self._call_delta({"function": {"arguments": arguments}})
            case ToolCallDelta():
                self._num_calls += 1
                return self._call_delta(_tool_call(part))
        return self._item(delta={})

    def _call_delta(self, call: dict[str, Any]) -> dict[str, Any]:
        if self._request.function_calls:
            return self._item(delta={"function_call": call["function"]})
        return self._item(delta={"tool_calls": [{"index": self._num_calls - 1, **call}]})

    def full(self) -> dict[str, Any]:
        assert self.reply
        message: dict[str, Any] = {"role": "assistant", "content": self.reply.text}
        if self.reply.reasoning:
            message["reasoning_content"] = self.reply.reasoning
        if calls := list(map(_tool_call, self.reply.tool_calls)):
            message["content"] = self.reply.text or None
            if self._request.function_calls:
                message["function_call"] = calls[0]["function"]  # The grammar allows no second call.
            else:
                message["tool_calls"] = calls
        return self._item(message=message)

    def _format_logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]:
        return chat_logprobs(self._tokenizer, logprobs)


class TextChoice(Choice):
    def __init__(
        self, index: int, request: ParsedRequest, tokenizer: Tokenizer, prompt_ids: Sequence[int]
    ) -> None:
        super().__init__(index, request, tokenizer)
        self._echoed = ""
        if request.echo:
            prompt = request.prompts[index // request.count]
            self._echoed = prompt if isinstance(prompt, str) else tokenizer.decode(prompt_ids)
        self._columns = TextLogprobs(tokenizer, self._echoed, prompt_ids if request.echo else ())
        # Nothing predicts a prompt's first token, so it has a row but no logprob.
        self._needs_first_row = request.extras.prompt_logprobs

    def first_delta(self) -> dict[str, Any]:
        return self._item(text=self._echoed)

    def delta(self, part: ReplyPart | None = None) -> dict[str, Any]:
        return self._item(text=part.text if isinstance(part, Text) else "")

    def full(self) -> dict[str, Any]:
        assert self.reply
        return self._item(text=self._echoed + self.reply.text)

    def _item(self, **content: Any) -> dict[str, Any]:
        item = super()._item(**content)
        if self._needs_first_row and not item["logprobs"]:
            item["logprobs"] = self._format_logprobs([])
        self._needs_first_row = False
        return item

    def _format_logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]:
        return self._columns.columns(logprobs)


def _tool_call(call: ToolCall | ToolCallDelta) -> dict[str, Any]:
    return {
        "id": new_call_id(),
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def token_logprob(tokenizer: Tokenizer, token_id: int, logprob: float) -> dict[str, Any]:
    spelling = tokenizer.token_to_piece(token_id)
    return {"token": _token_name(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}


def chat_logprobs(tokenizer: Tokenizer, logprobs: Iterable[Logprob]) -> dict[str, Any]:
    entry = functools.partial(token_logprob, tokenizer)
    content = [
        entry(token_id, logprob) | {"top_logprobs": [entry(*pair) for pair in top]}
        for token_id, logprob, top in logprobs
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """Formats a text completion's logprobs, a few tokens at a time. Offsets index the choice's text."""

    def __init__(self, tokenizer: Tokenizer, echoed_text: str, echoed_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._echoed_text = echoed_text
        self._echoed_ids = echoed_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._num_tokens = self._offset = 0

    def columns(self, logprobs: Iterable[Logprob]) -> dict[str, list[Any]]:
        rows = []
        if self._echoed_ids and self._num_tokens == 0:
            rows.append(self._row(self._echoed_ids[0], None, None))
        for token_id, logprob, top in logprobs:
            top_logprobs: dict[str, float] = {}
            for top_id, value in (*top, (token_id, logprob)):
                top_logprobs.setdefault(_token_name(self._tokenizer.token_to_piece(top_id)), _finite(value))
            rows.append(self._row(token_id, _finite(logprob), top_logprobs))
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _row(self, token_id: int, logprob: float | None, top: dict[str, float] | None) -> tuple[Any, ...]:
        spelling = self._tokenizer.token_to_piece(token_id)
        offset = self._offset
        self._num_tokens += 1
        if self._num_tokens > len(self._echoed_ids):
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        elif self._num_tokens == len(self._echoed_ids):
            self._offset = len(self._echoed_text)
            self._decoder.reset()
        else:  # The echoed text lacks what the tokenizer added: BOS, or a first space.
            piece = self._decoder.decode(spelling)
            found = (text for text in (piece, piece[1:]) if self._echoed_text.startswith(text, offset))
            self._offset += len(next(found, ""))
        return _token_name(spelling), logprob, top, offset


def _token_name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
