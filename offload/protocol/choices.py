"""One reply as an item of `choices`: in pieces for a stream, or whole."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from offload.events import Part, Reasoning, Reply, Score, Text, ToolCall
from offload.protocol.logprobs import TextLogprobs, chat_logprobs
from offload.protocol.requests import Request
from offload.text import Tokenizer


class Choice(ABC):
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        self._index, self._request, self._tokenizer = index, request, tokenizer
        self.scores: list[Score] = []  # not yet reported
        self.reply: Reply | None = None

    @abstractmethod
    def opening(self) -> dict[str, Any]: ...

    @abstractmethod
    def piece(self, part: Part | None = None) -> dict[str, Any]:
        """With the scores so far, and the finish reason once there is one."""

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, scores: list[Score]) -> dict[str, Any]: ...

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

    def _logprobs(self, scores: list[Score]) -> dict[str, Any]:
        return chat_logprobs(self._tokenizer, scores)


class TextChoice(Choice):
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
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

    def _logprobs(self, scores: list[Score]) -> dict[str, Any]:
        return self._columns.columns(scores)


def _call(call: ToolCall) -> dict[str, Any]:
    # Mistral's templates refuse any other form of id.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
